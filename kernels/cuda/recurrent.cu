// The fused-recurrent kernel: token by token, in fp32, for any type and head size.
//
//   u = beta (v - e^g S'k)      o = scale (e^g S'q + (k.q) u)      S = e^g S + k u'
//
// Both products read the old S, so a step passes over the state once. A warp keeps 16 columns in
// registers: a lane has four of them, and four rows out of every 32.
#include "kernels/cuda/gates.cuh"
#include "kernels/cuda/jobs.cuh"
#include "kernels/cuda/kernels.cuh"

namespace recurd
{
namespace
{

constexpr int WARPS = SLICE / 16;
constexpr int BATCH = 16; // tokens staged at a time

// e^g = keep + change. For mild decay keep is 1, so that the rounding of e^g is not compounded.
struct Step {
    float keep;
    float change;
    float beta;
    float overlap; // k.q
};

template <int K>
struct alignas(16) Staged {
    float k[K];
    float q[K];
    float v[SLICE];
    Step step;
};

// One warp converts one token to fp32.
template <int K>
DEVICE void stage(const Launch &launch, const Job &job, int token, int first_column, Staged<K> &to)
{
    const advance &call = launch.call;
    const int key_dim = call.shape.key_dim, value_dim = call.shape.value_dim, lane = lane_index();
    const int key_offset = launch.key_head(job.head) * key_dim;
    const recurd_dtype dtype = call.inputs[OP_Q].dtype;
    const bool blank = job.kind == Job::BLANK;

    uint32_t k_bits[K / WARP], q_bits[K / WARP], v_bits[SLICE / WARP];
#pragma unroll
    for (int i = 0; i < K / WARP; i++) {
        const int row = i * WARP + lane;
        const bool present = row < key_dim && !blank;
        k_bits[i] = present ? load_bits(call.inputs[OP_K], token, key_offset + row) : 0;
        q_bits[i] = present ? load_bits(call.inputs[OP_Q], token, key_offset + row) : 0;
    }
#pragma unroll
    for (int i = 0; i < SLICE / WARP; i++) {
        const int column = first_column + i * WARP + lane;
        v_bits[i] = column < value_dim && job.kind == Job::STATE
                        ? load_bits(call.inputs[OP_V], token, job.head * value_dim + column)
                        : 0;
    }
    const GateReader gates(call, job.head);
    const Gate gate = blank ? Gate{} : gates.convert(gates.fetch(token));

    float k[K / WARP], q[K / WARP], kk = 0, qq = 0, kq = 0;
#pragma unroll
    for (int i = 0; i < K / WARP; i++) {
        k[i] = bits_to_float(k_bits[i], dtype);
        q[i] = bits_to_float(q_bits[i], dtype);
        kk += k[i] * k[i];
        qq += q[i] * q[i];
        kq += k[i] * q[i];
    }
    float k_scale = 1, q_scale = 1;
    if (call.options.qk_l2norm) {
        k_scale = __frsqrt_rn(lane_sum(kk) + L2NORM_EPSILON);
        q_scale = __frsqrt_rn(lane_sum(qq) + L2NORM_EPSILON);
    }
#pragma unroll
    for (int i = 0; i < K / WARP; i++) {
        to.k[i * WARP + lane] = k[i] * k_scale;
        to.q[i * WARP + lane] = q[i] * q_scale;
    }
#pragma unroll
    for (int i = 0; i < SLICE / WARP; i++)
        to.v[i * WARP + lane] = bits_to_float(v_bits[i], dtype);
    const bool mild = gate.g > -0.5f;
    const Step step{mild ? 1.0f : 0.0f, mild ? expm1f(gate.g) : expf(gate.g), gate.beta,
                    lane_sum(kq) * k_scale * q_scale};
    if (lane == 0)
        to.step = step;
}

template <int K>
class State
{
  public:
    DEVICE State(const Launch &launch, const Job &job, int first_column)
        : extent{launch.call.shape.key_dim, launch.columns(job)},
          column(first_column + own_column())
    {
        if (job.from) {
            load_quads(rows, job.from, extent, [&](int i) { return int2{row(i), column}; });
            return;
        }
        const float diagonal = job.kind == Job::TRANSITION ? TRANSITION_SCALE : 0;
#pragma unroll
        for (int i = 0; i < 4 * ROWS; i++)
            at(i / 4, i % 4) = row(i / 4) == column + i % 4 ? diagonal : 0;
    }

    // Returns the output, before `scale`, of column output_column().
    DEVICE float step(const Staged<K> &token)
    {
        const Step step = token.step;
        float k[ROWS], along_k[4] = {}, along_q[4] = {};
#pragma unroll
        for (int quad = 0; quad < ROWS; quad += 4) {
            const float4 ks = reinterpret_cast<const float4 &>(token.k[row(quad)]);
            const float4 qs = reinterpret_cast<const float4 &>(token.q[row(quad)]);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                k[quad + i] = (&ks.x)[i];
#pragma unroll
                for (int c = 0; c < 4; c++) {
                    along_k[c] += at(quad + i, c) * (&ks.x)[i];
                    along_q[c] += at(quad + i, c) * (&qs.x)[i];
                }
            }
        }
        const auto decayed = [&](float x) { return fmaf(step.change, x, step.keep * x); };
        const float4 v = reinterpret_cast<const float4 &>(token.v[own_column()]);
        float output = 0;
#pragma unroll
        for (int c = 0; c < 4; c++) {
            const float u = step.beta * ((&v.x)[c] - decayed(lane_sum<4>(along_k[c])));
            const float o = decayed(lane_sum<4>(along_q[c])) + step.overlap * u;
            output = c == lane_index() / 4 ? o : output;
#pragma unroll
            for (int i = 0; i < ROWS; i++)
                at(i, c) = fmaf(step.keep, at(i, c), fmaf(step.change, at(i, c), k[i] * u));
        }
        return output;
    }

