// One row of the recurrence in fp32.
//
//   u = beta (v - S'(d k))      o = S'(d q) + (k.q) u              S = d S + k u'
//   w = S'a                     o = S'(d q) + (k.q) v + (b.q) w    S = d S + k v' + b w'
//
// All products read the old S, so a step passes over the state once.
#pragma once

#include "kernels/cuda/recurrent/staged.cuh"

namespace recurd
{

// A lane's part of a State is at(i, c), in row(i) and its column number c, for i below ROWS and c
// below COLUMNS. Its rows come in runs of RUN. Of the lanes that share these columns, each answers
// for one of them: total(x) adds up their x for that one, and of_column(x, c) is the x of a lane
// that answers for c.
template <class State>
struct Step {
    static constexpr int COLUMNS = State::COLUMNS, RUN = State::RUN;

    float along_key[COLUMNS] = {}, along_q[COLUMNS] = {};
    float u, w; // in this lane's own column

    // This lane's share of the products with the old state.
    template <int K, Form FORM>
    DEVICE void read(State &state, const Staged<K, FORM> &row)
    {
        const float *delta_keys = gates_channels(FORM) ? row.delta_key : row.k;
#pragma unroll
        for (int run = 0; run < State::ROWS; run += RUN) {
            const auto q = neighbours<RUN>(row.q[State::row(run)]);
            const auto delta_key = neighbours<RUN>(delta_keys[State::row(run)]);
#pragma unroll
            for (int i = 0; i < RUN; i++)
#pragma unroll
                for (int c = 0; c < COLUMNS; c++) {
                    along_key[c] += state.at(run + i, c) * delta_key.of[i];
                    along_q[c] += state.at(run + i, c) * q.of[i];
                }
        }
    }

    // Adds up the shares, and finds u. Returns the output, before `scale`, in this lane's `column`
    // of the staged ones.
    template <int K, Form FORM>
    DEVICE float solve(const Staged<K, FORM> &row, int column, bool has_delta)
    {
        const auto scalars = row.scalars;
        const auto total = [&](const float(&x)[COLUMNS]) {
            return gates_channels(FORM) ? State::total(x) : scalars.decay(State::total(x));
        };
        const float v = row.v[column];
        w = total(along_key);
        u = FORM == Form::RANK_TWO ? v : scalars.beta * (has_delta ? v - w : v);
        const float output = total(along_q) + scalars.k_overlap * u;
        return FORM == Form::RANK_TWO ? output + row.b_overlap * w : output;
    }

    template <int K, Form FORM>
    DEVICE void write(State &state, const Staged<K, FORM> &row) const
    {
        constexpr bool CHANNELS = gates_channels(FORM), RANK_TWO = FORM == Form::RANK_TWO;
        const Decay common = row.scalars.decay;
        float all_u[COLUMNS], all_w[COLUMNS];
#pragma unroll
        for (int c = 0; c < COLUMNS; c++) {
            all_u[c] = State::of_column(u, c);
            all_w[c] = RANK_TWO ? State::of_column(w, c) : 0;
        }
#pragma unroll
        for (int run = 0; run < State::ROWS; run += RUN) {
            const auto k = neighbours<RUN>(row.k[State::row(run)]);
            const auto b = neighbours<RUN>(row.b[RANK_TWO ? State::row(run) : 0]);
            const auto decay = neighbours<RUN>(row.decay[CHANNELS ? State::row(run) : 0]);
#pragma unroll
            for (int i = 0; i < RUN; i++)
#pragma unroll
                for (int c = 0; c < COLUMNS; c++) {
                    float written = k.of[i] * all_u[c];
                    if constexpr (RANK_TWO)
                        written += b.of[i] * all_w[c];
                    float &s = state.at(run + i, c);
                    s = (CHANNELS ? decay.of[i] : common)(s, written);
                }
        }
    }
};

// One column of a job's outputs.
class OutputColumn
{
  public:
    const int column; // within the band

    // Of the lanes that answer for a column, one `writes` it.
    DEVICE OutputColumn(const Launch &launch, const Job &job, Band band, int column, bool writes)
        : column(column), call(launch.call), is_blank(job.kind == Job::BLANK),
          offset(writes && column < band.width && launch.has_outputs() && call.output
                     ? job.head * call.shape.value_dim + band.first + column
                     : -1)
    {
    }

    // Finishes and stores what Step::solve() returned for the first `count` of these rows.
    template <int K, Form FORM, int MOST>
    DEVICE void store(const Staged<K, FORM> *rows, int count, float (&o)[MOST]) const
    {
        if (offset < 0)
            return;
#pragma unroll
        for (float &x : o)
            x *= call.options.scale;
        if (FORM == Form::PER_HEAD && finishes_outputs(call))
#pragma unroll
            for (int i = 0; i < MOST; i++)
                o[i] = (o[i] + rows[i].finish[column].x) * rows[i].finish[column].y;
        const auto store_all = [&](auto *output) {
            const uint32_t stride = call.shape.value_heads * call.shape.value_dim;
#pragma unroll
            for (int i = 0; i < MOST; i++)
                if (const int token = rows[i].scalars.token; i < count && token >= 0)
                    (output + offset)[uint64_t(uint32_t(token)) * stride] = is_blank ? 0 : o[i];
        };
        with_type(call.output, call.inputs[OP_Q].dtype, store_all);
    }

  private:
    const Call &call;
    const bool is_blank;
    const int offset; // in a token, or -1
};

template <class State, int K, Form FORM>
DEVICE void run_rows(const Call &call, State &state, const Staged<K, FORM> *rows, int count,
                     const OutputColumn &outputs)
{
#pragma unroll 1
    for (int i = 0; i < count; i++) {
        Step<State> step;
        step.read(state, rows[i]);
        float output[] = {step.solve(rows[i], outputs.column, uses_delta<FORM>(call))};
        step.write(state, rows[i]);
        outputs.store(rows + i, 1, output);
    }
}

} // namespace recurd
