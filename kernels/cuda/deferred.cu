// The recurrent kernel with deferred writes, as ring.cuh describes them.
//
// To a step, the ring's entries are 16 more rows of the state, two of them in each lane: row j
// holds u_j, and meets k_j.k and k_j.q where the state's own rows meet k and q.
#include "kernels/cuda/ring.cuh"
#include "kernels/cuda/tiles.cuh"

namespace recurd
{
namespace
{

using namespace recurrent;

template <int K, Form FORM>
struct Shared {
    Staged<K, SLICE, FORM> rows[MOST_DEFERRED_ROWS];
    alignas(16) float keys[RING_ENTRIES][K];
    Entries entries;
    float2 overlaps[MOST_DEFERRED_ROWS][RING_ENTRIES]; // of each entry with a row's k and q

    // As the block found them. There are no registers to spare for these.
    Ring<K> ring;
    Cursor cursor;
};

template <int K, Form FORM>
class Deferrer
{
  public:
    DEVICE Deferrer(const Launch &launch, const Job &job, int slice, Shared<K, FORM> &shared)
        : launch(launch), job(job), slice(slice), shared(shared), ring(shared.ring),
          feed(launch, job, slice, launch.fuses_edges), state(launch, job, slice * SLICE)
    {
    }

    DEVICE void run()
    {
        if (job.from)
            state.load(static_cast<const float *>(job.from));
        else
            state.reset(job);
        fetch_entries();
        feed.stage(0, feed.rows(), shared.rows);
        await_copies();
        __syncthreads();
        folds = ring.page && count + feed.rows() > capacity();
        if (folds && count > 0)
            fold_entries();
        find_overlaps();
        __syncthreads();
        take_rows();
        if (ring.page)
            append();
        feed.finish();
    }

  private:
    static constexpr int OWN_ENTRIES = 2;

    DEVICE static int own_entry(int i)
    {
        return lane_index() / 4 + 8 * i;
    }

    // A first ring is cut short, each by its own amount, so that the folds do not all fall
    // together.
    DEVICE int capacity() const
    {
        const unsigned phase = launch.slot(opaque(job.sequence)) * 7U + launch.key_head(job.head);
        return RING_ENTRIES - (shared.cursor.has_folded ? 0 : phase % RING_ENTRIES);
    }

    DEVICE void fetch_entries()
    {
        const Ring<K> found = Ring<K>::of(launch, job, slice);
        const Cursor cursor = found.cursor();
        if (threadIdx.x == 0) {
            shared.ring = found;
            shared.cursor = cursor;
        }
        count = cursor.count;
        for (int i = threadIdx.x * 4; i < count * K; i += THREADS * 4)
            copy_async<16>(shared_address(shared.keys) + 4 * i, found.key(cursor, i / K) + i % K);
        const int bytes = count ? offsetof(Entries, u) + count * sizeof(Entries::u[0]) : 0;
        for (int i = threadIdx.x * 16; i < bytes; i += THREADS * 16)
            copy_async<16>(shared_address(&shared.entries) + i, in_slot(&found.page->entries, i));
    }

    // A draft may do this too: it changes how the slot holds its state, but not the state.
    DEVICE void fold_entries()
    {
        fold(state, shared.entries, count, [&](int j) { return shared.keys[j]; });
        state.store(static_cast<float *>(const_cast<void *>(job.from)));
        watch(state.size());
        count = 0;
    }

    // Eight threads share an entry. Earlier rows of this advance count as entries.
    DEVICE void find_overlaps() const
    {
        const int entry = threadIdx.x / 8, own = threadIdx.x % 8 * 4;
#pragma unroll 1
        for (int t = 0; t < feed.rows(); t++) {
            float with_k = 0, with_q = 0;
            if (entry < count + t) {
                const float *key =
                    entry < count ? shared.keys[entry] : shared.rows[entry - count].k;
#pragma unroll
                for (int i = own; i < K + own; i += 32) {
                    const float4 x = load_quad(key + i);
                    with_k += dot(x, load_quad(shared.rows[t].k + i));
                    with_q += dot(x, load_quad(shared.rows[t].q + i));
                }
            }
            const float2 overlap{lane_sum<1, 8>(with_k), lane_sum<1, 8>(with_q)};
            if (own == 0)
                shared.overlaps[t][entry] = overlap;
        }
    }

    DEVICE static float dot(const float4 &a, const float4 &b)
    {
        return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
    }