    // Past the last column if this lane has no output.
    DEVICE int output_column() const
    {
        return lane_index() < 16 ? column + lane_index() / 4 : extent.columns;
    }

    DEVICE void store(float *to) const
    {
        store_quads(rows, to, extent, [&](int i) { return int2{row(i), column}; });
    }

    // The largest magnitude.
    DEVICE float size()
    {
        return largest_magnitude<4 * ROWS>([&](int i) { return at(i / 4, i % 4); });
    }

  private:
    static constexpr int ROWS = K / 8;

    DEVICE static int row(int i)
    {
        return i / 4 * 32 + lane_index() / 4 * 4 + i % 4;
    }

    DEVICE static int own_column()
    {
        return threadIdx.x / WARP * 16 + lane_index() % 4 * 4;
    }

    DEVICE float &at(int i, int c)
    {
        return (&rows[i].x)[c];
    }

    Extent extent;
    int column;
    float4 rows[ROWS];
};

template <int K>
DEVICE void run_job(const Launch &launch, const Job &job, int slice)
{
    __shared__ Staged<K> staged[BATCH];
    const advance &call = launch.call;
    State<K> state(launch, job, slice * SLICE);
    const int column = state.output_column();
    for (int done = 0; done < job.tokens; done += BATCH) {
        const int first = job.first_token + done, count = min(BATCH, job.tokens - done);
        if (__builtin_expect(job.chunk_states && done % CHUNK == 0, false))
            state.store(job.chunk_states + done / CHUNK * launch.chunk_stride());
        if (done > 0)
            __syncthreads();
        for (int i = warp_index(); i < count; i += WARPS)
            stage(launch, job, first + i, slice * SLICE, staged[i]);
        __syncthreads();
        for (int i = 0; i < count; i++) {
            const float output = state.step(staged[i]) * call.options.scale;
            const int64_t row = int64_t(first + i) * call.shape.value_heads + job.head;
            if (launch.has_outputs() && column < call.shape.value_dim)
                store_element(call.output, call.inputs[OP_Q].dtype,
                              row * call.shape.value_dim + column, output);
        }
    }
    if (job.to)
        state.store(job.to);
    report_end(launch, job, state.size());
}

// Neighbouring blocks take neighbouring memory: the slices of a head, then the heads of a sequence.
template <int K>
__global__ void __launch_bounds__(WARPS *WARP, K <= 128 ? 4 : 2)
    recurrent_steps(const __grid_constant__ Launch launch)
{
    const unsigned slices = launch.slices(), heads = launch.call.shape.value_heads;
    const unsigned slice = blockIdx.x % slices, run = blockIdx.x / slices;
    await_earlier_kernels();
    const Job job = whole_run(launch, run / heads, run % heads);
    if (launch.short_below > 0 && job.tokens >= launch.short_below)
        return;
    if (slice == 0 && threadIdx.x == 0)
        count_tokens(launch, job);
    run_job<K>(launch, job, slice);
}

template <int K>
__global__ void __launch_bounds__(WARPS *WARP) recurrent_jobs(const __grid_constant__ Launch launch)
{
    __shared__ Job current;
    await_earlier_kernels();
    for_each_job(launch, current, [&](const Job &job) { run_job<K>(launch, job, blockIdx.y); });
}

struct Variant {
    int key_dim;
    void (*steps)(Launch);
    void (*jobs)(Launch);
};

const Variant VARIANTS[] = {
    {64, recurrent_steps<64>, recurrent_jobs<64>},
    {128, recurrent_steps<128>, recurrent_jobs<128>},
    {256, recurrent_steps<256>, recurrent_jobs<256>},
};

cudaError_t load()
{
    for (const Variant &variant : VARIANTS)
        if (const cudaError_t result = load_kernels({variant.steps, variant.jobs}))
            return result;
    return cudaSuccess;
}

int workers(const gpu_device &gpu, const Launch &launch)
{
    return gpu.base.info.processors * 2 / launch.slices();
}

void run(Queue &queue, const Launch &launch)
{
    if (launch.split == ADVANCE_SPLIT_OFF)
        run_steps(queue, launch);
    else
        queue.launch(variant_for(VARIANTS, launch).jobs, dim3(launch.workers, launch.slices()),
                     WARPS * WARP, 0, launch);
}

} // namespace

const Family RECURRENT = {load, workers, run};

void run_steps(Queue &queue, const Launch &launch)
{
    const unsigned runs = unsigned(launch.call.sequences) * launch.call.shape.value_heads;
    queue.launch(variant_for(VARIANTS, launch).steps, runs * launch.slices(), WARPS * WARP, 0,
                 launch);
}

} // namespace recurd
