#include "clients/c/kernels/caller_pool.h"

#include "protocol/base/dtype.h"

#include <inttypes.h>

enum {
    VECTOR_BYTES = 16,
    MOST_COMPARED_SLOTS = 4096 /* finding a repeat takes the square of this */
};

/* Whether a slot is a block, with a window or spare bytes behind its state. */
static bool has_blocks(const struct op_shape *shape, const recurd_ops_args *args)
{
    return (shape->conv_width > 0 && !args->conv_states) || shape->spare_bytes > 0;
}

size_t caller_pool_slot_bytes(const struct op_shape *shape, const recurd_ops_args *args)
{
    const struct op_layout layout = op_layout(shape);
    return has_blocks(shape, args) ? layout.bytes : layout.state.bytes;
}

/* The caller's final blocks may hold anything, so their arrival counters are not used. */
static void describe_states(struct advance *advance, const recurd_ops_args *args)
{
    const struct op_shape *shape = &advance->shape;
    struct advance_states from = {0};
    struct advance_states *states = &advance->states;
    *states = (struct advance_states){
        .v_first = args->state_v_first,
        .slots = args->state_indices,
        .slots_stride = args->index_stride,
        .has_null_slot = args->has_null_index,
        .null_slot = args->null_index,
        .has_initial = args->has_initial_state,
        .slot_bytes = args->state_stride_bytes ? args->state_stride_bytes
                                               : (int64_t)caller_pool_slot_bytes(shape, args),
        .slot_count = (int32_t)(args->state_count ? args->state_count : args->sequence_count),
        .accepted = args->num_accepted_tokens,
    };
    if (args->initial_states)
        advance_point_at_block(&from, shape, (void *)args->initial_states);
    if (args->final_states)
        advance_point_at_block(states, shape, args->final_states);
    else
        states->windows = (struct advance_windows){NULL, NULL, RECURD_F32, shape->conv_channels, 1};
    states->initial = from.initial;
    states->windows.initial = from.windows.initial;
    states->arrivals = NULL;
}

static recurd_status describe_windows(struct advance *advance, const recurd_ops_args *args,
                                      struct error *error)
{
    const struct op_shape *shape = &advance->shape;
    const int64_t *strides = args->conv_strides;
    if (!args->conv_states)
        return RECURD_OK;
    if (shape->conv_width == 0)
        return error_set(error, RECURD_INVALID, "conv_states needs conv_weight");
    if (shape->spare_bytes > 0)
        return error_set(error, RECURD_INVALID,
                         "spare lies in a block, so it cannot go with conv_states");
    if ((unsigned)args->conv_type > RECURD_BF16)
        return error_set(error, RECURD_INVALID, "conv_type is the unknown type %d",
                         (int)args->conv_type);
    if (args->conv_rows < shape->conv_width - 1)
        return error_set(error, RECURD_INVALID,
                         "conv_states has %d rows, but a convolution of width %d needs %d",
                         args->conv_rows, shape->conv_width, shape->conv_width - 1);
    if (strides[0] < 1 || strides[1] < 1 || strides[2] < 1 ||
        strides[0] > INT64_MAX / INT32_MAX / 4 || strides[1] > INT32_MAX || strides[2] > INT32_MAX)
        return error_set(error, RECURD_INVALID,
                         "conv_states cannot have the strides %" PRId64 ", %" PRId64
                         " and %" PRId64,
                         strides[0], strides[1], strides[2]);
    advance->states.windows =
        (struct advance_windows){.initial = args->initial_states ? args->conv_states : NULL,
                                 .final = args->final_states ? args->conv_states : NULL,
                                 .dtype = args->conv_type,
                                 .row_stride = (int32_t)strides[1],
                                 .channel_stride = (int32_t)strides[2],
                                 .slot_bytes = strides[0] * (int64_t)dtype_bytes(args->conv_type)};
    return RECURD_OK;
}

