// Queueing the stages of a plan, and timing them.
#include "kernels/cuda/block16/entry.cuh"
#include "kernels/cuda/block16/sm90/entry.cuh"
#include "kernels/cuda/chunk64/sm90/entry.cuh"
#include "kernels/cuda/context_parallel/entry.cuh"
#include "kernels/cuda/conv/entry.cuh"
#include "kernels/cuda/decode/entry.cuh"
#include "kernels/cuda/dispatch/plan.cuh"
#include "kernels/cuda/recurrent/entry.cuh"
#include "kernels/cuda/strided/entry.cuh"

#include <algorithm>

namespace recurd
{
namespace
{

void carry_steering(Launch &launch)
{
    const Call &call = launch.call;
    launch.carried.present = call.steered_from_host && call.sequences <= ADVANCE_CARRIED_ROWS &&
                             call.cu_seqlens && call.states.slots_stride == 1;
    if (!launch.carried.present)
        return;
    std::copy_n(call.cu_seqlens, call.sequences + 1, launch.carried.cu_seqlens);
    if (call.states.slots)
        std::copy_n(call.states.slots, call.sequences, launch.carried.slots);
}

// Calls finished(name) after queueing each stage. `apart` keeps warmups and summaries separate.
template <class Finished>
void queue_stages(Queue &queue, Launch launch, const Family &family, bool apart, Finished finished)
{
    const auto pass = [&](Pass which, const char *name) {
        launch.pass = which;
        family.run(queue, launch);
        finished(name);
    };
    carry_steering(launch);
    const Call &call = launch.call;
    if (!launch.fuses_conv && (call.shape.conv_width > 0 || call.inputs[OP_SPARE].data)) {
        run_conv(queue, launch);
        finished("convolution");
    }
    if (launch.decodes || launch.defers) {
        launch.decodes ? run_decode(queue, launch) : run_deferred(queue, launch);
        return finished("outputs");
    }
    // Whole runs on the recurrent kernel empty their rings themselves, if that is all there is to
    // do.
    if (call.states.ring &&
        (&family != &RECURRENT || launch.split != ADVANCE_SPLIT_OFF || call.states.has_initial ||
         call.states.accepted || call.checkpoint_tokens)) {
        run_fold(queue, launch);
        launch.call.states.ring = nullptr;
        finished("fold");
    }
    if (launch.short_below > 0) {
        run_steps(queue, launch);
        finished("short");
    }
    if (launch.split == ADVANCE_SPLIT_OFF)
        return pass(Pass::OUTPUTS, "outputs");

    launch.pass = Pass::STARTS;
    run_cp_scan(queue, launch);
    run_cp_assign(queue, launch);
    finished("plan");
    if (!launch.finds_starts) {
        if (apart) {
            pass(Pass::WARMUPS, "warmup");
            pass(Pass::SUMMARIES, "summaries");
        } else {
            pass(Pass::STARTS, "starts");
        }
        run_correction(queue, launch);
        finished("correction");
    }
    pass(Pass::OUTPUTS, "outputs");
    if (launch.warms_up)
        pass(Pass::REPAIR, "repair");
}

// Launched one by one, short stages would be timed at the pace of the host; a graph avoids that.
class Profiler
{
  public:
    explicit Profiler(Queue &queue) : queue(queue)
    {
        queue.note(cudaMalloc(&counters, sizeof *counters));
        for (cudaEvent_t &event : events)
            queue.note(cudaEventCreate(&event));
    }

    Profiler(const Profiler &) = delete;

    ~Profiler()
    {
        if (replay)
            cudaGraphExecDestroy(replay);
        if (graph)
            cudaGraphDestroy(graph);
        for (cudaEvent_t event : events)
            if (event)
                cudaEventDestroy(event);
        if (!still_running) // freeing would wait for it
            cudaFree(counters);
    }

