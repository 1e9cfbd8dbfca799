/* Brings an operator to call.h's recurrence, by its descriptor, and places the arrays of a pass. */
#include "kernels/backward/rows.h"
#include "protocol/base/size.h"

enum {
    ARRAY_ALIGNMENT = 256,
    COPY_ELEMENTS = 8 /* of bf16, that the tensor cores' kernels copy at once */
};

/* What describing a call needs besides the call. */
struct builder {
    struct backward_call *call;
    struct carver *carver;
    bool chunked;
};

void *backward_carve(struct carver *carver, size_t bytes)
{
    static _Alignas(ARRAY_ALIGNMENT) char nowhere;
    char *start = carver->base ? carver->base + carver->used_bytes : &nowhere;
    carver->used_bytes += size_round_up(bytes, ARRAY_ALIGNMENT);
    return start;
}

static bool is_aligned(const struct view *view, int64_t elements)
{
    return (uintptr_t)view->data % (elements * dtype_bytes(view->dtype)) == 0 &&
           view->token_stride % elements == 0 && view->width % elements == 0;
}

static struct view view_of(const void *data, int64_t token_stride, int32_t width,
                           recurd_dtype dtype)
{
    struct view view = {(void *)data, token_stride, width, (uint8_t)dtype};
    view.has_quads = is_aligned(&view, 4);
    return view;
}

struct view backward_carve_view(struct carver *carver, int64_t tokens, int32_t heads, int32_t width,
                                recurd_dtype dtype)
{
    const int64_t stride = (int64_t)heads * width;
    return view_of(backward_carve(carver, tokens * stride * dtype_bytes(dtype)), stride, width,
                   dtype);
}

/* The delta product's tensors have the heads of one step after those of another. */
static struct view from_head(struct view view, int32_t head)
{
    if (view.data)
        view.data = view_address(&view, 0, head, 0);
    return view;
}

static void describe_input(const struct builder *builder, const struct backward *backward,
                           const struct op_tensor_spec *spec)
{
    struct backward_call *call = builder->call;
    const struct advance_tensor *given = &backward->forward.inputs[spec->input];
    const bool is_wide = op_is_parameter(spec) && given->token_stride > 0;
    const bool per_sequence = is_wide && spec->wide_axes[0] == OP_AXIS_SEQUENCES;
    const struct tensor one =
        is_wide ? op_expect_wide(spec, &call->shape, 1) : op_expect(spec, &call->shape, 1);
    const enum op_axis last = (is_wide ? spec->wide_axes : spec->axes)[one.rank - 1];
    const int32_t width = last == OP_AXIS_VALUE_HEADS ? 1 : (int32_t)one.shape[one.rank - 1];
    const int64_t elements = (int64_t)tensor_elements(&one);
    call->inputs[spec->input] = view_of(
        given->data, is_wide && !per_sequence ? 0 : given->token_stride, width, given->dtype);
    call->d_inputs[spec->input] =
        view_of(backward->d_inputs[spec->input], elements, width, given->dtype);
    if (!op_is_parameter(spec))
        return;
    call->parameter_elements[spec->input] = elements * (per_sequence ? call->sequences : 1);
    call->strip_sums[spec->input] = backward_carve_view(builder->carver, call->strips,
                                                        call->shape.value_heads, width, RECURD_F32);
}

static struct view carve_tokens(const struct builder *builder, int32_t heads, int32_t width,
                                recurd_dtype dtype)
{
    return backward_carve_view(builder->carver, builder->call->tokens, heads, width, dtype);
}

/* `wanted` if the kernels can take it as it is, or else room for a copy. */
static struct view values_or_copy(const struct builder *builder, struct view wanted, bool suits)
{
    const struct op_shape *shape = &builder->call->shape;
    if (!builder->chunked)
        return suits ? wanted
                     : carve_tokens(builder, shape->value_heads, shape->value_dim, RECURD_F32);
    if (suits && wanted.dtype == RECURD_BF16 && is_aligned(&wanted, COPY_ELEMENTS))
        return wanted;
    const int32_t padded = (int32_t)size_round_up(shape->value_dim, COPY_ELEMENTS);
    return carve_tokens(builder, shape->value_heads, padded, RECURD_BF16);
}

