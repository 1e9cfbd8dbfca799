// What the two kernels that fill a ring for a gate per channel (channel_ring.cuh) have in common.
#pragma once

#include "kernels/cuda/recurrent/channel_ring.cuh"

namespace recurd::recurrent
{

// How many entries a ring takes before it is folded. Steps read every entry, so a ring is worth
// filling only until that costs what a fold does. A first ring is cut short, each by its own
// amount, so that the folds do not all fall together.
template <int K, Form FORM>
DEVICE int channel_capacity(const Cursor &cursor, int rows, int slot, int head)
{
    const int whole = K > 64 || rows > 1 ? CHANNEL_ENTRIES : FORM == Form::RANK_TWO ? 4 : 5;
    return whole - (cursor.has_folded ? 0 : (slot * 7U + head) % (whole + 1));
}

// One channel's decay since an entry, on a walk from the newest entry to the oldest.
class DecaySince
{
  public:
    DEVICE float factor() const
    {
        return whole;
    }

    DEVICE void pass(Decay entry)
    {
        less_one = fmaf(entry.less_one(), whole, less_one);
        whole = entry(whole);
    }

    // Like a gate, it is kept less 1 while it is near 1.
    DEVICE Decay decay() const
    {
        return Decay::either(fabsf(less_one) < 0.4f, less_one, whole);
    }

  private:
    float whole = 1, less_one = 0;
};

} // namespace recurd::recurrent
