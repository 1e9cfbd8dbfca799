// One row of the recurrence in fp32, for the recurrent kernel and for careful chunks.
//
//   u = beta (v - S'(d k))      o = S'(d q) + (k.q) u              S = d S + k u'
//   w = S'a                     o = S'(d q) + (k.q) v + (b.q) w    S = d S + k v' + b w'
//
// All products read the old S, so a step passes over the state once.
#pragma once

#include "kernels/cuda/staged.cuh"

namespace recurd
{

// COUNT neighbours in shared memory, in one load.
template <int COUNT, class Item>
DEVICE auto neighbours(const Item &first)
{
    struct alignas(COUNT * sizeof(Item)) Neighbours {
        Item of[COUNT];
    };
    return reinterpret_cast<const Neighbours &>(first);
}

// A lane's part of a State is at(i, c), in row(i) and column(c) of the staged ones, for i below
// ROWS and c below COLUMNS. Its rows come in runs of RUN, and sum() adds over the lanes that share
// its columns. It writes the output of its column number output_index(), if it has such a one.
template <class State>
struct Step {
    static constexpr int COLUMNS = State::COLUMNS, RUN = State::RUN;

    float erased[COLUMNS] = {}, along_q[COLUMNS] = {}, u[COLUMNS];

    // This lane's share of the products with the old state.
    template <int K, int WIDTH, Form FORM>
    DEVICE void read(State &state, const Staged<K, WIDTH, FORM> &row)
    {
        const float *erasers = gates_channels(FORM) ? row.eraser : row.k;
#pragma unroll
        for (int run = 0; run < State::ROWS; run += RUN) {
            const auto q = neighbours<RUN>(row.q[State::row(run)]);
            const auto eraser = neighbours<RUN>(erasers[State::row(run)]);
#pragma unroll
            for (int i = 0; i < RUN; i++)
#pragma unroll
                for (int c = 0; c < COLUMNS; c++) {
                    erased[c] += state.at(run + i, c) * eraser.of[i];
                    along_q[c] += state.at(run + i, c) * q.of[i];
                }
        }
    }

    // Adds up the shares, and finds u. Returns this lane's output, before `scale`.
    template <int K, int WIDTH, Form FORM>
    DEVICE float solve(const Staged<K, WIDTH, FORM> &row, bool erases)
    {
        const auto scalars = row.scalars;
        const auto total = [&](float x) {
            return gates_channels(FORM) ? State::sum(x) : scalars.decay(State::sum(x));
        };
        float output = 0;
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
            const float v = row.v[State::column(c)];
            erased[c] = erases ? total(erased[c]) : 0;
            u[c] = FORM == Form::RANK_TWO ? v : scalars.beta * (v - erased[c]);
            float o = total(along_q[c]) + scalars.k_overlap * u[c];
            if constexpr (FORM == Form::RANK_TWO)
                o += scalars.b_overlap * erased[c];
            output = c == State::output_index() ? o : output;
        }
        return output;
    }

    template <int K, int WIDTH, Form FORM>
    DEVICE void write(State &state, const Staged<K, WIDTH, FORM> &row) const
    {
        constexpr bool CHANNELS = gates_channels(FORM), RANK_TWO = FORM == Form::RANK_TWO;
        const Decay common = row.scalars.decay;
#pragma unroll
        for (int run = 0; run < State::ROWS; run += RUN) {
            const auto k = neighbours<RUN>(row.k[State::row(run)]);
            const auto b = neighbours<RUN>(row.b[RANK_TWO ? State::row(run) : 0]);
            const auto decay = neighbours<RUN>(row.decay[CHANNELS ? State::row(run) : 0]);
#pragma unroll
            for (int i = 0; i < RUN; i++)
#pragma unroll
                for (int c = 0; c < COLUMNS; c++) {
                    float written = k.of[i] * u[c];
                    if constexpr (RANK_TWO)
                        written += b.of[i] * erased[c];
                    float &s = state.at(run + i, c);
                    s = (CHANNELS ? decay.of[i] : common)(s, written);
                }
        }
    }
};

// Finishes and stores what solve() returned for the staged row, which is `place`.
template <class State, int K, int WIDTH, Form FORM>
DEVICE void store_output(const Launch &launch, const Job &job, Row place, int first_column,
                         const Staged<K, WIDTH, FORM> &row, float output)
{
    const advance &call = launch.call;
    const int column = State::column(State::output_index());
    if (!launch.has_outputs() || !call.output || !place.is_last ||
        State::output_index() >= State::COLUMNS || first_column + column >= call.shape.value_dim)
        return;
    output *= call.options.scale;
    if constexpr (FORM == Form::PER_HEAD)
        output = (output + row.finish[column].x) * row.finish[column].y;
    const int64_t head = int64_t(place.token) * call.shape.value_heads + job.head;
    store_element(call.output, call.inputs[OP_Q].dtype,
                  head * call.shape.value_dim + first_column + column, output);
}

template <class State, int K, int WIDTH, Form FORM>
DEVICE void run_row(const Launch &launch, const Job &job, State &state, Row place, int first_column,
                    const Staged<K, WIDTH, FORM> &row)
{
    Step<State> step;
    step.read(state, row);
    const float output = step.solve(row, has_eraser<FORM>(launch.call));
    step.write(state, row);
    store_output<State>(launch, job, place, first_column, row, output);
}

} // namespace recurd