    DEVICE void take_rows()
    {
        // How far the state and this lane's entries have decayed.
        float sum = 0, since[OWN_ENTRIES] = {};
#pragma unroll 2
        for (int j = 0; j < count; j++) {
            const float gate = shared.entries.gates[j];
            sum += gate;
#pragma unroll
            for (int i = 0; i < OWN_ENTRIES; i++)
                since[i] += j > own_entry(i) ? gate : 0;
        }
        float weight = expf(sum), u[OWN_ENTRIES][4];
#pragma unroll
        for (int i = 0; i < OWN_ENTRIES; i++) {
            const float4 quad =
                own_entry(i) < count
                    ? load_quad(&shared.entries.u[own_entry(i)][State<K>::column(0)])
                    : float4{};
#pragma unroll
            for (int c = 0; c < 4; c++)
                u[i][c] = expf(since[i]) * (&quad.x)[c];
        }

#pragma unroll 1
        for (int t = 0; t < feed.rows(); t++) {
            const auto &row = shared.rows[t];
            const float2 overlaps[] = {shared.overlaps[t][own_entry(0)],
                                       shared.overlaps[t][own_entry(1)]};
            Step<State<K>> step;
            step.read(state, row);
#pragma unroll
            for (int c = 0; c < 4; c++) {
                step.erased[c] =
                    weight * step.erased[c] + overlaps[0].x * u[0][c] + overlaps[1].x * u[1][c];
                step.along_q[c] =
                    weight * step.along_q[c] + overlaps[0].y * u[0][c] + overlaps[1].y * u[1][c];
            }
            const float output = step.solve(row, has_eraser<FORM>(launch.call));
            store_output<State<K>>(launch, job, feed.row(t), slice * SLICE, row, output);

            const Decay decay = row.scalars.decay;
            const int entry = count + t;
            weight = decay(weight);
#pragma unroll
            for (int i = 0; i < 4 * OWN_ENTRIES; i++)
                u[i / 4][i % 4] =
                    own_entry(i / 4) == entry ? step.u[i % 4] : decay(u[i / 4][i % 4]);
            if (ring.page && lane_index() < 4)
                store_quad(&ring.page->entries.u[entry][State<K>::column(0)],
                           {step.u[0], step.u[1], step.u[2], step.u[3]});
            watch(weight + step.u[0] + step.u[1] + step.u[2] + step.u[3]);
        }
    }

    DEVICE void append()
    {
        const op_shape &shape = launch.call.shape;
        const int rows = feed.rows();
        Cursor cursor = shared.cursor;
        if (folds)
            cursor = {0, 0, (cursor.first_key + cursor.count) % RING_KEYS, true};
        if (slice == 0 && job.head % (shape.value_heads / shape.key_heads) == 0)
            for (int i = threadIdx.x; i < rows * K; i += THREADS)
                watch(ring.key(cursor, cursor.count + i / K)[i % K] = shared.rows[i / K].k[i % K]);
        if (int(threadIdx.x) < rows)
            ring.page->entries.gates[cursor.count + threadIdx.x] = shared.rows[threadIdx.x].gate;

        // A commit replays a draft that went wrong, to learn whether the part that it keeps did.
        if (job.to) {
            cursor.count += rows;
            cursor.drafted = 0;
            report_end(launch, job, trouble);
        } else {
            cursor.drafted = __syncthreads_or(trouble != 0) ? 0 : rows;
        }
        if (threadIdx.x == 0)
            ring.page->cursor = cursor;
    }

    DEVICE void watch(float x)
    {
        trouble = fmaf(x, 0, trouble);
    }

