// A preparing warp: all of a block that does not involve the state.
#pragma once

#include "kernels/cuda/block16/inverse.cuh"
#include "kernels/cuda/block16/load.cuh"
#include "kernels/cuda/block16/products.cuh"
#include "kernels/cuda/primitives/margins.cuh"

namespace recurd::blockwise
{

template <class T, int K, Form FORM>
class Preparer
{
  public:
    DEVICE Preparer(const Launch &launch, Header<K> &header, Stage<K, FORM> &stage)
        : launch(launch), call(launch.call), header(header), job(header.current.job), stage(stage)
    {
    }

    DEVICE void run(const Roles &roles, int index)
    {
        const int per_token = rows_per_token<FORM>(call), total = job.tokens * per_token;
        const ChannelGates transform(call, job.head);
        RowGates<FORM> gates(call, job.head);
        gates.fetch_parameters();
        for (int first = index * BLOCK; first < total; first += roles.stages * BLOCK) {
            const int rows = job.kind == Job::BLANK ? 0 : min(BLOCK, total - first);
            const Row row(job.first_token, first + own_row(), per_token);
            const auto raw = gates.fetch(row, own_row() < rows);
            BlockRows(job, per_token, first, rows).load(header.sources, stage.tiles);
            const Gate converted = gates.convert(raw, row),
                       gate = own_row() < rows ? converted : Gate{};
            await_copies();
            __syncwarp();
            if constexpr (gates_channels(FORM))
                prepare(ChannelProducts<T, K, FORM>(launch, stage, rows, header.parameters)
                            .run(transform),
                        gate);
            else
                prepare(multiply_rows<T>(launch, stage), gate);
            roles.prepared(index).arrive();
            roles.released(index).sync();
            if (launch.has_outputs())
                BlockRows(job, per_token, first, min(BLOCK, total - first))
                    .store(header.outputs, stage.tiles.v);
            __syncwarp();
        }
    }

  private:
    static constexpr bool RANK_TWO = FORM == Form::RANK_TWO;

    // Where a lane has a row to itself, both halves of the warp do the same.
    DEVICE static int own_row()
    {
        return lane_index() % BLOCK;
    }

    DEVICE void prepare(const Products &products, Gate gate)
    {
        Margins margins;
        __syncwarp();
        const float strength = scale_rows(gate);
        __syncwarp();

        // The decay between two rows, and what the earlier one writes with.
        Floats weights;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            weights[i] = RANK_TWO ? 1 : stage.weight.across(i);
            if constexpr (!gates_channels(FORM))
                weights[i] *= fast_exp2(stage.gate_sum.down(i) - stage.gate_sum.across(i));
        }
        RangeWatch<T> range;
        const auto store_triangle = [&](const BlockAddress &to, int lag, auto entry) {
            const Fragment block = pack_block<T>(
                [&](int i) { return fragment_column(i) + lag <= fragment_row(i) ? entry(i) : 0; });
            range.see(block);
            to.store(block);
        };
        if (launch.has_outputs()) {
            store_triangle(stage.query_key.block(), 0, [&](int i) {
                return stage.query_scale.down(i) * products.query_key[i] * weights[i];
            });
            if constexpr (RANK_TWO)
                store_triangle(stage.query_b.block(), 0,
                               [&](int i) { return products.query_b[i]; });
        }
        if constexpr (RANK_TWO)
            store_triangle(stage.delta_k.block(), 1, [&](int i) { return products.delta_k[i]; });

        bool sound = true;
        if (uses_delta<FORM>(call)) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                stage.triangle[fragment_row(i)][fragment_column(i)] =
                    fragment_column(i) >= fragment_row(i) ? 0
                    : RANK_TWO                            ? products.delta_b[i]
                               : -stage.key_scale.down(i) * products.delta_k[i] * weights[i];
            __syncwarp();
            const float gate_share =
                gates_channels(FORM) ? products.mildest_gate / BLOCK : gate_log2(gate.g);
            margins.add_token(strength, gate_share);
            margins.add_squares(strength, invert(stage.triangle, stage.inverse, range));
            sound = margins.hold();
        }
        sound &= !__any_sync(ALL_LANES, products.overflowed || range.overflowed());
        if (lane_index() == 0)
            stage.careful = !sound;
    }

    // Fills in the factors of each row. Returns how much of its own direction this lane's erases.
    DEVICE float scale_rows(Gate gate)
    {
        const int row = own_row();
        const float key_norm = stage.key_norm.of[row];
        float key_scale = 1, query_scale = 1, so_far = 1, after = 1;
        if (!RANK_TWO && call.options.qk_l2norm) {
            key_scale = rsqrtf(key_norm + L2NORM_EPSILON);
            query_scale = rsqrtf(stage.query_norm.of[row] + L2NORM_EPSILON);
        }
        float sum = 0;
        if constexpr (!gates_channels(FORM)) {
            sum = running_sum(lane_index() < BLOCK ? gate_log2(gate.g) : 0);
            so_far = fast_exp2(sum);
            after = fast_exp2(__shfl_sync(ALL_LANES, sum, BLOCK - 1) - sum);
        }
        if (lane_index() < BLOCK) {
            stage.gate_sum.of[row] = sum;
            stage.key_scale.of[row] = key_scale;
            stage.query_scale.of[row] = query_scale;
            stage.weight.of[row] = gate.beta * key_scale;
            stage.erase.of[row] = so_far * key_scale;
            stage.query.of[row] = so_far * query_scale;
            stage.write.of[row] = after * gate.beta * key_scale;
        }
        if (!gates_channels(FORM) && lane_index() == BLOCK - 1)
            stage.decay[0].x = so_far;
        return gate.beta * key_norm * key_scale * key_scale;
    }

    const Launch &launch;
    const Call &call;
    Header<K> &header;
    const Job &job;
    Stage<K, FORM> &stage;
};

} // namespace recurd::blockwise
