// One row of the recurrence in fp32, for the recurrent kernel and for careful chunks.
//
//   u = beta (v - S'(d k))      o = S'(d q) + (k.q) u              S = d S + k u'
//   w = S'a                     o = S'(d q) + (k.q) v + (b.q) w    S = d S + k v' + b w'
//
// All products read the old S, so a step passes over the state once.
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

// A row in shared memory, with COLUMNS of its values. What a form does not use has a token size.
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
};

// One warp converts one row to fp32. If `convolved`, the row's q, k and v are in `to` already.
template <int K, int COLUMNS, Form FORM>
DEVICE void stage_row(const Launch &launch, const Job &job, Row row, int first_column,
                      Staged<K, COLUMNS, FORM> &to, bool convolved = false)
{
    constexpr int KEYS = K / WARP, VALUES = COLUMNS / WARP;
    const advance &call = launch.call;
    const int lane = lane_index();
    const int key_dim = job.kind == Job::BLANK ? 0 : call.shape.key_dim;
    const int columns = job.kind == Job::STATE ? call.shape.value_dim - first_column : 0;

    // All the loads start before the first is needed.
    const auto fetch = [&](auto &bits, op_input input, int first, int count) {
        const int offset = head_offset(call.shape, input, job.head, row.step) + first + lane;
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
        const ChannelParameter parameter(call, job.sequence, job.head);
#pragma unroll
        for (int i = 0; i < KEYS; i++)
            parameters[i] = i * WARP + lane < key_dim ? parameter[i * WARP + lane] : 0;
    }
    const bool has_rate = FORM == Form::RANK_TWO && call.inputs[OP_KK].data;
    if constexpr (FORM == Form::RANK_TWO) {
        fetch(a_bits, OP_A, 0, key_dim);
        fetch(b_bits, has_rate ? OP_KK : OP_B, 0, key_dim);
    }
    const Gate gate = job.kind == Job::BLANK ? Gate{} : row_gate<FORM>(call, job.head, row);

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
            const ChannelGates gates(call, job.head);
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
                column < columns ? skip_weight(call, job.head, first_column + column) * v : 0,
                call.inputs[OP_Z].data ? silu(widen(z_bits[i])) : 1};
    }
    k_overlap = lane_sum(k_overlap);
    b_overlap = FORM == Form::RANK_TWO ? lane_sum(b_overlap) : 0;
    if (lane == 0)
        to.scalars = {Decay::of(gate.g), gate.beta, k_overlap, b_overlap};
}

// COUNT neighbours in shared memory, in one load.
template <int COUNT, class Item>
DEVICE auto neighbours(const Item &first)
{
    struct alignas(COUNT * sizeof(Item)) Neighbours {
        Item of[COUNT];
    };
    return reinterpret_cast<const Neighbours &>(first);
}

// A lane's part of the state is at(i, c), in row(i) and column(c) of the staged ones, for i below
// ROWS and c below COLUMNS. Its rows come in runs of RUN, and sum() adds over the lanes that share
// its columns. Returns S'q for its column number output_index(), if it has one.
template <class State, int K, int COLUMNS, Form FORM>
DEVICE float take_step(State &state, const Staged<K, COLUMNS, FORM> &row, bool erases)
{
    constexpr int RUN = State::RUN;
    constexpr bool CHANNELS = gates_channels(FORM);
    const auto scalars = row.scalars;
    float erased[State::COLUMNS] = {}, along_q[State::COLUMNS] = {};
#pragma unroll
    for (int run = 0; run < State::ROWS; run += RUN) {
        const auto q = neighbours<RUN>(row.q[State::row(run)]);
        const auto eraser = neighbours<RUN>((CHANNELS ? row.eraser : row.k)[State::row(run)]);
#pragma unroll
        for (int i = 0; i < RUN; i++)
#pragma unroll
            for (int c = 0; c < State::COLUMNS; c++) {
                erased[c] += state.at(run + i, c) * eraser.of[i];
                along_q[c] += state.at(run + i, c) * q.of[i];
            }
    }

    const auto total = [&](float x) {
        return CHANNELS ? State::sum(x) : scalars.decay(State::sum(x));
    };
    float u[State::COLUMNS], output = 0;
#pragma unroll
    for (int c = 0; c < State::COLUMNS; c++) {
        const float v = row.v[State::column(c)];
        erased[c] = erases ? total(erased[c]) : 0;
        u[c] = FORM == Form::RANK_TWO ? v : scalars.beta * (v - erased[c]);
        float o = total(along_q[c]) + scalars.k_overlap * u[c];
        if constexpr (FORM == Form::RANK_TWO)
            o += scalars.b_overlap * erased[c];
        output = c == State::output_index() ? o : output;
    }

#pragma unroll
    for (int run = 0; run < State::ROWS; run += RUN) {
        const auto k = neighbours<RUN>(row.k[State::row(run)]);
        const auto b = neighbours<RUN>(row.b[FORM == Form::RANK_TWO ? State::row(run) : 0]);
        const auto decay = neighbours<RUN>(row.decay[CHANNELS ? State::row(run) : 0]);
#pragma unroll
        for (int i = 0; i < RUN; i++)
#pragma unroll
            for (int c = 0; c < State::COLUMNS; c++) {
                float written = k.of[i] * u[c];
                if constexpr (FORM == Form::RANK_TWO)
                    written += b.of[i] * erased[c];
                float &s = state.at(run + i, c);
                s = (CHANNELS ? decay.of[i] : scalars.decay)(s, written);
            }
    }
    return output;
}

// Takes the staged row, which is `place`, and writes its outputs.
template <class State, int K, int COLUMNS, Form FORM>
DEVICE void run_row(const Launch &launch, const Job &job, State &state, Row place, int first_column,
                    const Staged<K, COLUMNS, FORM> &row)
{
    const advance &call = launch.call;
    float output = take_step(state, row, has_eraser<FORM>(call)) * call.options.scale;
    const int column = State::column(State::output_index());
    if (!launch.has_outputs() || !call.output || !place.is_last ||
        State::output_index() >= State::COLUMNS || first_column + column >= call.shape.value_dim)
        return;
    if constexpr (FORM == Form::PER_HEAD)
        output = (output + row.finish[column].x) * row.finish[column].y;
    const int64_t head = int64_t(place.token) * call.shape.value_heads + job.head;
    store_element(call.output, call.inputs[OP_Q].dtype,
                  head * call.shape.value_dim + first_column + column, output);
}

} // namespace recurd
