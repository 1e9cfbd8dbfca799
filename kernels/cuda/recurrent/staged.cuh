// A row's inputs as the fp32 recurrence wants them, in shared memory.
#pragma once

#include "kernels/cuda/primitives/gates.cuh"

namespace recurd
{

// d = e^g. Near 1 it is kept as d - 1, so that its rounding does not compound. Its last bit says
// so.
struct Decay {
    float change;

    DEVICE static Decay of(float g)
    {
        float series = 1.0f / 40320; // for (e^g - 1) / g
#pragma unroll
        for (const int factorial : {5040, 720, 120, 24, 6, 2, 1})
            series = fmaf(series, g, 1.0f / factorial);
        return either(fabsf(g) < 0.5f, series * g, expf(g));
    }

    // From d - 1 if it `is_mild`, and otherwise from d. A branch would take longer.
    DEVICE static Decay either(bool is_mild, float less_one, float whole)
    {
        const uint32_t mild = opaque(__float_as_uint(less_one) | 1);
        const uint32_t steep = opaque(__float_as_uint(whole) & ~1U);
        return {__uint_as_float(is_mild ? mild : steep)};
    }

    DEVICE float less_one() const
    {
        return __float_as_uint(change) & 1 ? change : change - 1;
    }

    // d x + y
    DEVICE float operator()(float x, float y = 0) const
    {
        return fmaf(__float_as_uint(change) & 1 ? 1.0f : 0.0f, x, fmaf(change, x, y));
    }
};

// With up to WIDEST of the row's values. The arrays that a form does not use are all but empty.
template <int K, Form FORM>
struct alignas(16) Staged {
    static constexpr int UNUSED = 4;

    float k[K];
    float q[K]; // times d, where that is per channel
    float v[WIDEST];
    Decay decay[gates_channels(FORM) ? K : UNUSED];
    float delta_key[gates_channels(FORM) ? K : UNUSED];
    float b[FORM == Form::RANK_TWO ? K : UNUSED];
    float2 finish[FORM == Form::PER_HEAD ? WIDEST : UNUSED]; // o becomes (o + x) y
    struct alignas(16) Scalars {
        Decay decay;
        float beta;
        float k_overlap; // k.q
        int token;       // whose output the row gives, or -1
    } scalars;
    float b_overlap;
    float key_norm;
    float gate; // g, where that is per head

    DEVICE float *channels(op_input input)
    {
        return input == OP_Q ? q : input == OP_K ? k : v;
    }
};

// Neighbouring columns of a state, which one thread block takes.
struct Band {
    int columns; // of the whole state
    int first;
    int width;

    DEVICE Band(int columns, int index, int widest)
        : columns(columns), first(index * widest), width(min(widest, columns - first))
    {
    }
};

// Converts a job's rows to fp32, whether or not it is padding. A row's keys, its values and its
// gate go to different warps, so that even a single row is shared out. Each warp waits for memory
// once in a round.
template <int K, Form FORM>
class Stager
{
  public:
    // If `convolved`, the rows' q, k and v are in their places already.
    DEVICE Stager(const Launch &launch, const Job &job, Band band, bool convolved)
        : launch(launch), call(launch.call), job(job), band(band), convolved(convolved),
          lane(opaque(threadIdx.x) & (WARP - 1)), head(opaque(job.head))
    {
    }

    // Up to 32 rows from number `first` on. This is number `warp` of 4 or more `warps`.
    DEVICE void stage(int first, int count, Staged<K, FORM> *to, int warp, int warps) const
    {
        const auto row = [&](int i) {
            return Row(job.first_token, first + i, rows_per_token<FORM>(call));
        };
#pragma unroll 1
        for (int done = 0; done < count; done += warps) {
            const int key_row = done + warp, value_row = done + (warp ^ 1);
            const bool takes_gate = warp == 2 && done == 0 && lane < count;
            Keys keys;
            Values values;
            RowGates<FORM> gates(call, head);
            typename RowGates<FORM>::Raw gate;
            if (key_row < count)
                keys = fetch_keys(row(key_row));
            if (value_row < count)
                values = fetch_values(row(value_row));
            if (takes_gate) {
                gates.fetch_parameters();
                gate = gates.fetch(row(lane));
            }
            if (key_row < count)
                stage_keys(keys, to[key_row]);
            if (value_row < count)
                stage_values(values, to[value_row]);
            if (takes_gate)
                stage_gate(gates.convert(gate, row(lane)), row(lane), to[lane]);
        }
    }

    // The same for a single row, in the fewest instructions. It awaits earlier kernels, as late as
    // it can.
    DEVICE void stage_one(Staged<K, FORM> &to, int warp) const
    {
        const Row row(job.first_token, 0, 1);
        RowGates<FORM> gates(call, head);
        if (warp == 0) {
            const KeysAs<Located> at = find_keys<Located>(row);
            await_earlier_kernels();
            stage_keys({at.k, at.q, at.g, at.a, at.b, at.parameters, fetch_log_rate()}, to);
        } else if (warp == 1) {
            await_earlier_kernels();
            stage_values(fetch_values(row), to);
        } else if (warp == 2 && lane == 0) {
            await_earlier_kernels();
            gates.fetch_parameters();
            stage_gate(gates.convert(gates.fetch(row), row), row, to);
        }
    }

  private:
    static constexpr int KEYS = K / WARP, VALUES = WIDEST / WARP;
    static constexpr bool RANK_TWO = FORM == Form::RANK_TWO;

    // What a form does not use is never loaded.
    template <template <int> class Each>
    struct KeysAs {
        Each<KEYS> k, q, g, a, b, parameters;
        Fetched<1> log_rate;
    };
    using Keys = KeysAs<Fetched>;

