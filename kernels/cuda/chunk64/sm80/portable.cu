// The chunked kernel on mma.sync: for sm_80 and later, any head size and any alignment.
//
// Four warps take 64 value columns and go through the steps of chunk.cuh together. Several blocks
// share a multiprocessor, and it is they that hide one another's loads.
#include "kernels/cuda/chunk64/inverse.cuh"
#include "kernels/cuda/chunk64/state.cuh"
#include "kernels/cuda/chunk64/weights.cuh"
#include "kernels/cuda/context_parallel/jobs.cuh"
#include "kernels/cuda/primitives/kernels.cuh"

namespace recurd
{
namespace
{

constexpr int THREADS = SLICE / BLOCK * WARP;
constexpr int INVERSE_BARRIER = 1;

template <int K>
struct Shared {
    KeyPanels keys[K / Panel::SIDE];
    Panel v; // and then O
    Panel t;
    Panel p;
    InverseScratch scratch;
    ChunkFactors factors;
    CurrentJob current;
};

// The part of a tensor that a panel shows: `rows` tokens, and up to 64 of `columns` channels.
struct Window {
    uint16_t *first;
    int64_t stride;
    int rows;
    int columns;

    // A thread's share is one unit in each of four rows.
    static constexpr int ROW_STEP = THREADS / 8;

    DEVICE bool whole_units() const
    {
        return (reinterpret_cast<uintptr_t>(first) / 2 | stride | columns) % 8 == 0;
    }

    // Starts copying, and fills the rest of the panel with zeros.
    DEVICE void load(Panel &panel) const
    {
        if (!whole_units())
            return for_each_element([&](int row, int column, bool inside) {
                panel.element(row, column) = inside ? first[row * stride + column] : 0;
            });
        const unsigned thread = opaque(threadIdx.x), unit = thread % 8;
#pragma unroll
        for (int step = 0; step < CHUNK; step += ROW_STEP) {
            const int row = step + thread / 8;
            if (row < rows && int(unit) * 8 < columns)
                copy_async<16>(shared_address(&panel.unit(row, unit)),
                               first + row * stride + unit * 8);
            else
                panel.unit(row, unit) = {};
        }
    }

    DEVICE void store(Panel &panel) const
    {
        if (!whole_units())
            return for_each_element([&](int row, int column, bool inside) {
                if (inside)
                    first[row * stride + column] = panel.element(row, column);
            });
        const unsigned thread = opaque(threadIdx.x), unit = thread % 8;
#pragma unroll
        for (int step = 0; step < CHUNK; step += ROW_STEP) {
            const int row = step + thread / 8;
            if (row < rows && int(unit) * 8 < columns)
                *reinterpret_cast<uint4 *>(first + row * stride + unit * 8) = panel.unit(row, unit);
        }
    }

  private:
    template <class Visit>
    DEVICE void for_each_element(Visit visit) const
    {
        const unsigned thread = opaque(threadIdx.x);
        const int column = thread % Panel::SIDE;
#pragma unroll 8
        for (int row = thread / Panel::SIDE; row < CHUNK; row += THREADS / Panel::SIDE)
            visit(row, column, row < rows && column < columns);
    }
};

template <class T, int K>
class Worker
{
  public:
    DEVICE Worker(const Launch &launch, Shared<K> &shared)
        : launch(launch), shared(shared), factors(shared.factors), warp(warp_index()),
          outputs(launch.has_outputs())
    {
    }

    DEVICE void run(const Job &job)
    {
        const advance &call = launch.call;
        const auto extent = [&] {
            return Extent{opaque(call.shape.key_dim), opaque(launch.columns(job))};
        };
        const int first_column = blockIdx.y * SLICE + warp * BLOCK;
        const GateReader gates(call, job.head);
        const advance_tensor output{call.output, call.inputs[OP_Q].dtype,
                                    int64_t(call.shape.value_heads) * call.shape.value_dim};
        ChunkGates next_gates(gates, job.first_token, inputs(job, 0));
        state.load(job, extent(), first_column);
        for (int done = 0; done < job.tokens; done += CHUNK) {
            const int token = job.first_token + done, rows = min(CHUNK, job.tokens - done);
            if (outputs)
                state.show(launch, job, done / CHUNK, extent(), first_column);
            load_chunk(job, token, min(CHUNK, inputs(job, done)));
            if (warp == 0) {
                next_gates.summed(gates).store(factors);
                next_gates = ChunkGates(gates, token + CHUNK, inputs(job, done + CHUNK));
            }
            await_copies();
            __syncthreads();
            prepare(outputs ? nullptr : job.warmup);
            if (factors.summary.careful() || !apply()) {
                state.template step_through<true>(shared.keys, shared.v, factors, rows, warp,
                                                  outputs, call.options.scale, shared.v);
                if (threadIdx.x == 0)
                    count_careful_chunk(launch);
            }
            __syncthreads();
            if (outputs)
                window(output, job.head, call.shape.value_dim, blockIdx.y, token, rows)
                    .store(shared.v);
            __syncthreads();
        }
        if (job.to)
            state.store(job.to, extent(), first_column);
        report_end(launch, job, state.size());
    }

