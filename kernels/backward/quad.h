/*
 * The ground for code that is compiled both as C and as CUDA. A *team* works on one item: half a
 * warp on a GPU, and one thread on the CPU. Its members take a view's elements four at a time.
 */
#ifndef KERNELS_BACKWARD_QUAD_H
#define KERNELS_BACKWARD_QUAD_H

#include "kernels/backward/call.h"

#ifdef __CUDACC__
#define PORTABLE static __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define TEAM_SIZE 16
#define TEAM_MEMBER ((int32_t)threadIdx.x % TEAM_SIZE)
#else
#include "protocol/base/dtype.h"

#include <math.h>
#include <string.h>

#define PORTABLE static inline
#define UNROLLED
#define TEAM_SIZE 1
#define TEAM_MEMBER 0
#endif

/* Over this member's share of `count` things, or the first elements of its quads among `width`. */
#define FOR_SHARE(i, count) for (int32_t i = TEAM_MEMBER; (i) < (count); (i) += TEAM_SIZE)
#define FOR_QUADS(first, width)                                                                    \
    for (int32_t first = 4 * TEAM_MEMBER; (first) < (width); (first) += 4 * TEAM_SIZE)

/* The same over a key's quads, by their places in an array of the member's own. */
#define OWN_QUADS (OP_MAX_HEAD_DIM / 4 / TEAM_SIZE)
#define FOR_OWN_QUADS(i, width)                                                                    \
    UNROLLED for (int32_t i = 0; (i) < OWN_QUADS; (i)++) if (4 * TEAM_SIZE * (i) < (width))

PORTABLE int32_t own_channel(int i)
{
    return 4 * (i * TEAM_SIZE + TEAM_MEMBER);
}

struct quad {
    float at[4];
};

/* A quad as it is stored. Fetching is apart from widening, so that a GPU's loads can overlap. */
struct __attribute__((aligned(16))) stored_quad {
    uint32_t words[4];
};

PORTABLE char *view_address(const struct view *view, int64_t token, int32_t head, int32_t first)
{
    const int64_t index = token * view->token_stride + (head * view->width + first);
    return (char *)view->data + index * (view->dtype == RECURD_F32 ? 4 : 2);
}

#ifdef __CUDACC__

PORTABLE float team_sum(float x)
{
    const unsigned team = 0xffffu << (threadIdx.x & TEAM_SIZE);
#pragma unroll
    for (int bit = 1; bit < TEAM_SIZE; bit *= 2)
        x += __shfl_xor_sync(team, x, bit);
    return x;
}

PORTABLE float view_get(const view *view, int64_t token, int32_t head, int32_t index)
{
    if (!view->data)
        return 0;
    const advance_tensor element{view_address(view, token, head, index), recurd_dtype(view->dtype)};
    return recurd::load_element(element, 0, 0);
}

PORTABLE void view_set(const view *view, int64_t token, int32_t head, int32_t index, float x)
{
    if (view->data)
        recurd::store_element(view_address(view, token, head, index), recurd_dtype(view->dtype), 0,
                              x);
}

