#include "clients/bench/kernels/check.h"

#include "kernels/reference/accuracy.h"
#include "kernels/reference/reference.h"
#include "kernels/reference/synth.h"
#include "protocol/base/dtype.h"

#include <assert.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

enum {
    /* Longer than this without decay, fp32 has the bound for hard inputs. */
    EASY_TOKENS = 4096
};

/* The checked heads of one layer. States are [sequences, heads, K, V]. */
struct sample {
    struct advance inputs; /* all heads, on the host */
    struct reference_result want;
    float *states; /* the initial ones, until the final ones are fetched, as they are stored */
    size_t matrices;
    size_t matrix_elements;
    size_t output_elements;
};

/* Takes the two kinds of head in turn: those that never forget from the front, others from the
 * back. */
static void choose_heads(const struct workbench *bench, int32_t heads, struct check *check)
{
    const int32_t wanted =
        bench->settings->check_heads < heads ? bench->settings->check_heads : heads;
    int32_t front = 0;
    int32_t back = heads - 1;
    check->head_count = 0;
    while (check->head_count < wanted) {
        while (front < heads && bench->gates[front] != SYNTH_GATE_NEVER)
            front++;
        while (back >= 0 && bench->gates[back] == SYNTH_GATE_NEVER)
            back--;
        if (front < heads)
            check->heads[check->head_count++] = front++;
        if (back >= 0 && check->head_count < wanted)
            check->heads[check->head_count++] = back--;
    }
}

static int32_t head_of(const struct sample *sample, size_t index)
{
    return sample->want.heads[index % sample->want.head_count];
}

static void solve(const struct workbench *bench, struct sample *sample)
{
    const recurd_dtype stored = sample->inputs.shape.state_type;
    const char *initial = bench->stocks[STOCK_INITIAL].host;
    const size_t elements = sample->matrix_elements;
    for (size_t i = 0; i < sample->matrices; i++) {
        const size_t matrix =
            i / sample->want.head_count * sample->inputs.shape.value_heads + head_of(sample, i);
        dtype_to_f32(stored, initial + matrix * elements * dtype_bytes(stored),
                     sample->states + i * elements, elements);
        for (size_t j = i * elements; j < (i + 1) * elements; j++)
            sample->want.states[j] = sample->states[j];
    }
    reference_advance(&sample->inputs, &sample->want);
}

static recurd_status fetch(struct workbench *bench, const struct bench_case *loaded,
                           struct sample *sample, struct error *error)
{
    const struct advance *advance = &sample->inputs;
    const size_t matrix_bytes = sample->matrix_elements * dtype_bytes(advance->shape.state_type);
    recurd_status status = device_copy(bench->stream, bench->readback, advance->output,
                                       workbench_output_bytes(bench, loaded), error);
    for (size_t i = 0; i < sample->matrices && status == RECURD_OK; i++) {
        const char *state = (const char *)advance->states.final +
                            i / sample->want.head_count * advance->states.slot_bytes;
        status = device_copy(bench->stream, (char *)sample->states + i * matrix_bytes,
                             state + head_of(sample, i) * matrix_bytes, matrix_bytes, error);
    }
    return status == RECURD_OK ? workbench_wait(bench, error) : status;
}

static void compare(const struct workbench *bench, const struct sample *sample, struct check *check)
{
    const struct op_shape *shape = &sample->inputs.shape;
    const recurd_dtype dtype = bench->settings->dtype;
    struct accuracy outputs = {0};
    for (size_t row = 0; row < sample->output_elements / shape->value_dim; row++) {
        const size_t place = row / check->head_count * shape->value_heads + head_of(sample, row);
        accuracy_add(&outputs, dtype,
                     (const char *)bench->readback + place * shape->value_dim * dtype_bytes(dtype),
                     sample->want.outputs + row * shape->value_dim, shape->value_dim);
    }
    struct accuracy states = {0};
    accuracy_add(&states, shape->state_type, sample->states, sample->want.states,
                 sample->matrices * sample->matrix_elements);

    const bool hard =
        sample->inputs.longest > EASY_TOKENS && strchr(bench->gates, SYNTH_GATE_NEVER);
    const struct accuracy_bounds bounds = accuracy_bounds(dtype, hard);
    check->output_error = accuracy_error(&outputs);
    check->state_error = accuracy_error(&states);
    check->within_bounds =
        accuracy_within(&outputs, bounds.output) &&
        accuracy_within(&states, bounds.state + accuracy_of_storing(shape->state_type));
}