  private:
    static constexpr int KEY_BLOCKS = K / BLOCK;

    DEVICE static Window window(const advance_tensor &tensor, int head, int head_dim, int panel,
                                int token, int rows)
    {
        uint16_t *data = static_cast<uint16_t *>(const_cast<void *>(tensor.data));
        return {data + token * tensor.token_stride + head * head_dim + panel * Panel::SIDE,
                tensor.token_stride, rows, head_dim - panel * Panel::SIDE};
    }

    // How many tokens there are to read after the first `done`.
    DEVICE static int inputs(const Job &job, int done)
    {
        return job.kind == Job::BLANK ? 0 : job.tokens - done;
    }

    DEVICE KeyPanels &keys_of(int key_block)
    {
        return shared.keys[key_block / Panel::BLOCKS];
    }

    DEVICE void load_chunk(const Job &job, int token, int rows)
    {
        const advance &call = launch.call;
        const int key_head = launch.key_head(job.head), key_dim = call.shape.key_dim;
#pragma unroll 1
        for (int i = 0; i < K / Panel::SIDE; i++) {
            window(call.inputs[OP_K], key_head, key_dim, i, token, rows).load(shared.keys[i].k);
            if (outputs)
                window(call.inputs[OP_Q], key_head, key_dim, i, token, rows).load(shared.keys[i].q);
        }
        window(call.inputs[OP_V], job.head, call.shape.value_dim, blockIdx.y, token,
               job.kind == Job::STATE ? rows : 0)
            .load(shared.v);
    }

    // P and T.
    DEVICE void prepare(Cut *warmup)
    {
        const op_options &options = launch.call.options;
        const float query_norm =
            options.qk_l2norm && outputs ? query_norms<T>(shared.keys, warp) : 1;
        float kk[8 * CHUNK_BLOCKS] = {}, qk[8 * CHUNK_BLOCKS] = {};
#pragma unroll 2
        for (int c = 0; c < KEY_BLOCKS; c++) {
            KeyPanels &keys = keys_of(c);
            const int column = c % Panel::BLOCKS;
            const Fragment k = keys.k.block(warp, column).load();
            const Fragment q = outputs ? keys.q.block(warp, column).load() : Fragment{};
#pragma unroll
            for (int j = 0; j < CHUNK_BLOCKS; j++) {
                if (j > warp)
                    break;
                const Fragment earlier = keys.k.block(j, column).load();
                multiply_transposed<T>(kk + 8 * j, k, earlier);
                multiply_transposed<T>(qk + 8 * j, q, earlier);
            }
        }
        scale_tokens<T>(factors, options, warp, kk, query_norm, warmup);
        __syncthreads();
        store_weighted<T, true>(factors, warp, kk, qk, outputs, shared.t, shared.p);
        __syncthreads();
        if (warp > 0)
            invert_chunk<T>(shared.t, shared.scratch, factors, warp, INVERSE_BARRIER);
        __syncthreads();
    }

    // (K S)' and (Q S)', in one pass over the state.
    DEVICE void read_state(float *ks, float *qs)
    {
#pragma unroll
        for (int c = 0; c < KEY_BLOCKS; c++) {
            const Fragment s = state.operand(c);
#pragma unroll
            for (int j = 0; j < CHUNK_BLOCKS; j++)
                multiply_transposed<T>(ks + 8 * j, s,
                                       keys_of(c).k.block(j, c % Panel::BLOCKS).load());
            if (!outputs)
                continue;
#pragma unroll
            for (int j = 0; j < CHUNK_BLOCKS; j++)
                multiply_transposed<T>(qs + 8 * j, s,
                                       keys_of(c).q.block(j, c % Panel::BLOCKS).load());
        }
    }

