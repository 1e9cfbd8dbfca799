#include "kernels/cpu/slot.h"

#include "protocol/base/dtype.h"

#include <string.h>

static int32_t clamp(int32_t value, int32_t least, int32_t most)
{
    return value < least ? least : value > most ? most : value;
}

static int32_t checked(const struct advance_states *states, int32_t slot)
{
    const bool is_padding = slot < 0 || slot >= states->slot_count ||
                            (states->has_null_slot && slot == states->null_slot) ||
                            (states->slot_offsets && states->slot_offsets[slot] < 0);
    return is_padding ? SLOT_PADDING : slot;
}

int32_t slot_of_token(const struct advance *advance, int32_t sequence, int32_t token)
{
    const struct advance_states *states = &advance->states;
    const int64_t stride = states->slots_stride ? states->slots_stride : 1;
    if (token >= stride)
        return SLOT_PADDING;
    return checked(states, states->slots ? states->slots[sequence * stride + token] : sequence);
}

struct member slot_member(const struct advance *advance, int32_t sequence)
{
    const struct advance_states *states = &advance->states;
    struct member member = {
        .slot = slot_of_token(advance, sequence, 0),
        .has_initial = !states->has_initial || states->has_initial[sequence],
        .first = advance->cu_seqlens ? advance->cu_seqlens[sequence] : sequence,
        .end =
            advance->cu_seqlens ? advance->cu_seqlens[sequence + 1] : sequence + advance->longest,
    };
    if (advance->kept)
        member.end = member.first + clamp(advance->kept[sequence], 0, member.end - member.first);
    if (states->accepted)
        member.accepted = clamp(states->accepted[sequence], 1, ADVANCE_MAX_DRAFT);
    if (advance->speculation != ADVANCE_CERTAIN && member.first == member.end)
        member.slot = SLOT_PADDING;

    member.start = member.has_initial ? member.slot : SLOT_PADDING;
    if (advance->speculation == ADVANCE_SLOT_PER_TOKEN && member.start >= 0 && member.accepted > 1)
        member.start = slot_of_token(advance, sequence, member.accepted - 1);
    return member;
}

int32_t slot_of_checkpoint(const struct advance *advance, int32_t sequence,
                           const struct member *member)
{
    const int32_t tokens = advance->checkpoint_tokens ? advance->checkpoint_tokens[sequence] : 0;
    if (member->slot < 0 || tokens <= 0 || tokens % ADVANCE_CHUNK_TOKENS ||
        tokens >= member->end - member->first)
        return SLOT_PADDING;
    return checked(&advance->states, advance->checkpoint_slots[sequence]);
}

char *slot_part(const struct advance_states *states, const void *base, int64_t own_stride,
                int32_t slot)
{
    if (!base || slot < 0)
        return NULL;
    if (own_stride)
        return (char *)base + slot * own_stride;
    return (char *)base +
           (states->slot_offsets ? states->slot_offsets[slot] : slot * states->slot_bytes);
}

static int64_t window_offset(const struct advance_windows *windows, int64_t row, int64_t channel)
{
    return (row * windows->row_stride + channel * windows->channel_stride) *
           (int64_t)dtype_bytes(windows->dtype);
}

void slot_read_window(const struct advance *advance, const struct member *member, int32_t row,
                      int32_t channel, float *to, int32_t count)
{
    const struct advance_windows *windows = &advance->states.windows;
    const char *window =
        slot_part(&advance->states, windows->initial, windows->slot_bytes, member->slot);
    if (!window || !member->has_initial) {
        memset(to, 0, (size_t)count * sizeof *to);
        return;
    }
    row += member->accepted ? member->accepted - 1 : 0;
    const int32_t run = windows->channel_stride == 1 ? count : 1;
    for (int32_t i = 0; i < count; i += run)
        dtype_to_f32(windows->dtype, window + window_offset(windows, row, channel + i), to + i,
                     (size_t)run);
}

void slot_write_window(const struct advance *advance, int32_t slot, int32_t row, int32_t channel,
                       const float *from, int32_t count)
{
    const struct advance_windows *windows = &advance->states.windows;
    char *window = slot_part(&advance->states, windows->final, windows->slot_bytes, slot);
    const int32_t run = windows->channel_stride == 1 ? count : 1;
    for (int32_t i = 0; i < count; i += run)
        dtype_from_f32(windows->dtype, from + i, window + window_offset(windows, row, channel + i),
                       (size_t)run);
}