/* A layer that has no ring is written at once, which only a draft can tell. */
static recurd_status describe_rings(struct launch *launch, const recurd_ops_args *args,
                                    struct error *error)
{
    const size_t bytes =
        args->rings ? advance_caller_ring_bytes(launch->device, &launch->advance.shape) : 0;
    if (bytes == 0 && args->rings && args->draft == RECURD_DRAFT_IN_RINGS)
        return error_set(error, RECURD_UNSUPPORTED,
                         "a draft in rings needs K up to 128, and K and V that are multiples of 8; "
                         "give it a slot for each token instead");
    if (bytes == 0)
        return RECURD_OK;
    if (args->ring_bytes < bytes)
        return error_set(error, RECURD_INVALID, "rings has %zu bytes for each slot, but needs %zu",
                         args->ring_bytes, bytes);
    const size_t stride = args->ring_stride_bytes ? args->ring_stride_bytes : args->ring_bytes;
    if (stride < bytes || stride % VECTOR_BYTES)
        return error_set(
            error, RECURD_INVALID,
            "rings lie %zu bytes apart, which must be a multiple of %d and at least %zu", stride,
            VECTOR_BYTES, bytes);
    launch->advance.states.ring = args->rings;
    launch->advance.states.ring_slot_bytes = (int64_t)stride;
    return RECURD_OK;
}

/* The most tokens that a draft can leave in the caller's windows. */
static int32_t window_room(const struct op_shape *shape, const recurd_ops_args *args)
{
    if (shape->conv_width == 0)
        return ADVANCE_MAX_DRAFT;
    return args->conv_states ? args->conv_rows - (shape->conv_width - 2) : 1;
}

static int32_t least(int32_t a, int32_t b)
{
    return a < b ? a : b;
}

/* A draft whose length has no bound takes the one that its slots and windows set. */
static recurd_status describe_draft(struct advance *advance, const recurd_ops_args *args,
                                    struct error *error)
{
    if (args->draft == RECURD_DRAFT_NONE)
        return RECURD_OK;
    if ((unsigned)args->draft > RECURD_DRAFT_IN_RINGS)
        return error_set(error, RECURD_INVALID, "draft is the unknown value %d", (int)args->draft);
    const bool in_rings = args->draft == RECURD_DRAFT_IN_RINGS;
    const int32_t room = window_room(&advance->shape, args);
    advance->speculation = in_rings ? ADVANCE_PENDING_IN_RING : ADVANCE_SLOT_PER_TOKEN;
    advance->states.slots_stride = args->index_stride ? args->index_stride : 1;
    if (args->longest == 0) {
        const int32_t most = in_rings ? ADVANCE_MAX_PENDING_ROWS / advance->options.householders
                                      : least(advance->states.slots_stride, ADVANCE_MAX_DRAFT);
        advance->longest = least(advance->longest, least(most, room));
    }
    if (advance->shape.conv_width > 0 && advance->longest > room)
        return error_set(error, RECURD_INVALID, "a draft of %d tokens needs conv_states of %d rows",
                         advance->longest, advance->shape.conv_width - 2 + advance->longest);
    return RECURD_OK;
}

recurd_status caller_pool_describe(struct launch *launch, const recurd_ops_args *args,
                                   struct error *error)
{
    struct advance *advance = &launch->advance;
    if (args->state_count > INT32_MAX)
        return error_set(error, RECURD_TOO_LARGE, "%zu states are too many", args->state_count);
    describe_states(advance, args);
    advance->chunk_states = args->chunk_states;
    advance->first_chunks = args->first_chunks;
    advance->checkpoint_tokens = args->checkpoint_tokens;
    advance->checkpoint_slots = args->checkpoint_indices;
    if (describe_windows(advance, args, error) || describe_rings(launch, args, error))
        return error->status;
    return describe_draft(advance, args, error);
}

/* A GPU moves a state's rows in vectors if their length allows it. The CPU needs no alignment. */
static size_t row_alignment(const struct launch *launch, recurd_dtype dtype)
{
    const struct op_shape *shape = &launch->advance.shape;
    const int32_t row = launch->advance.states.v_first ? shape->key_dim : shape->value_dim;
    return device_describe(launch->device)->kind == DEVICE_CPU || row % 4 ? dtype_bytes(dtype)
                                                                          : VECTOR_BYTES;
}