    struct Values {
        Fetched<VALUES> v, z, skip;
    };

    DEVICE bool has_rate() const
    {
        return RANK_TWO && call.inputs[OP_KK].data;
    }

    // All but the log_rate.
    template <template <int> class Each>
    DEVICE KeysAs<Each> find_keys(Row row) const
    {
        const int key_dim = call.shape.key_dim;
        const auto find = [&](op_input input, int count) {
            return Each<KEYS>::across_warp(call.inputs[input], row.token,
                                           launch.head_offset(input, head, row.step), count);
        };
        const ChannelParameter parameter(launch, job.sequence, head);
        return {
            find(OP_K, convolved ? 0 : key_dim),
            find(OP_Q, convolved ? 0 : key_dim),
            find(OP_G, key_dim),
            find(OP_A, key_dim),
            has_rate() ? find(OP_KK, key_dim) : find(OP_B, key_dim),
            Each<KEYS>::across_warp(parameter.tensor, parameter.row, parameter.offset, key_dim)};
    }

    DEVICE Fetched<1> fetch_log_rate() const
    {
        return fetch_element(call.inputs[OP_A_LOG], 0, head);
    }

    DEVICE Keys fetch_keys(Row row) const
    {
        Keys keys = find_keys<Fetched>(row);
        keys.log_rate = fetch_log_rate();
        return keys;
    }

    DEVICE Values fetch_values(Row row) const
    {
        const int count = job.kind == Job::TRANSITION ? 0 : band.width;
        const int offset = launch.head_offset(OP_V, head, row.step) + band.first;
        return {Fetched<VALUES>::across_warp(call.inputs[OP_V], row.token, offset,
                                             convolved ? 0 : count),
                Fetched<VALUES>::across_warp(call.inputs[OP_Z], row.token, offset, count),
                fetch_skip<VALUES>(call, head, band.first + lane, count - lane)};
    }

    DEVICE void stage_keys(const Keys &raw, Staged<K, FORM> &to) const
    {
        float k[KEYS], q[KEYS], a[KEYS], b[KEYS], kk = 0, qq = 0, kq = 0, bq = 0;
#pragma unroll
        for (int i = 0; i < KEYS; i++) {
            k[i] = raw.k[i];
            q[i] = raw.q[i];
        }
        if (convolved)
#pragma unroll
            for (int i = 0; i < KEYS; i++) {
                k[i] = to.k[i * WARP + lane];
                q[i] = to.q[i * WARP + lane];
            }
#pragma unroll
        for (int i = 0; i < KEYS; i++) {
            if constexpr (RANK_TWO) {
                a[i] = raw.a[i];
                b[i] = raw.b[i];
                if (has_rate())
                    expand_rate(k[i], a[i], b[i], raw.parameters[i]);
                bq += b[i] * q[i];
            }
            kk += k[i] * k[i];
            qq += q[i] * q[i];
            kq += k[i] * (reads_first<FORM>(call) ? q[i] * raw.parameters[i] : q[i]);
        }
        const bool normalises = !RANK_TWO && call.options.qk_l2norm;
        if constexpr (RANK_TWO)
            sum_together(kq, bq);
        else
            sum_together(kk, qq, kq);
        const float k_scale = normalises ? rsqrtf(kk + L2NORM_EPSILON) : 1;
        const float q_scale = normalises ? rsqrtf(qq + L2NORM_EPSILON) : 1;
        if (lane == 0) {
            to.scalars.k_overlap = kq * k_scale * q_scale;
            if constexpr (RANK_TWO)
                to.b_overlap = bq;
            else if constexpr (FORM == Form::PER_HEAD)
                to.key_norm = normalises ? 1 : kk * rsqrtf(kk + L2NORM_EPSILON);
        }

        float g[KEYS];
        if constexpr (gates_channels(FORM)) {
            const bool transforms = !RANK_TWO && call.options.gate_in_kernel;
#pragma unroll
            for (int i = 0; i < KEYS; i++)
                g[i] = transforms ? raw.g[i] + raw.parameters[i] : raw.g[i];
            if (transforms)
                ChannelGates(call.options, raw.log_rate[0]).apply<false>(g);
        }
#pragma unroll
        for (int i = 0; i < KEYS; i++) {
            const int channel = i * WARP + lane;
            to.k[channel] = k[i] *= k_scale;
            q[i] *= q_scale;
            if constexpr (gates_channels(FORM)) {
                const Decay decay = to.decay[channel] = Decay::of(g[i]);
                to.delta_key[channel] = RANK_TWO ? a[i] : decay(k[i]);
                q[i] = reads_first<FORM>(call) ? q[i] : decay(q[i]);
            }
            if constexpr (RANK_TWO)
                to.b[channel] = b[i];
            to.q[channel] = q[i];
        }
    }

    DEVICE void stage_values(const Values &raw, Staged<K, FORM> &to) const
    {
        const bool finishes = FORM == Form::PER_HEAD && finishes_outputs(call);
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            if (!convolved)
                to.v[i * WARP + lane] = raw.v[i];
        if (finishes)
#pragma unroll
            for (int i = 0; i < VALUES; i++)
                to.finish[i * WARP + lane] = {raw.skip[i] * to.v[i * WARP + lane],
                                              call.inputs[OP_Z].data ? silu(raw.z[i]) : 1};
    }

    DEVICE static void stage_gate(Gate gate, Row row, Staged<K, FORM> &to)
    {
        to.scalars.decay = Decay::of(gate.g);
        to.scalars.beta = gate.beta;
        to.scalars.token = row.is_last ? row.token : -1;
        to.gate = gate.g;
    }

    const Launch &launch;
    const Call &call;
    const Job &job;
    const Band band;
    const bool convolved;
    const int lane;
    const int head;
};

} // namespace recurd
