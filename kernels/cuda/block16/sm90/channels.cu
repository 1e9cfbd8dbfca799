// Choosing an instance of the Hopper kernel for gates per channel, and launching it.
#include "kernels/cuda/block16/sm90/channels.cuh"
#include "kernels/cuda/block16/sm90/entry.cuh"
#include "kernels/cuda/chunk64/sm90/tensor_map.cuh"

namespace recurd
{
namespace channels
{
namespace
{

// Null if there is none. With K up to half of an instance's, most of its work would be padding.
const Instance *instance_of(const Call &call)
{
    const bool narrow = call.shape.key_dim <= Panel::SIDE;
    const Instance *instance = call.form == Form::RANK_TWO ? &NARROW_RANK_TWO
                               : call.delta                ? &WIDE_DELTA
                               : narrow                    ? &NARROW_ADDITIVE
                                                           : &WIDE_ADDITIVE;
    return divide_up(call.shape.key_dim, Panel::SIDE) * Panel::SIDE == instance->key_dim ? instance
                                                                                         : nullptr;
}

cudaError_t load(const gpu_device &)
{
    for (const Instance *instance :
         {&NARROW_ADDITIVE, &WIDE_ADDITIVE, &WIDE_DELTA, &NARROW_RANK_TWO})
        for (const auto &kernel : instance->kernels)
            if (const cudaError_t result = load_kernels({kernel.function}, kernel.shared_bytes))
                return result;
    return cudaSuccess;
}

int slice_columns(const op_shape &shape)
{
    return divide_up(shape.key_dim, Panel::SIDE) * Panel::SIDE;
}

int workers(const gpu_device &gpu, const Launch &launch)
{
    return gpu.base.info.processors * instance_of(launch.call)->resident /
           launch.slices(launch.slice_columns);
}

void run(Queue &queue, const Launch &launch)
{
    const Call &call = launch.call;
    const op_shape &shape = call.shape;
    Maps maps{};
    const auto map = [&](CUtensorMap &map, op_input input, int heads, int columns) {
        map_tokens(queue, map, call.inputs[input], {call.tokens, heads, columns}, BLOCK);
    };
    map(maps.q, OP_Q, shape.key_heads, shape.key_dim);
    map(maps.k, OP_K, shape.key_heads, shape.key_dim);
    map(maps.a, OP_A, shape.key_heads, shape.key_dim);
    map(maps.b, call.inputs[OP_KK].data ? OP_KK : OP_B, shape.key_heads, shape.key_dim);
    map(maps.v, OP_V, shape.value_heads, shape.value_dim);
    maps.g = maps.k; // without gates, none of its rows are read
    map(maps.g, OP_G, shape.value_heads, shape.key_dim);
    const Instance &instance = *instance_of(call);
    const auto &kernel = instance.kernels[launch.has_outputs()];
    queue.launch(kernel.function, dim3(launch.workers, launch.slices(launch.slice_columns)),
                 instance.threads, kernel.shared_bytes, launch, maps);
}

} // namespace
} // namespace channels

const Family HOPPER_CHANNELS = {channels::load,
                                channels::workers,
                                channels::run,
                                channels::slice_columns,
                                {11, 0.4f},
                                false, // finds_starts
                                true}; // takes_brief_warmups

const char *channels_shape_objection(const Call &call)
{
    if (call.options.householders > 1)
        return "it takes only one delta step for each token";
    if (call.inputs[OP_Q].dtype != RECURD_BF16)
        return "with a gate for each channel it takes only bf16";
    if (!channels::instance_of(call) || (call.shape.key_dim | call.shape.value_dim) % 8)
        return "it takes K from 72 to 128 for kda, up to 64 for rwkv7, and up to 128 for gla and "
               "rwkv6, with K and V multiples of 8";
    return nullptr;
}

} // namespace recurd