static recurd_status check_addresses(const struct launch *launch, const recurd_ops_args *args,
                                     struct error *error)
{
    const struct op_shape *shape = &launch->advance.shape;
    const size_t states =
        has_blocks(shape, args) ? VECTOR_BYTES : row_alignment(launch, shape->state_type);
    const struct {
        const char *name;
        const void *address;
        size_t alignment;
    } arrays[] = {
        {"initial_states", args->initial_states, states},
        {"final_states", args->final_states, states},
        {"chunk_states", args->chunk_states, row_alignment(launch, RECURD_F32)},
        {"conv_states", args->conv_states, dtype_bytes(args->conv_type)},
        {"rings", launch->advance.states.ring, VECTOR_BYTES},
        {"has_initial_state", args->has_initial_state, 1},
        {"state_indices", args->state_indices, sizeof(int32_t)},
        {"first_chunks", args->first_chunks, sizeof(int32_t)},
        {"num_accepted_tokens", args->num_accepted_tokens, sizeof(int32_t)},
        {"checkpoint_tokens", args->checkpoint_tokens, sizeof(int32_t)},
        {"checkpoint_indices", args->checkpoint_indices, sizeof(int32_t)},
    };
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        if (launch_check_address(launch, arrays[i].name, arrays[i].address, arrays[i].alignment,
                                 error))
            return error->status;

    const int64_t dense = (int64_t)caller_pool_slot_bytes(shape, args);
    const int64_t stride = launch->advance.states.slot_bytes;
    if (stride != dense && (stride < dense || stride % (int64_t)states))
        return error_set(error, RECURD_INVALID,
                         "the states lie %" PRId64
                         " bytes apart, which must be a multiple of %zu and at least %" PRId64,
                         stride, states, dense);
    return RECURD_OK;
}

/* The slot that a sequence names first, or -1 if it is padding. */
static int32_t slot_of(const struct advance_states *states, int64_t sequence)
{
    const int64_t stride = states->slots_stride ? states->slots_stride : 1;
    const int32_t slot = states->slots ? states->slots[sequence * stride] : (int32_t)sequence;
    const bool is_null = states->has_null_slot && slot == states->null_slot;
    return slot < 0 || slot >= states->slot_count || is_null ? -1 : slot;
}

/* A repeated slot would race, and a wrong count would read past a window. */
static recurd_status check_indices(const struct advance *advance, const recurd_ops_args *args,
                                   struct error *error)
{
    const struct advance_states *states = &advance->states;
    const bool may_repeat =
        states->slots && states->final && advance->sequences <= MOST_COMPARED_SLOTS;
    int32_t most = window_room(&advance->shape, args);
    if (advance->speculation == ADVANCE_SLOT_PER_TOKEN)
        most = least(most, states->slots_stride);
    for (int32_t i = 0; i < advance->sequences; i++) {
        const int32_t slot = slot_of(states, i);
        const bool goes_on = slot >= 0 && (!states->has_initial || states->has_initial[i]);
        if (goes_on && states->accepted && states->accepted[i] > most)
            return error_set(
                error, RECURD_INVALID,
                "num_accepted_tokens is %d for sequence %d, but its draft had room for %d",
                states->accepted[i], i, most);
        for (int32_t earlier = 0; may_repeat && slot >= 0 && earlier < i; earlier++)
            if (slot_of(states, earlier) == slot)
                return error_set(error, RECURD_INVALID, "sequences %d and %d both have slot %d",
                                 earlier, i, slot);
    }
    return RECURD_OK;
}

recurd_status caller_pool_check(const struct launch *launch, const recurd_ops_args *args,
                                struct error *error)
{
    if (check_addresses(launch, args, error))
        return error->status;
    if (args->chunk_states && !args->first_chunks)
        return error_set(error, RECURD_INVALID, "chunk_states needs first_chunks");
    if (!args->checkpoint_tokens != !args->checkpoint_indices)
        return error_set(error, RECURD_INVALID,
                         "checkpoint_tokens and checkpoint_indices go together");
    if (args->index_stride < 0)
        return error_set(error, RECURD_INVALID, "index_stride is %d, but cannot be negative",
                         args->index_stride);
    if (!args->state_indices && args->state_count && args->state_count < args->sequence_count)
        return error_set(error, RECURD_INVALID, "there are %zu sequences, but only %zu states",
                         args->sequence_count, args->state_count);
    return launch_is_immediate(launch, args->stream) ? check_indices(&launch->advance, args, error)
                                                     : RECURD_OK;
}
