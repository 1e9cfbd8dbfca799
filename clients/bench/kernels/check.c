#include "clients/bench/kernels/check.h"

#include "clients/bench/harness/program.h"
#include "clients/bench/harness/report.h"
#include "kernels/reference/accuracy.h"
#include "kernels/reference/reference.h"
#include "protocol/base/dtype.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum {
    EASY_TOKENS = 4096 /* longer than this without decay, fp32 has the bound for hard inputs */
};

/* The checked heads of one layer. States are [sequences, heads, K, V]. */
struct sample {
    struct advance advance; /* with all heads, and its inputs on the host */
    int32_t heads[OP_MAX_HEADS];
    struct reference_result want;
    float *states; /* the initial ones; later the device's final ones, in their stored type */
    size_t matrices;
    size_t matrix_elements;
    size_t output_rows;
};

/* Takes turns between heads that never forget, from the front, and others, from the back. */
static int32_t choose_heads(const struct tensors *tensors, int32_t *chosen)
{
    const int32_t heads = tensors->first.shape.value_heads;
    const int32_t wanted = tensors->settings->check_heads;
    int32_t count = 0;
    for (int32_t front = 0, back = heads - 1; count < wanted && count < heads;) {
        while (front < heads && tensors->gates[front] != SYNTH_GATE_NEVER)
            front++;
        while (back >= 0 && tensors->gates[back] == SYNTH_GATE_NEVER)
            back--;
        if (front < heads)
            chosen[count++] = front++;
        if (back >= 0 && count < wanted)
            chosen[count++] = back--;
    }
    return count;
}

/* Where item `index` of a sampled [rows, checked heads] lies in the full [rows, value heads]. */
static size_t full_index(const struct sample *sample, size_t index)
{
    const size_t count = sample->want.head_count;
    return index / count * sample->advance.shape.value_heads + sample->heads[index % count];
}

static void run_reference(const struct tensors *tensors, struct sample *sample)
{
    const recurd_dtype stored = sample->advance.shape.state_type;
    const char *initial = tensors->buffers[BUFFER_INITIAL].host;
    const size_t elements = sample->matrix_elements;
    for (size_t i = 0; i < sample->matrices; i++)
        dtype_to_f32(stored, initial + full_index(sample, i) * elements * dtype_bytes(stored),
                     sample->states + i * elements, elements);
    for (size_t i = 0; i < sample->matrices * elements; i++)
        sample->want.states[i] = sample->states[i];
    reference_advance(&sample->advance, &sample->want);
}

static recurd_status fetch_results(struct tensors *tensors, struct sample *sample, char *outputs,
                                   struct error *error)
{
    const struct advance *advance = &sample->advance;
    const size_t count = sample->want.head_count;
    const size_t bytes = sample->matrix_elements * dtype_bytes(advance->shape.state_type);
    queue_copy(&tensors->queue, outputs, advance->output, tensors->output_bytes);
    for (size_t i = 0; i < sample->matrices; i++) {
        const char *slot = (char *)advance->states.final + i / count * advance->states.slot_bytes;
        queue_copy(&tensors->queue, (char *)sample->states + i * bytes,
                   slot + sample->heads[i % count] * bytes, bytes);
    }
    return queue_wait(&tensors->queue, error);
}

static json_t *compare(const struct tensors *tensors, const struct sample *sample,
                       const char *outputs)
{
    const struct op_shape *shape = &sample->advance.shape;
    const recurd_dtype dtype = tensors->settings->options.model.dtype;
    const size_t width = shape->value_dim;
    struct accuracy output = {0};
    struct accuracy state = {0};
    for (size_t i = 0; i < sample->output_rows; i++)
        accuracy_add(&output, dtype, outputs + full_index(sample, i) * width * dtype_bytes(dtype),
                     sample->want.outputs + i * width, width);
    accuracy_add(&state, shape->state_type, sample->states, sample->want.states,
                 sample->matrices * sample->matrix_elements);

    const bool hard =
        sample->advance.longest > EASY_TOKENS && strchr(tensors->gates, SYNTH_GATE_NEVER);
    const struct accuracy_bounds bounds = accuracy_bounds(dtype, hard);
    const bool within =
        accuracy_within(&output, bounds.output) &&
        accuracy_within(&state, bounds.state + accuracy_of_storing(shape->state_type));
    json_t *heads = json_array();
    for (int32_t i = 0; i < sample->want.head_count; i++)
        json_array_append_new(heads, json_integer(sample->heads[i]));
    return json_pack("{so so so sb}", "heads", heads, "output_error",
                     report_real(accuracy_error(&output)), "state_error",
                     report_real(accuracy_error(&state)), "within_bounds", within);
}

