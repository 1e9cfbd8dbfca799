#include "clients/bench/kernels/workbench.h"

#include "kernels/reference/synth.h"
#include "protocol/base/dtype.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    GPU_TIMEOUT_MS = 30 * 1000,
    CPU_TIMEOUT_MS = 3600 * 1000,
    PAGE_BYTES = 4096
};

/* After a convolution, a delta rule is stable only if it normalises its keys. */
static struct synth synth_for(const struct workbench *bench, const struct op_shape *shape)
{
    const struct op_option_spec *l2norm = NULL;
    struct error absent;
    struct synth synth = {
        *shape, op_default_options(shape), {.seed = bench->settings->seed, .gates = bench->gates}};
    synth.options.qk_l2norm =
        (bench->settings->l2norm || shape->conv_width > 0) &&
        op_find_option(shape->kind, "use_qk_l2norm_in_kernel", &l2norm, &absent) == RECURD_OK;
    return synth;
}

/* NULL unless the case has that input. */
static const struct op_tensor_spec *spec_of(const struct workbench *bench,
                                            const struct bench_case *loaded, int input)
{
    const struct synth synth = synth_for(bench, &loaded->shape);
    return synth_inputs(&synth) & 1U << input ? op_tensor(loaded->shape.kind, input) : NULL;
}

static recurd_dtype type_of(const struct workbench *bench, const struct op_tensor_spec *spec)
{
    return spec->main_type ? bench->settings->dtype : RECURD_F32;
}

static size_t state_bytes(const struct op_shape *shape)
{
    return op_layout(shape).state.bytes;
}

/* As in the daemon, a slot of the pool has every layer's block and progress. */
static size_t progress_offset(const struct bench_case *loaded)
{
    return loaded->decode_layers * op_layout(&loaded->shape).bytes;
}

static size_t ring_bytes(const struct workbench *bench, const struct bench_case *loaded)
{
    return bench->settings->rings ? advance_ring_bytes(bench->device, &loaded->shape) : 0;
}

static size_t ring_offset(const struct bench_case *loaded)
{
    return progress_offset(loaded) + loaded->decode_layers * sizeof(struct advance_progress);
}