    // sums += x m', for a lower triangular m.
    DEVICE static void multiply_lower(float *sums, const Fragment (&x)[CHUNK_BLOCKS], Panel &m)
    {
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
#pragma unroll
            for (int i = j; i < CHUNK_BLOCKS; i++)
                multiply_transposed<T>(sums + 8 * i, x[j], m.block(i, j).load());
    }

    // U, O and S. Changes nothing, and returns false, if this warp's operands overflow.
    DEVICE bool apply()
    {
        Fragment plain[CHUNK_BLOCKS], written[CHUNK_BLOCKS];
        float ks[8 * CHUNK_BLOCKS] = {}, u[8 * CHUNK_BLOCKS] = {}, o[8 * CHUNK_BLOCKS] = {};
        read_state(ks, o);
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
            plain[j] = residual<T>(shared.v.block(j, warp).load_transposed(),
                                   factors.key_read.of_block(j), ks + 8 * j);
        multiply_lower(u, plain, shared.t);
        RangeWatch<T> range;
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++) {
            range.see(plain[j] = pack_floats<T>(u + 8 * j));
            range.see(written[j] = pack_scaled<T>(u + 8 * j, factors.write.of_block(j)));
        }
        if (__any_sync(ALL_LANES, range.overflowed()))
            return false;

        if (outputs) {
            scale_columns(o, factors.query_read.row());
            multiply_lower(o, plain, shared.p);
            __syncwarp();
            store_outputs<T>(shared.v, warp, o, launch.call.options.scale);
        }
        state.scale(factors.summary.decay);
#pragma unroll
        for (int j = 0; j < CHUNK_BLOCKS; j++)
#pragma unroll
            for (int c = 0; c < KEY_BLOCKS; c++)
                multiply_transposed<T>(state.s + 8 * c, written[j],
                                       keys_of(c).k.block(j, c % Panel::BLOCKS).load_transposed());
        return true;
    }

    const Launch &launch;
    Shared<K> &shared;
    ChunkFactors &factors;
    const int warp;
    const bool outputs;
    ChunkState<T, K> state;
};

template <class T, int K>
__global__ void __launch_bounds__(THREADS, K <= 64 ? 3 : 2)
    portable(const __grid_constant__ Launch launch)
{
    extern __shared__ __align__(1024) unsigned char memory[];
    Shared<K> &shared = *reinterpret_cast<Shared<K> *>(memory);
    shared.t.clear(threadIdx.x, THREADS);
    shared.p.clear(threadIdx.x, THREADS);
    await_earlier_kernels();
    for_each_job(launch, shared.current,
                 [&](const Job &job) { Worker<T, K>(launch, shared).run(job); });
}

struct Variant {
    int key_dim;
    size_t shared_bytes;
    void (*fp16)(Launch);
    void (*bf16)(Launch);
};

template <int K>
constexpr Variant VARIANT = {K, sizeof(Shared<K>), portable<half, K>, portable<bf16, K>};

const Variant VARIANTS[] = {VARIANT<64>, VARIANT<128>, VARIANT<256>};

cudaError_t load(const gpu_device &)
{
    for (const Variant &variant : VARIANTS)
        if (const cudaError_t result =
                load_kernels({variant.fp16, variant.bf16}, variant.shared_bytes))
            return result;
    return cudaSuccess;
}

int workers(const gpu_device &gpu, const Launch &launch)
{
    const Variant &variant = variant_for(VARIANTS, launch);
    int blocks = 1;
    cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, variant.bf16, THREADS,
                                                  variant.shared_bytes);
    return gpu.base.info.processors * blocks / launch.slices();
}

void run(Queue &queue, const Launch &launch)
{
    const Variant &variant = variant_for(VARIANTS, launch);
    queue.launch(launch.call.inputs[OP_Q].dtype == RECURD_F16 ? variant.fp16 : variant.bf16,
                 dim3(launch.workers, launch.slices()), THREADS, variant.shared_bytes, launch);
}

} // namespace

const Family PORTABLE = {load, workers, run};

} // namespace recurd