/* Where the kernels leave the gradient of an input with key heads, from its head `first` on. */
static struct view key_gradient(const struct builder *builder, enum op_input input, int32_t first)
{
    struct backward_call *call = builder->call;
    const int32_t heads = call->shape.value_heads;
    const struct view gradient = from_head(call->d_inputs[input], first);
    const bool is_changed = call->options.qk_l2norm || call->inputs[OP_KK].data ||
                            (call->early_q && !call->bonus_added);
    const recurd_dtype dtype =
        builder->chunked && gradient.dtype == RECURD_BF16 ? RECURD_BF16 : RECURD_F32;
    const bool in_place =
        call->group == call->summed_heads && (gradient.dtype == dtype || !is_changed);
    const struct view sums =
        in_place ? gradient
                 : carve_tokens(builder, heads / call->summed_heads, gradient.width, dtype);
    if (!in_place || call->options.qk_l2norm)
        call->keys[call->key_count++] = (struct key_tensor){
            call->options.qk_l2norm ? from_head(call->inputs[input], first) : (struct view){0},
            sums, gradient};
    return sums;
}

/* The row that writes a token's k and v of this number. */
static void describe_write(const struct builder *builder, struct step_views *row, int32_t number)
{
    const struct backward_call *call = builder->call;
    const struct view d_v = from_head(call->d_inputs[OP_V], number * call->shape.value_heads);
    row->b = from_head(call->inputs[OP_K], number * call->shape.key_heads);
    row->d_b = key_gradient(builder, OP_K, number * call->shape.key_heads);
    row->v = values_or_copy(builder,
                            from_head(call->inputs[OP_V], number * call->shape.value_heads), true);
    row->d_e = values_or_copy(builder, d_v, builder->chunked || d_v.dtype == RECURD_F32);
}

/* RWKV-7's first row. */
static void describe_recall(const struct builder *builder)
{
    struct backward_call *call = builder->call;
    struct step_views *row = &call->step[0];
    const bool expands = call->inputs[OP_KK].data;
    row->a = call->inputs[OP_A];
    row->b = call->inputs[OP_B];
    row->d_a = key_gradient(builder, OP_A, 0);
    row->d_b = key_gradient(builder, expands ? OP_KK : OP_B, 0);
    row->d_e = values_or_copy(builder, (struct view){0}, false);
    struct view *const expanded[] = {&row->a, &row->b, &call->step[1].b};
    for (int i = 0; expands && i < 3; i++)
        *expanded[i] =
            carve_tokens(builder, call->shape.key_heads, call->shape.key_dim, RECURD_F32);
}

static void describe_rows(const struct builder *builder)
{
    struct backward_call *call = builder->call;
    const struct op_shape *shape = &call->shape;
    struct step_views *first = &call->step[0];
    struct step_views *last = &call->step[call->steps - 1];
    for (int32_t number = 0; number < call->options.householders; number++)
        describe_write(builder, &call->step[number + call->early_a], number);
    if (call->early_a)
        describe_recall(builder);
    last->q = call->inputs[OP_Q];
    last->d_q = key_gradient(builder, OP_Q, 0);
    last->d_output = values_or_copy(builder, call->d_output, !call->inputs[OP_Z].data);
    if (!call->channel_gates)
        return;
    first->g = call->inputs[OP_G];
    first->d_g = call->d_inputs[OP_G];
    if (call->options.gate_in_kernel)
        first->g = carve_tokens(builder, shape->value_heads, shape->key_dim, RECURD_F32);
    if (call->options.gate_in_kernel && first->d_g.dtype != RECURD_F32)
        first->d_g = carve_tokens(builder, shape->value_heads, shape->key_dim, RECURD_F32);
}

static bool is_plain(const struct backward_call *call)
{
    bool plain = true;
    for (const struct step_views *row = call->step; row < call->step + call->steps; row++) {
        const struct view keys[] = {row->q, row->a, row->b, row->d_q, row->d_a, row->d_b};
        for (size_t i = 0; i < sizeof keys / sizeof *keys; i++)
            plain &= !keys[i].data || (keys[i].has_quads && keys[i].dtype == RECURD_BF16);
        plain &= !row->g.data || (row->g.has_quads && row->d_g.has_quads);
    }
    return plain;
}