static size_t slot_bytes(const struct workbench *bench, const struct bench_case *loaded)
{
    if (loaded->decode_layers == 0)
        return state_bytes(&loaded->shape);
    const size_t bytes = ring_offset(loaded) + loaded->decode_layers * ring_bytes(bench, loaded);
    return (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
}

static int64_t rows_of(const struct bench_case *loaded, const struct op_tensor_spec *spec)
{
    return op_is_parameter(spec) ? 1 : loaded->lengths.tokens;
}

static size_t layer_bytes(const struct workbench *bench, const struct bench_case *loaded, int input)
{
    const struct op_tensor_spec *spec = spec_of(bench, loaded, input);
    return spec ? rows_of(loaded, spec) * synth_width(&loaded->shape, input) *
                      dtype_bytes(type_of(bench, spec))
                : 0;
}

size_t workbench_output_bytes(const struct workbench *bench, const struct bench_case *loaded)
{
    return (size_t)loaded->lengths.tokens * loaded->shape.value_heads * loaded->shape.value_dim *
           dtype_bytes(bench->settings->dtype);
}

static int64_t layers_of(const struct bench_case *loaded)
{
    return loaded->decode_layers ? loaded->decode_layers : 1;
}

static size_t needed_bytes(const struct workbench *bench, const struct bench_case *loaded, int kind)
{
    const size_t sequences = loaded->lengths.sequences;
    switch (kind) {
    case STOCK_INITIAL:
        return sequences * state_bytes(&loaded->shape);
    case STOCK_OUTPUT:
        return layers_of(loaded) * workbench_output_bytes(bench, loaded);
    case STOCK_FINAL:
        return sequences * slot_bytes(bench, loaded);
    case STOCK_CU_SEQLENS:
    case STOCK_SLOTS:
    case STOCK_SLOT_OFFSETS:
        return (sequences + 1) * sizeof(int64_t);
    default:
        return layers_of(loaded) * layer_bytes(bench, loaded, kind);
    }
}

size_t workbench_traffic_bytes(const struct workbench *bench, const struct bench_case *loaded)
{
    const struct op_layout layout = op_layout(&loaded->shape);
    const size_t kept = layout.state.bytes + (loaded->decode_layers ? layout.window.bytes : 0);
    size_t bytes = 2 * kept * loaded->lengths.sequences + workbench_output_bytes(bench, loaded);
    for (int input = 0; input < OP_INPUT_COUNT; input++)
        bytes += layer_bytes(bench, loaded, input);
    return bytes;
}

static recurd_status allocate(struct workbench *bench, int kind, size_t bytes, struct error *error)
{
    void *memory = NULL;
    if (device_alloc(bench->device, DEVICE_MEMORY_LOCAL, bytes, &memory, error) != RECURD_OK)
        return error->status;
    const bool mirrored = kind != STOCK_OUTPUT && kind != STOCK_FINAL && kind != STOCK_WORKSPACE;
    bench->stocks[kind] = (struct stock){memory, mirrored ? malloc(bytes) : NULL, bytes};
    if (mirrored && !bench->stocks[kind].host)
        return error_set(error, RECURD_NO_MEMORY, "cannot allocate %zu bytes on the host", bytes);
    return RECURD_OK;
}

static void release(struct workbench *bench, int kind)
{
    if (bench->stocks[kind].device)
        device_free(bench->device, DEVICE_MEMORY_LOCAL, bench->stocks[kind].device);
    free(bench->stocks[kind].host);
    bench->stocks[kind] = (struct stock){0};
}

recurd_status workbench_open(struct workbench *bench, const struct kernel_settings *settings,
                             struct error *error)
{
    *bench = (struct workbench){.settings = settings};
    if (device_open(settings->device, &bench->device, error) != RECURD_OK ||
        device_stream_create(bench->device, &bench->stream, error) != RECURD_OK ||
        device_event_create(bench->device, &bench->event, error) != RECURD_OK)
        return error->status;

    for (int kind = 0; kind < STOCK_WORKSPACE; kind++) {
        size_t most = 1;
        for (size_t i = 0; i < settings->list.count; i++) {
            const size_t bytes = needed_bytes(bench, &settings->list.cases[i], kind);
            most = bytes > most ? bytes : most;
        }
        if (allocate(bench, kind, most, error) != RECURD_OK)
            return error_wrap(error, "the largest case does not fit");
    }
    if (settings->check_heads == 0)
        return RECURD_OK;
    return device_alloc(bench->device, DEVICE_MEMORY_PINNED, bench->stocks[STOCK_OUTPUT].bytes,
                        &bench->readback, error);
}

void workbench_close(struct workbench *bench)
{
    if (bench->stream)
        device_stream_destroy(bench->stream);
    if (bench->event)
        device_event_destroy(bench->event);
    for (int kind = 0; kind < STOCK_COUNT; kind++)
        release(bench, kind);
    if (bench->readback)
        device_free(bench->device, DEVICE_MEMORY_PINNED, bench->readback);
    if (bench->device)
        device_close(bench->device);
}

recurd_status workbench_wait(struct workbench *bench, struct error *error)
{
    const bool on_gpu = device_describe(bench->device)->kind == DEVICE_CUDA;
    if (device_event_record(bench->event, bench->stream, error) != RECURD_OK)
        return error->status;
    return device_event_wait(bench->event, on_gpu ? GPU_TIMEOUT_MS : CPU_TIMEOUT_MS, error);
}

recurd_status workbench_reserve_workspace(struct workbench *bench, size_t bytes,
                                          struct error *error)
{
    if (bytes <= bench->stocks[STOCK_WORKSPACE].bytes)
        return RECURD_OK;
    release(bench, STOCK_WORKSPACE);
    return allocate(bench, STOCK_WORKSPACE, bytes, error);
}

static recurd_status upload(struct workbench *bench, int kind, size_t bytes, struct error *error)
{
    const struct stock *stock = &bench->stocks[kind];
    return device_copy(bench->stream, stock->device, stock->host, bytes, error);
}

static recurd_status generate_states(struct workbench *bench, const struct synth *synth,
                                     struct error *error)
{
    const struct stock *stock = &bench->stocks[STOCK_INITIAL];
    const size_t count = stock->bytes / state_bytes(&synth->shape);
    const size_t elements = count * synth->shape.key_dim * synth->shape.value_dim;
    float *wide = malloc(elements * sizeof *wide);
    if (!wide)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the initial states");
    synth_states(synth, wide, (int64_t)count);
    dtype_from_f32(synth->shape.state_type, wide, stock->host, elements);
    free(wide);
    return upload(bench, STOCK_INITIAL, stock->bytes, error);
}

/* A vector depends only on how many precede it, so those of one head serve any number of heads. */
static recurd_status generate_inputs(struct workbench *bench, const struct bench_case *loaded,
                                     struct error *error)
{
    const struct synth whole = synth_for(bench, &loaded->shape);
    struct synth head = whole;
    head.shape.key_heads = head.shape.value_heads = 1;
    head.shape.householders = 0;
    const bool has_vectors = op_same_shape(&head.shape, &bench->generated_for);
    bench->generated_for = head.shape;

    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        const struct op_tensor_spec *spec = spec_of(bench, loaded, input);
        if (!spec || (spec->main_type && has_vectors))
            continue;
        const struct synth *synth = spec->main_type ? &head : &whole;
        const struct stock *stock = &bench->stocks[input];
        const size_t bytes = spec->main_type ? stock->bytes : needed_bytes(bench, loaded, input);
        const int64_t width = synth_width(&synth->shape, input);
        const size_t rows = bytes / (width * dtype_bytes(type_of(bench, spec)));
        synth_input(synth, input, type_of(bench, spec), stock->host, (int64_t)rows, width);
        if (upload(bench, input, bytes, error) != RECURD_OK)
            return error->status;
    }
    return has_vectors ? RECURD_OK : generate_states(bench, &head, error);
}

