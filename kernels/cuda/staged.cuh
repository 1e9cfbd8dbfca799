// A row's inputs as the fp32 recurrence wants them, in shared memory.
#pragma once

#include "kernels/cuda/gates.cuh"
#include "kernels/cuda/launch.cuh"

namespace recurd
{

// d = e^g. Mild decay is kept as d - 1, which its sign shows, so that its rounding does not
// compound.
struct Decay {
    float change;

    DEVICE static Decay of(float g)
    {
        return {g > -0.5f && g <= 0 ? -fabsf(expm1f(g)) : fabsf(expf(g))};
    }

    // d x + y
    DEVICE float operator()(float x, float y = 0) const
    {
        return fmaf(signbit(change) ? 1.0f : 0.0f, x, fmaf(change, x, y));
    }
};

// With COLUMNS of the row's values. The arrays that a form does not use are all but empty.
template <int K, int COLUMNS, Form FORM>
struct alignas(16) Staged {
    static constexpr int UNUSED = 4;

    float k[K];
    float q[K]; // times d, where that is per channel
    float v[COLUMNS];
    Decay decay[gates_channels(FORM) ? K : UNUSED];
    float eraser[gates_channels(FORM) ? K : UNUSED];
    float b[FORM == Form::RANK_TWO ? K : UNUSED];
    float2 finish[FORM == Form::PER_HEAD ? COLUMNS : UNUSED]; // o becomes (o + x) y
    struct alignas(16) Scalars {
        Decay decay;
        float beta;
        float k_overlap; // k.q
        float b_overlap;
    } scalars;
    float gate; // g, where that is per head
};

// One warp converts one row to fp32. If `convolved`, the row's q, k and v are in `to` already.
template <int K, int COLUMNS, Form FORM>
DEVICE void stage_row(const Launch &launch, const Job &job, Row row, int first_column,
                      Staged<K, COLUMNS, FORM> &to, bool convolved = false)
{
    constexpr int KEYS = K / WARP, VALUES = COLUMNS / WARP;
    const advance &call = launch.call;
    const int lane = opaque(threadIdx.x) & (WARP - 1), head = opaque(job.head);
    const int key_dim = job.kind == Job::BLANK ? 0 : call.shape.key_dim;
    const int columns = job.kind == Job::STATE ? call.shape.value_dim - first_column : 0;

    // All the loads start before the first is needed.
    const auto fetch = [&](auto &bits, op_input input, int first, int count) {
        const int offset = head_offset(call.shape, input, head, row.step) + first + lane;
#pragma unroll
        for (int i = 0; i < int(sizeof bits / sizeof *bits); i++)
            bits[i] = i * WARP + lane < count
                          ? load_bits(call.inputs[input], row.token, offset + i * WARP)
                          : 0;
    };
    uint32_t k_bits[KEYS], q_bits[KEYS], g_bits[KEYS], a_bits[KEYS], b_bits[KEYS];
    uint32_t v_bits[VALUES], z_bits[VALUES];
    fetch(k_bits, OP_K, 0, convolved ? 0 : key_dim);
    fetch(q_bits, OP_Q, 0, convolved ? 0 : key_dim);
    fetch(v_bits, OP_V, first_column, convolved ? 0 : columns);
    if constexpr (FORM == Form::PER_HEAD)
        fetch(z_bits, OP_Z, first_column, call.inputs[OP_Z].data ? columns : 0);
    float parameters[KEYS];
    if constexpr (gates_channels(FORM)) {
        fetch(g_bits, OP_G, 0, call.inputs[OP_G].data ? key_dim : 0);
        const ChannelParameter parameter(call, job.sequence, head);
#pragma unroll
        for (int i = 0; i < KEYS; i++)
            parameters[i] = i * WARP + lane < key_dim ? parameter[i * WARP + lane] : 0;
    }
    const bool has_rate = FORM == Form::RANK_TWO && call.inputs[OP_KK].data;
    if constexpr (FORM == Form::RANK_TWO) {
        fetch(a_bits, OP_A, 0, key_dim);
        fetch(b_bits, has_rate ? OP_KK : OP_B, 0, key_dim);
    }
    const Gate gate = job.kind == Job::BLANK ? Gate{} : row_gate<FORM>(call, head, row);

    const auto widen = [&](uint32_t bits) { return bits_to_float(bits, call.inputs[OP_Q].dtype); };
    float k[KEYS], q[KEYS], kk = 0, qq = 0;
#pragma unroll
    for (int i = 0; i < KEYS; i++) {
        k[i] = convolved ? to.k[i * WARP + lane] : widen(k_bits[i]);
        q[i] = convolved ? to.q[i * WARP + lane] : widen(q_bits[i]);
        kk += k[i] * k[i];
        qq += q[i] * q[i];
    }
    float k_scale = 1, q_scale = 1;
    if (call.options.qk_l2norm) {
        k_scale = __frsqrt_rn(lane_sum(kk) + L2NORM_EPSILON);
        q_scale = __frsqrt_rn(lane_sum(qq) + L2NORM_EPSILON);
    }

    float k_overlap = 0, b_overlap = 0;
#pragma unroll
    for (int i = 0; i < KEYS; i++) {
        const int channel = i * WARP + lane;
        k[i] *= k_scale;
        q[i] *= q_scale;
        float weighed = q[i];
        if constexpr (gates_channels(FORM)) {
            const ChannelGates gates(call, head);
            const float raw = bits_to_float(g_bits[i], call.inputs[OP_G].dtype);
            const Decay decay =
                Decay::of(gates.transforms() ? gates.transformed<false>(raw + parameters[i]) : raw);
            float eraser = decay(k[i]);
            if constexpr (FORM == Form::RANK_TWO) {
                float b = widen(b_bits[i]);
                eraser = widen(a_bits[i]);
                if (has_rate)
                    expand_rate(k[i], eraser, b, parameters[i]);
                to.b[channel] = b;
                b_overlap += b * q[i];
            }
            if (reads_first<FORM>(call))
                weighed *= parameters[i];
            else
                q[i] = decay(q[i]);
            to.decay[channel] = decay;
            to.eraser[channel] = eraser;
        }
        k_overlap += k[i] * weighed;
        to.k[channel] = k[i];
        to.q[channel] = q[i];
    }
#pragma unroll
    for (int i = 0; i < VALUES; i++) {
        const int column = i * WARP + lane;
        const float v = to.v[column] = convolved ? to.v[column] : widen(v_bits[i]);
        if constexpr (FORM == Form::PER_HEAD)
            to.finish[column] = {
                column < columns ? skip_weight(call, head, first_column + column) * v : 0,
                call.inputs[OP_Z].data ? silu(widen(z_bits[i])) : 1};
    }
    k_overlap = lane_sum(k_overlap);
    b_overlap = FORM == Form::RANK_TWO ? lane_sum(b_overlap) : 0;
    if (lane == 0) {
        to.scalars = {Decay::of(gate.g), gate.beta, k_overlap, b_overlap};
        to.gate = gate.g;
    }
}

} // namespace recurd
