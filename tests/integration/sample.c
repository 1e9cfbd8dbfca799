#include "tests/integration/sample.h"

#include "clients/cli/file.h"
#include "kernels/reference/accuracy.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/synth.h"
#include "protocol/base/dtype.h"
#include "tests/integration/tool.h"

#include <stdlib.h>
#include <string.h>

enum {
    HEADS = 4,
    KEY_DIM = 12,
    VALUE_DIM = 20,
    MAX_SEQUENCES = 3,
    ROW = HEADS * VALUE_DIM,
    STATE = ROW * KEY_DIM
};

static const struct op_shape shape = {OP_GATED_DELTA_RULE, HEADS / 2, HEADS, KEY_DIM, VALUE_DIM};

static struct {
    struct sample sample;
    struct sample_form form;
    struct advance advance;
    float inputs[OP_BETA + 1][SAMPLE_TOKENS * ROW];
    double wide_gate[SAMPLE_TOKENS * HEADS];
    int32_t bounds[MAX_SEQUENCES + 1];
    int64_t wide_bounds[MAX_SEQUENCES + 1];
    double states[MAX_SEQUENCES * STATE];
    double outputs[SAMPLE_TOKENS * ROW];
    float saved_states[2][MAX_SEQUENCES * STATE];
    float saved_outputs[SAMPLE_TOKENS * ROW];
} the;

static struct safetensors_entry *add(const char *name, struct tensor tensor, int32_t leading)
{
    struct safetensors_entry *entry = &the.sample.entries[the.sample.count++];
    *entry = (struct safetensors_entry){name,
                                        safetensors_type(tensor.dtype),
                                        tensor.rank + (leading > 0),
                                        {leading},
                                        tensor.data,
                                        tensor_bytes(&tensor) * (leading ? leading : 1)};
    memcpy(entry->shape + (leading > 0), tensor.shape, sizeof tensor.shape);
    return entry;
}

/* `data` holds all SAMPLE_TOKENS rows. */
static void add_tokens(const struct op_tensor_spec *spec, recurd_dtype dtype, const void *data)
{
    struct tensor tensor = op_expect(spec, &shape, SAMPLE_TOKENS);
    tensor.dtype = dtype;
    tensor.data = data;
    const int32_t rows = the.form.batch_axis ? the.form.batch_axis : 1;
    add(spec->name, tensor_rows(&tensor, the.form.first, the.form.tokens / rows),
        the.form.batch_axis);
}

static void add_states(const char *name, float *saved)
{
    const bool swap = the.form.state_v_first;
    for (int i = 0; i < the.advance.sequences * STATE; i++) {
        const int within = i % (KEY_DIM * VALUE_DIM);
        const int swapped = i - within + within % VALUE_DIM * KEY_DIM + within / VALUE_DIM;
        saved[swap ? swapped : i] = (float)the.states[i];
    }
    const struct tensor state = {
        RECURD_F32, 3, {HEADS, swap ? VALUE_DIM : KEY_DIM, swap ? KEY_DIM : VALUE_DIM}, saved};
    add(name, state, the.form.batch_axis || the.form.bounds_type ? the.advance.sequences : 0);
}

static void add_bounds(void)
{
    const struct sample_form *form = &the.form;
    const int32_t ragged[MAX_SEQUENCES + 1] = {0, 10, 10, SAMPLE_TOKENS};
    const int32_t rows = form->batch_axis ? form->batch_axis : 1;
    the.advance.sequences = form->bounds_type ? MAX_SEQUENCES : rows;
    for (int32_t i = 0; i <= the.advance.sequences; i++) {
        the.bounds[i] = form->bounds_type ? ragged[i] : i * (form->first + form->tokens) / rows;
        the.wide_bounds[i] = the.bounds[i];
    }
    if (!form->bounds_type)
        return;
    const bool wide = strcmp(form->bounds_type, "I64") == 0;
    the.sample.entries[the.sample.count++] =
        (struct safetensors_entry){"cu_seqlens",
                                   form->bounds_type,
                                   1,
                                   {MAX_SEQUENCES + 1},
                                   wide ? (void *)the.wide_bounds : (void *)the.bounds,
                                   wide ? sizeof the.wide_bounds : sizeof the.bounds};
}

static void widen_gate(void)
{
    struct safetensors_entry *gate = sample_entry(&the.sample, "g");
    for (int i = 0; i < SAMPLE_TOKENS * HEADS; i++)
        the.wide_gate[i] = the.inputs[OP_G][i];
    gate->type = "F64";
    gate->data = the.wide_gate;
    gate->bytes *= 2;
}