/* Selection sampling: exactly the share that was asked for forgets, at random places. */
static void choose_gates(struct workbench *bench, const struct op_shape *shape)
{
    const int32_t heads = shape->value_heads;
    const enum synth_gate usual = shape->kind == OP_RWKV7 ? SYNTH_GATE_BOUNDED : SYNTH_GATE_USUAL;
    int32_t wanted = (int32_t)lround(bench->settings->forgetting * heads);
    for (int32_t head = 0; head < heads; head++) {
        const bool forgets =
            (int32_t)(synth_bits(bench->settings->seed, head) % (heads - head)) < wanted;
        bench->gates[head] = (char)(forgets ? usual : SYNTH_GATE_NEVER);
        wanted -= forgets;
    }
    bench->gates[heads] = '\0';
}

static recurd_status fill_pool(struct workbench *bench, const struct bench_case *loaded,
                               struct error *error)
{
    const struct stock *stocks = bench->stocks;
    const int32_t sequences = loaded->lengths.sequences;
    const size_t bytes = state_bytes(&loaded->shape);
    recurd_status status = device_fill(bench->stream, stocks[STOCK_FINAL].device, 0,
                                       needed_bytes(bench, loaded, STOCK_FINAL), error);
    for (int32_t i = 0; i < sequences; i++) {
        ((int32_t *)stocks[STOCK_SLOTS].host)[i] = i;
        ((int64_t *)stocks[STOCK_SLOT_OFFSETS].host)[i] = i * (int64_t)slot_bytes(bench, loaded);
        char *slot = stocks[STOCK_FINAL].device + i * slot_bytes(bench, loaded);
        for (int32_t layer = 0; layer < loaded->decode_layers && status == RECURD_OK; layer++)
            status = device_copy(bench->stream, slot + layer * op_layout(&loaded->shape).bytes,
                                 stocks[STOCK_INITIAL].device + i * bytes, bytes, error);
    }
    if (status != RECURD_OK ||
        upload(bench, STOCK_SLOTS, sequences * sizeof(int32_t), error) != RECURD_OK)
        return error->status;
    return upload(bench, STOCK_SLOT_OFFSETS, sequences * sizeof(int64_t), error);
}