static void write_input(FILE *file, const struct sample *sample, const struct op_tensor_spec *spec)
{
    const struct advance_tensor *tensor = &sample->inputs.inputs[spec->input];
    const struct op_shape *shape = &sample->inputs.shape;
    const struct tensor form = op_expect(spec, shape, sample->inputs.tokens);
    size_t rows = 1;
    int32_t axis = 0;
    for (; spec->axes[axis] != OP_AXIS_KEY_HEADS && spec->axes[axis] != OP_AXIS_VALUE_HEADS; axis++)
        rows *= (size_t)form.shape[axis];
    const size_t heads = (size_t)form.shape[axis];
    const size_t head_bytes = tensor_elements(&form) / rows / heads * dtype_bytes(tensor->dtype);
    for (size_t i = 0; i < rows * sample->want.head_count; i++) {
        const size_t head = head_of(sample, i) / (shape->value_heads / heads);
        fwrite((const char *)tensor->data +
                   (i / sample->want.head_count * heads + head) * head_bytes,
               head_bytes, 1, file);
    }
}

static void write_as_fp32(FILE *file, const double *values, size_t count)
{
    float block[1024];
    while (count > 0) {
        const size_t taken = count < 1024 ? count : 1024;
        for (size_t i = 0; i < taken; i++)
            block[i] = (float)*values++;
        fwrite(block, sizeof *block, taken, file);
        count -= taken;
    }
}

static recurd_status dump(const char *folder, long number, const struct sample *sample,
                          struct error *error)
{
    static const char *const names[] = {"initial_state", "final_state", "o"};
    static char buffer[1 << 20];
    const size_t state_elements = sample->matrices * sample->matrix_elements;
    if (sample->inputs.shape.conv_width > 0)
        return error_set(error, RECURD_UNSUPPORTED, "--dump takes no layer with a convolution");
    mkdir(folder, 0777); /* fopen() names the cause if this matters */
    for (int i = 0; i < OP_INPUT_COUNT + (int)(sizeof names / sizeof *names); i++) {
        const struct op_tensor_spec *spec = op_tensor(sample->inputs.shape.kind, i);
        if (i < OP_INPUT_COUNT && !sample->inputs.inputs[i].data)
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
            write_as_fp32(file, sample->want.outputs, sample->output_elements);
        const bool failed = ferror(file);
        if (fclose(file) != 0 || failed)
            return error_set(error, RECURD_INVALID, "%s: %s", path, strerror(errno));
    }
    return RECURD_OK;
}

static recurd_status check_sample(struct workbench *bench, const struct bench_case *loaded,
                                  struct sample *sample, struct check *check, struct error *error)
{
    const struct kernel_settings *settings = bench->settings;
    solve(bench, sample);
    if ((settings->dump_folder &&
         dump(settings->dump_folder, loaded - settings->list.cases, sample, error) != RECURD_OK) ||
        fetch(bench, loaded, sample, error) != RECURD_OK)
        return error->status;
    compare(bench, sample, check);
    return RECURD_OK;
}

recurd_status check_layer(struct workbench *bench, const struct bench_case *loaded, int32_t layer,
                          struct check *check, struct error *error)
{
    const struct op_shape *shape = &loaded->shape;
    choose_heads(bench, shape->value_heads, check);
    assert(check->head_count > 0);
    struct sample sample = {.inputs = workbench_advance(bench, loaded, layer, true),
                            .want = {.heads = check->heads, .head_count = check->head_count},
                            .matrices = (size_t)loaded->lengths.sequences * check->head_count,
                            .matrix_elements = (size_t)shape->key_dim * shape->value_dim,
                            .output_elements = (size_t)loaded->lengths.tokens * check->head_count *
                                               shape->value_dim};
    sample.states = malloc(sample.matrices * sample.matrix_elements * sizeof(float));
    sample.want.states = malloc(sample.matrices * sample.matrix_elements * sizeof(double));
    sample.want.outputs = malloc(sample.output_elements * sizeof(double));

    const recurd_status status =
        sample.states && sample.want.states && sample.want.outputs
            ? check_sample(bench, loaded, &sample, check, error)
            : error_set(error, RECURD_NO_MEMORY, "out of memory; lower --check-heads");
    free(sample.states);
    free(sample.want.states);
    free(sample.want.outputs);
    return status;
}