/* Without a delta term e is v, and no kernel reads its gradient. */
void backward_place_exact_arrays(struct backward_call *call, struct carver *carver)
{
    const struct op_shape *shape = &call->shape;
    const struct builder builder = {call, carver};
    const int64_t chunks =
        PIECES_BEFORE(call->tokens * call->steps, call->sequences, EXACT_CHUNK_ROWS);
    const size_t state_bytes = sizeof(float) * shape->value_dim * call->parts * PART_CHANNELS;
    call->exact_states = backward_carve(carver, chunks * shape->value_heads * 2 * state_bytes);
    for (struct step_views *row = call->step; row < call->step + call->steps; row++) {
        row->exact_e =
            call->delta ? carve_tokens(&builder, shape->value_heads, shape->value_dim, RECURD_F32)
                        : row->v;
        if (call->delta)
            row->exact_d_e = values_or_copy(&builder, row->d_e, row->d_e.dtype == RECURD_F32);
    }
}

void backward_describe(struct backward_call *call, const struct backward *backward,
                       const struct backward_plan *plan, struct carver *carver)
{
    const bool chunked =
        plan->own.kernel == ADVANCE_KERNEL_PORTABLE || plan->own.kernel == ADVANCE_KERNEL_HOPPER;
    const struct advance *forward = &backward->forward;
    const struct op_shape *shape = &forward->shape;
    const struct op_descriptor *op = op_describe(shape->kind);
    const struct builder builder = {call, carver, chunked};
    *call = (struct backward_call){
        .shape = *shape,
        .options = forward->options,
        .cu_seqlens = forward->cu_seqlens,
        .sequences = forward->sequences,
        .tokens = forward->tokens,
        .steps = op->rank_two ? 2 : forward->options.householders,
        .group = shape->value_heads / shape->key_heads,
        .summed_heads = plan->summed_heads,
        .sums_per_key_head = shape->value_heads / shape->key_heads / plan->summed_heads,
        .parts = (shape->key_dim + PART_CHANNELS - 1) / PART_CHANNELS,
        .delta = op->delta,
        .tied = op->delta && !op->rank_two,
        .early_a = op->rank_two,
        .early_q = op->reads_first,
        .channel_gates = op->channel_gates,
        .step_gate = op->step_gate,
        .v_first = forward->states.v_first,
        .bonus_added = chunked,
        .initial = forward->states.initial,
        .d_final = backward->d_final,
        .d_initial = backward->d_initial,
        .d_output = view_of(backward->d_output, (int64_t)shape->value_heads * shape->value_dim,
                            shape->value_dim, forward->inputs[OP_Q].dtype),
        .strips = forward->sequences && forward->tokens
                      ? (int32_t)PIECES_BEFORE(forward->tokens, forward->sequences, STRIP_TOKENS)
                      : 0,
    };
    for (const struct op_tensor_spec *spec = op->tensors; spec < op->tensors + op->tensor_count;
         spec++)
        if (forward->inputs[spec->input].data)
            describe_input(&builder, backward, spec);
    call->unsummed_parts = plan->own.kernel == ADVANCE_KERNEL_HOPPER ? 1 : call->parts;
    describe_rows(&builder);
    const size_t rows = (size_t)call->tokens * call->steps * shape->value_heads;
    call->factors = backward_carve(carver, rows * sizeof *call->factors);
    call->d_factors = backward_carve(carver, rows * call->parts * sizeof *call->d_factors);
    call->plain = is_plain(call);
}

int64_t backward_stage_items(const struct backward_call *call, enum backward_stage stage)
{
    const int64_t keys = (int64_t)call->tokens * call->shape.key_heads;
    int64_t elements = 0;
    switch (stage) {
    case STAGE_CLEAR:
        return call->tokens;
    case STAGE_NORMS:
        return call->options.qk_l2norm ? keys * call->steps : 0;
    case STAGE_TERMS:
    case STAGE_HEAD_GRADIENTS:
        return (int64_t)call->strips * call->shape.value_heads;
    case STAGE_KEY_GRADIENTS:
        return keys * call->key_count;
    default:
        for (int input = 0; input < OP_CONV_WEIGHT; input++)
            elements += call->parameter_elements[input];
        return elements;
    }
}