/* Writes the key head or the value head that belongs to each checked head. */
static void write_input(FILE *file, const struct sample *sample, const struct op_tensor_spec *spec)
{
    const struct advance_tensor *tensor = &sample->advance.inputs[spec->input];
    const struct op_shape *shape = &sample->advance.shape;
    const struct tensor form = op_expect(spec, shape, sample->advance.tokens);
    size_t rows = 1;
    int32_t axis = 0;
    for (; spec->axes[axis] != OP_AXIS_KEY_HEADS && spec->axes[axis] != OP_AXIS_VALUE_HEADS; axis++)
        rows *= (size_t)form.shape[axis];
    const size_t heads = (size_t)form.shape[axis];
    const size_t head_bytes = tensor_elements(&form) / rows / heads * dtype_bytes(tensor->dtype);
    for (size_t i = 0; i < rows * sample->want.head_count; i++) {
        const size_t head = full_index(sample, i) / (shape->value_heads / heads);
        fwrite((const char *)tensor->data + head * head_bytes, head_bytes, 1, file);
    }
}

static void write_as_fp32(FILE *file, const double *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        fwrite_unlocked(&(float){(float)values[i]}, sizeof(float), 1, file);
}

static recurd_status dump(const char *folder, long number, const struct sample *sample,
                          struct error *error)
{
    static const char *const names[] = {"initial_state", "final_state", "o"};
    static char buffer[1 << 20];
    const struct op_shape *shape = &sample->advance.shape;
    const size_t state_elements = sample->matrices * sample->matrix_elements;
    if (shape->conv_width > 0)
        return error_set(error, RECURD_UNSUPPORTED, "--dump takes no layer with a convolution");
    mkdir(folder, 0777); /* fopen() names the cause if this matters */
    for (int i = 0; i < OP_INPUT_COUNT + (int)(sizeof names / sizeof *names); i++) {
        const struct op_tensor_spec *spec = op_tensor(shape->kind, i);
        if (i < OP_INPUT_COUNT && !sample->advance.inputs[i].data)
            continue;
        char path[PATH_MAX];
        snprintf(path, sizeof path, "%s/%ld.%s", folder, number,
                 i < OP_INPUT_COUNT ? spec->name : names[i - OP_INPUT_COUNT]);
        FILE *file = fopen(path, "wb");
        if (!file)
            return error_set(error, RECURD_INVALID, "%s: %s", path, strerror(errno));
        setvbuf(file, buffer, _IOFBF, sizeof buffer);
        if (i < OP_INPUT_COUNT)
            write_input(file, sample, spec);
        else if (i == OP_INPUT_COUNT)
            fwrite(sample->states, sizeof(float), state_elements, file);
        else if (i == OP_INPUT_COUNT + 1)
            write_as_fp32(file, sample->want.states, state_elements);
        else
            write_as_fp32(file, sample->want.outputs, sample->output_rows * shape->value_dim);
        const bool failed = ferror(file);
        if (fclose(file) != 0 || failed)
            return error_set(error, RECURD_INVALID, "%s: %s", path, strerror(errno));
    }
    return RECURD_OK;
}

recurd_status check_case(struct tensors *tensors, json_t *row, struct error *error)
{
    const struct kernel_settings *settings = tensors->settings;
    struct sample sample = {.advance = tensors_advance(tensors, tensors->layers - 1, true)};
    const struct op_shape *shape = &sample.advance.shape;
    const int32_t count = choose_heads(tensors, sample.heads);
    sample.matrices = (size_t)sample.advance.sequences * count;
    sample.matrix_elements = (size_t)shape->key_dim * shape->value_dim;
    sample.output_rows = (size_t)sample.advance.tokens * count;
    sample.states = program_alloc(sample.matrices, sample.matrix_elements * sizeof(float));
    sample.want = (struct reference_result){
        sample.heads, count,
        program_alloc(sample.matrices, sample.matrix_elements * sizeof(double)),
        program_alloc(sample.output_rows, shape->value_dim * sizeof(double))};
    char *outputs = program_alloc(1, tensors->output_bytes);

    run_reference(tensors, &sample);
    const long number = tensors->loaded - settings->list.cases;
    const bool failed =
        (settings->dump_folder && dump(settings->dump_folder, number, &sample, error)) ||
        fetch_results(tensors, &sample, outputs, error);
    if (!failed)
        json_object_set_new(row, "check", compare(tensors, &sample, outputs));
    free(outputs);
    free(sample.states);
    free(sample.want.states);
    free(sample.want.outputs);
    return failed ? error->status : RECURD_OK;
}