struct sample *sample_make(struct sample_form form)
{
    const struct op_descriptor *op = op_describe(shape.kind);
    const struct synth synth = {shape, {.scale = 0.5F, .qk_l2norm = true}, {.seed = 7}};
    form.tokens = form.tokens ? form.tokens : SAMPLE_TOKENS;
    the.form = form;
    the.sample = (struct sample){.op = op->name,
                                 .options = "{\"scale\": 0.5, \"use_qk_l2norm_in_kernel\": true}"};
    the.advance =
        (struct advance){.shape = shape, .options = synth.options, .cu_seqlens = the.bounds};
    for (const struct op_tensor_spec *spec = op->tensors; !op_is_parameter(spec); spec++) {
        const struct advance_tensor input = {the.inputs[spec->input],
                                             spec->main_type ? form.dtype : RECURD_F32,
                                             synth_width(&shape, spec->input)};
        synth_input(&synth, spec->input, input.dtype, the.inputs[spec->input], SAMPLE_TOKENS,
                    input.token_stride);
        the.advance.inputs[spec->input] = input;
        add_tokens(spec, input.dtype, input.data);
    }
    if (form.float64_gate)
        widen_gate();
    add_bounds();
    synth_states(&synth, the.saved_states[0], MAX_SEQUENCES);
    for (int i = 0; i < MAX_SEQUENCES * STATE; i++)
        the.states[i] = form.no_initial_state ? 0 : the.saved_states[0][i];
    if (!form.no_initial_state)
        add_states("initial_state", the.saved_states[0]);

    reference_advance(&the.advance, &(struct reference_result){.head_count = HEADS,
                                                               .states = the.states,
                                                               .outputs = the.outputs});
    for (int i = 0; i < SAMPLE_TOKENS * ROW; i++)
        the.saved_outputs[i] = (float)the.outputs[i];
    add_tokens(&op->output, RECURD_F32, the.saved_outputs);
    add_states("final_state", the.saved_states[1]);
    return &the.sample;
}

struct safetensors_entry *sample_entry(struct sample *sample, const char *name)
{
    const struct safetensors file = {sample->entries, sample->count, NULL};
    return (struct safetensors_entry *)safetensors_find(&file, name);
}

void sample_save(const struct sample *sample, const char *path)
{
    json_t *metadata = json_pack("{s:s*, s:s*}", "op", sample->op, "options", sample->options);
    struct error error;
    void *prefix;
    size_t bytes;
    assert_int_equal(
        safetensors_prefix(sample->entries, sample->count, metadata, 8, &prefix, &bytes, &error),
        RECURD_OK);
    FILE *file = fopen(path, "wb");
    assert_non_null(file);
    fwrite(prefix, 1, bytes, file);
    for (size_t i = 0; i < sample->count; i++)
        fwrite(sample->entries[i].data, 1, sample->entries[i].bytes, file);
    assert_int_equal(fclose(file), 0);
    free(prefix);
    json_decref(metadata);
}

static void *load(const char *path, struct safetensors *file)
{
    struct error error;
    void *bytes;
    size_t size;
    if (file_read(path, &bytes, &size, &error) || safetensors_parse(bytes, size, file, &error))
        fail_msg("%s", error.message);
    return bytes;
}

static void assert_close(const struct safetensors_entry *want, const struct safetensors_entry *got,
                         recurd_dtype dtype, double bound)
{
    assert_non_null(got);
    assert_string_equal(got->type, safetensors_type(dtype));
    assert_int_equal(got->rank, want->rank);
    assert_memory_equal(got->shape, want->shape, sizeof got->shape);
    struct accuracy accuracy = {0};
    for (size_t i = 0; i < want->bytes / sizeof(float); i++) {
        float value;
        memcpy(&value, (const char *)want->data + i * sizeof value, sizeof value);
        accuracy_add(&accuracy, dtype, (const char *)got->data + i * dtype_bytes(dtype),
                     &(double){value}, 1);
    }
    if (!accuracy_within(&accuracy, bound))
        fail_msg("%s has an error of %g", got->name, accuracy_error(&accuracy));
}

void sample_assert_results(const char *expected, const char *result)
{
    struct safetensors want = {0};
    struct safetensors got = {0};
    void *want_bytes = load(expected, &want);
    void *got_bytes = load(result, &got);
    recurd_dtype dtype;
    assert_true(dtype_parse(safetensors_find(&want, "v")->type, &dtype));
    const struct accuracy_bounds bounds = accuracy_bounds(dtype, false);
    assert_close(safetensors_find(&want, "o"), safetensors_find(&got, "o"), dtype, bounds.output);
    assert_close(safetensors_find(&want, "final_state"), safetensors_find(&got, "final_state"),
                 RECURD_F32, bounds.state);
    safetensors_free(&want);
    safetensors_free(&got);
    free(want_bytes);
    free(got_bytes);
}