PORTABLE stored_quad quad_fetch(const view *view, int64_t token, int32_t head, int32_t first)
{
    stored_quad quad{};
    const char *from = view_address(view, token, head, first);
    const int count = view->width - first; // an absent view has no width
    if (view->has_quads || count <= 0) {
        // A load for each type, into the same registers, would make the one wait for the other.
        if (count > 0)
            reinterpret_cast<uint2 *>(&quad)[0] = reinterpret_cast<const uint2 *>(from)[0];
        if (count > 0 && view->dtype == RECURD_F32)
            reinterpret_cast<uint2 *>(&quad)[1] = reinterpret_cast<const uint2 *>(from)[1];
        return quad;
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (i < count && view->dtype == RECURD_F32)
            quad.words[i] = reinterpret_cast<const uint32_t *>(from)[i];
        else if (i < count)
            quad.words[i / 2] |= uint32_t(reinterpret_cast<const uint16_t *>(from)[i])
                                 << i % 2 * 16;
    return quad;
}

PORTABLE quad quad_widen(const view *view, stored_quad stored)
{
    using namespace recurd;
    const uint32_t *words = stored.words;
    if (view->dtype == RECURD_F32)
        return {__uint_as_float(words[0]), __uint_as_float(words[1]), __uint_as_float(words[2]),
                __uint_as_float(words[3])};
    const auto widen = [&](auto type) {
        const float2 low = unpack<decltype(type)>(words[0]),
                     high = unpack<decltype(type)>(words[1]);
        return quad{low.x, low.y, high.x, high.y};
    };
    return view->dtype == RECURD_BF16 ? widen(bf16{}) : widen(half{});
}

PORTABLE void quad_store(const view *view, int64_t token, int32_t head, int32_t first, quad x)
{
    const int count = view->width - first;
    if (count > 0 && view->has_quads)
        recurd::with_type(view_address(view, token, head, first), recurd_dtype(view->dtype),
                          [&](auto *to) {
                              recurd::store_quad(to, {x.at[0], x.at[1], x.at[2], x.at[3]});
                          });
    else
#pragma unroll 1
        for (int i = 0; i < min(count, 4); i++, x = {x.at[1], x.at[2], x.at[3]})
            view_set(view, token, head, first + i, x.at[0]);
}

#else

PORTABLE float team_sum(float x)
{
    return x;
}

/* How many of `count` elements from `first` the view has. */
PORTABLE size_t view_reach(const struct view *view, int32_t first, int32_t count)
{
    const int32_t left = view->width - first;
    return left <= 0 ? 0 : left < count ? left : count;
}

/* Elements past the view's width read as zero, and are not written. */
PORTABLE void view_read(const struct view *view, int64_t token, int32_t head, int32_t first,
                        float *to, int32_t count)
{
    const size_t present = view_reach(view, first, count);
    memset(to, 0, count * sizeof *to);
    if (present)
        dtype_to_f32((recurd_dtype)view->dtype, view_address(view, token, head, first), to,
                     present);
}

PORTABLE void view_write(const struct view *view, int64_t token, int32_t head, int32_t first,
                         const float *from, int32_t count)
{
    const size_t present = view_reach(view, first, count);
    if (present)
        dtype_from_f32((recurd_dtype)view->dtype, from, view_address(view, token, head, first),
                       present);
}

PORTABLE float view_get(const struct view *view, int64_t token, int32_t head, int32_t index)
{
    float x = 0;
    view_read(view, token, head, index, &x, 1);
    return x;
}

PORTABLE void view_set(const struct view *view, int64_t token, int32_t head, int32_t index, float x)
{
    view_write(view, token, head, index, &x, 1);
}

/* The CPU has nothing to overlap, so it widens at once. */
PORTABLE struct stored_quad quad_fetch(const struct view *view, int64_t token, int32_t head,
                                       int32_t first)
{
    struct quad wide;
    struct stored_quad stored;
    view_read(view, token, head, first, wide.at, 4);
    memcpy(&stored, &wide, sizeof stored);
    return stored;
}

PORTABLE struct quad quad_widen(const struct view *view, struct stored_quad stored)
{
    (void)view;
    struct quad wide;
    memcpy(&wide, &stored, sizeof wide);
    return wide;
}

PORTABLE void quad_store(const struct view *view, int64_t token, int32_t head, int32_t first,
                         struct quad x)
{
    view_write(view, token, head, first, x.at, 4);
}

#endif

PORTABLE struct quad quad_load(const struct view *view, int64_t token, int32_t head, int32_t first)
{
    return quad_widen(view, quad_fetch(view, token, head, first));
}

PORTABLE struct quad quad_of(float x)
{
    const struct quad all = {{x, x, x, x}};
    return all;
}

/* a b + c */
PORTABLE struct quad quad_fma(struct quad a, struct quad b, struct quad c)
{
    for (int i = 0; i < 4; i++)
        c.at[i] += a.at[i] * b.at[i];
    return c;
}

PORTABLE struct quad quad_product(struct quad a, struct quad b)
{
    for (int i = 0; i < 4; i++)
        a.at[i] *= b.at[i];
    return a;
}

PORTABLE struct quad quad_scaled(struct quad a, float factor)
{
    return quad_product(a, quad_of(factor));
}

PORTABLE float quad_sum(struct quad a)
{
    return (a.at[0] + a.at[1]) + (a.at[2] + a.at[3]);
}

PORTABLE float quad_dot(struct quad a, struct quad b)
{
    return quad_sum(quad_product(a, b));
}

#endif