    const Launch &launch;
    const Job &job;
    const int slice;
    Shared<K, FORM> &shared;
    const Ring<K> &ring;
    const Feed<K, FORM> feed;
    State<K> state;
    int count; // of committed entries
    bool folds;
    float trouble = 0; // NaN once something is not finite
};

template <int K, Form FORM>
__global__ void __launch_bounds__(THREADS, resident_blocks(K))
    deferred_steps(const __grid_constant__ Launch launch)
{
    __shared__ Shared<K, FORM> shared;
    const OwnSlice slice(launch);
    await_earlier_kernels();
    const Job job = whole_run(launch, slice.sequence, slice.head);
    if (slice.index == 0 && threadIdx.x == 0)
        count_tokens(launch, job);
    Deferrer<K, FORM>(launch, job, slice.index, shared).run();
}

// A block for each key head of each sequence. If its pages still hold the draft, that only moves
// their counts; if the ring has been folded since, it takes the kept rows again.
template <int K>
__global__ void __launch_bounds__(THREADS) commit_drafts(const __grid_constant__ Launch launch)
{
    __shared__ Shared<K, Form::PER_HEAD> shared;
    const op_shape &shape = launch.call.shape;
    const int sequence = blockIdx.x / shape.key_heads, heads = shape.value_heads / shape.key_heads;
    const int first_head = blockIdx.x % shape.key_heads * heads, pages = heads * launch.slices();
    const int per_token = launch.call.options.householders;
    await_earlier_kernels();
    Job job = whole_run(launch, sequence, first_head);
    const int drafted = job.tokens * per_token, taken = launch.taken(sequence);
    Page *page = Ring<K>::of(launch, job, 0).page;
    if (!page)
        return;
    job.tokens = taken;
    if (threadIdx.x == 0)
        count_tokens(launch, job);

    bool gone = false;
    for (int i = threadIdx.x; i < pages; i += THREADS)
        gone |= page[i].cursor.drafted != drafted;
    if (!__syncthreads_or(gone)) {
        for (int i = threadIdx.x; i < pages; i += THREADS) {
            page[i].cursor.count += taken * per_token;
            page[i].cursor.drafted = 0;
        }
        return;
    }
    for (int i = 0; i < pages; i++) {
        job = whole_run(launch, sequence, first_head + i / launch.slices());
        job.tokens = taken;
        Deferrer<K, Form::PER_HEAD>(launch, job, i % launch.slices(), shared).run();
        __syncthreads();
    }
}

template <int K>
__global__ void __launch_bounds__(THREADS) fold_rings(const __grid_constant__ Launch launch)
{
    const OwnSlice slice(launch);
    await_earlier_kernels();
    const Job job = state_of(launch, slice.sequence, slice.head);
    const Ring<K> ring = Ring<K>::of(launch, job, slice.index);
    if (!ring.is_in_use())
        return;
    float *slot = static_cast<float *>(const_cast<void *>(job.from));
    State<K> state(launch, job, slice.index * SLICE);
    state.load(slot);
    ring.drain_into(state, true);
    state.store(slot);
    report_end(launch, job, state.size());
}

struct Variant {
    int key_dim;
    void (*delta_rule)(Launch);
    void (*per_head)(Launch);
    void (*commit)(Launch);
    void (*fold)(Launch);
    size_t (*ring_bytes)(const op_shape &);
};

template <int K>
constexpr Variant VARIANT = {K,
                             deferred_steps<K, Form::DELTA_RULE>,
                             deferred_steps<K, Form::PER_HEAD>,
                             commit_drafts<K>,
                             fold_rings<K>,
                             Ring<K>::bytes};

// No model with a gate per head has wider keys, and each variant lengthens the build.
constexpr int MOST_KEY_DIM = 128;
const Variant VARIANTS[] = {VARIANT<64>, VARIANT<MOST_KEY_DIM>};

} // namespace

cudaError_t load_deferred()
{
    for (const Variant &variant : VARIANTS)
        if (const cudaError_t result =
                load_kernels({variant.delta_rule, variant.per_head, variant.commit, variant.fold}))
            return result;
    return cudaSuccess;
}

// Within one wave of blocks a step waits on latency, to which the ring adds, and not on bandwidth.
bool deferring_pays(const gpu_device &gpu, const advance &call)
{
    return int64_t(call.sequences) * pages_in(call.shape) >
           gpu.base.info.processors * resident_blocks(call.shape.key_dim);
}

void run_deferred(Queue &queue, const Launch &launch)
{
    const advance &call = launch.call;
    const Variant &variant = variant_for(VARIANTS, launch);
    if (call.kept)
        queue.launch(variant.commit, unsigned(call.sequences) * call.shape.key_heads, THREADS, 0,
                     launch);
    else
        queue.launch(leanest_form(call.shape) == Form::DELTA_RULE ? variant.delta_rule
                                                                  : variant.per_head,
                     OwnSlice::blocks(launch), THREADS, 0, launch);
}

void run_fold(Queue &queue, const Launch &launch)
{
    queue.launch(variant_for(VARIANTS, launch).fold, OwnSlice::blocks(launch), THREADS, 0, launch);
}

} // namespace recurd

using namespace recurd;

// A bf16 state is rounded at every step, which a ring would not do.
size_t gpu_ring_bytes(const op_shape *shape)
{
    if (form_of(shape->kind) != Form::PER_HEAD || shape->state_type != RECURD_F32 ||
        shape->key_dim > MOST_KEY_DIM)
        return 0;
    Launch launch{};
    launch.call.shape = *shape;
    return variant_for(VARIANTS, launch).ring_bytes(*shape);
}

recurd_status gpu_fold(device_stream *stream, const advance *call, error *error)
{
    Queue queue(stream);
    Launch launch{};
    launch.call = *call;
    run_fold(queue, launch);
    return gpu_check(queue.result, "fold the rings", error);
}