    recurd_status run(Launch launch, const Family &family, int timeout_ms,
                      struct advance_profile &profile, error *error)
    {
        launch.counters = counters;
        queue.note(cudaStreamBeginCapture(queue.stream, cudaStreamCaptureModeRelaxed));
        queue.note(cudaMemsetAsync(counters, 0, sizeof *counters, queue.stream));
        mark(0);
        queue_stages(queue, launch, family, true, [&](const char *name) {
            profile.stages[profile.stage_count++].name = name;
            mark(profile.stage_count);
        });
        queue.note(cudaStreamEndCapture(queue.stream, &graph));
        if (queue.result == cudaSuccess)
            queue.note(cudaGraphInstantiate(&replay, graph));
        if (queue.result == cudaSuccess)
            queue.note(cudaGraphLaunch(replay, queue.stream));
        queue.note(cudaEventRecord(events[DONE], queue.stream));
        if (gpu_check(queue.result, "launch the kernels", error))
            return error->status;
        still_running = gpu_wait(events[DONE], timeout_ms, error) != RECURD_OK;
        return still_running ? error->status : collect(profile, error);
    }

  private:
    static constexpr int DONE = ADVANCE_MAX_STAGES + 1;

    void mark(int index)
    {
        queue.note(cudaEventRecordWithFlags(events[index], queue.stream, cudaEventRecordExternal));
    }

    recurd_status collect(struct advance_profile &profile, error *error)
    {
        for (int stage = 0; stage < profile.stage_count; stage++) {
            float elapsed_ms = 0;
            queue.note(cudaEventElapsedTime(&elapsed_ms, events[stage], events[stage + 1]));
            profile.stages[stage].elapsed_us = elapsed_ms * 1e3;
        }
        Counters counts{};
        queue.note(cudaMemcpy(&counts, counters, sizeof counts, cudaMemcpyDeviceToHost));
        profile.warmed_up = counts.warmed_up;
        profile.corrected = counts.corrected;
        profile.careful_chunks = counts.careful_chunks;
        return gpu_check(queue.result, "read a profile", error);
    }

    Queue &queue;
    Counters *counters = nullptr;
    cudaEvent_t events[DONE + 1] = {};
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t replay = nullptr;
    bool still_running = false;
};

} // namespace
} // namespace recurd

using namespace recurd;

recurd_status gpu_load_kernels(gpu_device *gpu, error *error)
{
    gpu->runs_hopper = hopper_runs_on(*gpu);
    gpu->overlaps_launches = kernels_await_each_other();
    for (const cudaError_t result :
         {load_correction(), load_split(), load_conv(), load_steps(), load_decode(*gpu),
          load_deferred(), load_fold(), load_key_update(), load_strided(), RECURRENT.load(*gpu),
          BLOCKWISE.load(*gpu), gpu->runs_hopper ? HOPPER_DELTA.load(*gpu) : cudaSuccess,
          gpu->runs_hopper ? HOPPER_ADDITIVE.load(*gpu) : cudaSuccess,
          gpu->runs_hopper ? HOPPER_CHANNELS.load(*gpu) : cudaSuccess})
        if (gpu_check(result, "load the kernels", error))
            return error->status;
    return RECURD_OK;
}

recurd_status gpu_launch(device_stream *stream, const advance *call,
                         const struct advance_plan *plan, void *workspace, error *error)
{
    Queue queue(stream);
    queue_stages(queue, prepare_launch(queue.gpu, *call, *plan, workspace),
                 family_of(plan->kernel, *call), false, [](const char *) {});
    return gpu_check(queue.result, "launch the kernels", error);
}

recurd_status gpu_profile(device_stream *stream, const advance *call,
                          const struct advance_plan *plan, void *workspace, int timeout_ms,
                          struct advance_profile *profile, error *error)
{
    Queue queue(stream);
    *profile = {};
    return Profiler(queue).run(prepare_launch(queue.gpu, *call, *plan, workspace),
                               family_of(plan->kernel, *call), timeout_ms, *profile, error);
}

size_t gpu_ring_bytes(const op_shape *shape)
{
    return ring_bytes(advance{*shape});
}

// An advance by no tokens moves each window to its first row.
recurd_status gpu_fold(device_stream *stream, const advance *call, error *error)
{
    Queue queue(stream);
    Launch launch = Launch::of(*call);
    launch.call.options.householders = std::max(call->shape.householders, 1);
    if (call->states.accepted && call->states.windows.final)
        run_conv(queue, launch);
    run_fold(queue, launch);
    return gpu_check(queue.result, "fold the rings", error);
}
