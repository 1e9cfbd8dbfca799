// Where a sequence's state, window and ring lie in their pools.
#pragma once

#include "kernels/cuda/primitives/launch.cuh"

namespace recurd
{

constexpr int64_t PADDING = -1;

// In bytes from the states' base, or PADDING.
DEVICE int64_t offset_of_slot(const advance_states &states, int slot)
{
    if (unsigned(slot) >= unsigned(states.slot_count) || slot == states.null_slot)
        return PADDING;
    return states.slot_offsets ? states.slot_offsets[slot] : slot * states.slot_bytes;
}

DEVICE int64_t slot_offset(const Launch &launch, int sequence)
{
    return offset_of_slot(launch.call.states, launch.slot(sequence));
}

// The same for a token of a draft that has a slot for each.
DEVICE int64_t token_slot_offset(const Launch &launch, int sequence, int token)
{
    const advance_states &states = launch.call.states;
    const int column = min(token, states.slots_stride - 1);
    return offset_of_slot(states, states.slots[sequence * states.slots_stride + column]);
}

// Windows and rings lie at the state's offset, or in a pool of their own with `own_slot_bytes`.
DEVICE int64_t offset_beside(int64_t state_offset, int slot, int64_t own_slot_bytes)
{
    return own_slot_bytes && state_offset != PADDING ? slot * own_slot_bytes : state_offset;
}

template <class T>
HOST_DEVICE T *in_slot(T *base, int64_t offset_bytes)
{
    return reinterpret_cast<T *>(reinterpret_cast<uintptr_t>(base) + offset_bytes);
}

// What the compiler cannot tell of an address that was computed, or chosen among several.
template <class T>
DEVICE T *in_global(T *pointer)
{
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// One head's state in the slot at `offset` from `base`; null if either is missing.
template <class Void>
DEVICE Void *head_state(const Launch &launch, Void *base, int64_t offset, int head)
{
    const op_shape &shape = launch.call.shape;
    const int within = head * shape.key_dim * shape.value_dim * element_bytes(shape.state_type);
    return base && offset != PADDING ? in_slot(base, offset + within) : nullptr;
}

// A state that a sequence leaves on its way.
struct Checkpoint {
    int tokens = 0; // before it; 0 if there is none
    int slot = 0;
    int64_t offset = PADDING;

    DEVICE Checkpoint(const Launch &launch, int sequence)
    {
        const Call &call = launch.call;
        if (!call.checkpoint_tokens)
            return;
        const int wanted = call.checkpoint_tokens[sequence];
        if (wanted <= 0 || wanted % CHUNK > 0 || wanted >= launch.length(sequence))
            return;
        slot = call.checkpoint_slots[sequence];
        offset = offset_of_slot(call.states, slot);
        tokens = offset == PADDING ? 0 : wanted;
    }
};

} // namespace recurd