/* So that a kernel that writes nothing cannot pass on an earlier case's results. */
static recurd_status spoil(struct workbench *bench, const struct bench_case *loaded, int kind,
                           struct error *error)
{
    return device_fill(bench->stream, bench->stocks[kind].device, 0xff,
                       needed_bytes(bench, loaded, kind), error);
}

recurd_status workbench_load(struct workbench *bench, const struct bench_case *loaded,
                             struct error *error)
{
    choose_gates(bench, &loaded->shape);
    if (generate_inputs(bench, loaded, error) != RECURD_OK)
        return error->status;

    const size_t bounds_bytes = (loaded->lengths.sequences + 1) * sizeof(int32_t);
    memcpy(bench->stocks[STOCK_CU_SEQLENS].host, loaded->lengths.cu_seqlens, bounds_bytes);
    if (upload(bench, STOCK_CU_SEQLENS, bounds_bytes, error) != RECURD_OK ||
        spoil(bench, loaded, STOCK_OUTPUT, error) != RECURD_OK ||
        (loaded->decode_layers ? fill_pool(bench, loaded, error)
                               : spoil(bench, loaded, STOCK_FINAL, error)) != RECURD_OK)
        return error->status;
    return workbench_wait(bench, error);
}

static struct advance_states states_of(const struct workbench *bench,
                                       const struct bench_case *loaded, int32_t layer)
{
    const struct stock *stocks = bench->stocks;
    char *pool = stocks[STOCK_FINAL].device;
    struct advance_states states = {.initial = stocks[STOCK_INITIAL].device,
                                    .final = pool,
                                    .slot_bytes = (int64_t)slot_bytes(bench, loaded),
                                    .slot_count = loaded->lengths.sequences};
    if (loaded->decode_layers > 0) {
        advance_point_at_block(&states, &loaded->shape,
                               pool + layer * op_layout(&loaded->shape).bytes);
        states.progress = (struct advance_progress *)(pool + progress_offset(loaded)) + layer;
        if (ring_bytes(bench, loaded) > 0)
            states.ring = pool + ring_offset(loaded) + layer * ring_bytes(bench, loaded);
        states.slots = (int32_t *)stocks[STOCK_SLOTS].device;
        states.slot_offsets = (int64_t *)stocks[STOCK_SLOT_OFFSETS].device;
    }
    return states;
}

struct advance workbench_advance(const struct workbench *bench, const struct bench_case *loaded,
                                 int32_t layer, bool on_host)
{
    const struct stock *stocks = bench->stocks;
    const struct lengths *lengths = &loaded->lengths;
    struct advance advance = {
        .shape = loaded->shape,
        .options = synth_for(bench, &loaded->shape).options,
        .output = stocks[STOCK_OUTPUT].device + layer * workbench_output_bytes(bench, loaded),
        .states = states_of(bench, loaded, layer),
        .cu_seqlens = on_host ? lengths->cu_seqlens : (int32_t *)stocks[STOCK_CU_SEQLENS].device,
        .sequences = lengths->sequences,
        .tokens = lengths->tokens,
        .shortest = lengths->shortest,
        .longest = lengths->longest};
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        const struct op_tensor_spec *spec = spec_of(bench, loaded, input);
        if (!spec)
            continue;
        const char *base = on_host ? stocks[input].host : stocks[input].device;
        advance.inputs[input] = (struct advance_tensor){
            base + layer * layer_bytes(bench, loaded, input), type_of(bench, spec),
            op_is_parameter(spec) ? 0 : synth_width(&loaded->shape, input)};
    }
    return advance;
}
