// Queueing the stages of a plan, and timing them.
#include "kernels/cuda/primitives/kernels.cuh"

#include <algorithm>

namespace recurd
{
namespace
{

void carry_steering(Launch &launch)
{
    const advance &call = launch.call;
    launch.carried.present = call.steered_from_host && call.sequences <= ADVANCE_CARRIED_ROWS;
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
    const advance &call = launch.call;
    if (!launch.fuses_conv && (call.shape.conv_width > 0 || call.inputs[OP_SPARE].data)) {
        run_conv(queue, launch);
        finished("convolution");
    }
    if (launch.defers) {
        run_deferred(queue, launch);
        return finished("outputs");
    }
    // A launch of whole runs on the recurrent kernel empties the rings itself.
    if (call.states.ring && (&family != &RECURRENT || launch.split != ADVANCE_SPLIT_OFF)) {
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
    if (apart) {
        pass(Pass::WARMUPS, "warmup");
        pass(Pass::SUMMARIES, "summaries");
    } else {
        pass(Pass::STARTS, "starts");
    }
    run_chain(queue, launch);
    finished("correction");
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
        queue.note(cudaMalloc(&tally, sizeof *tally));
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
            cudaFree(tally);
    }

    recurd_status run(Launch launch, const Family &family, int timeout_ms,
                      struct advance_profile &profile, error *error)
    {
        launch.tally = tally;
        queue.note(cudaStreamBeginCapture(queue.stream, cudaStreamCaptureModeRelaxed));
        queue.note(cudaMemsetAsync(tally, 0, sizeof *tally, queue.stream));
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
        Tally counts{};
        queue.note(cudaMemcpy(&counts, tally, sizeof counts, cudaMemcpyDeviceToHost));
        profile.warmed_up = counts.warmed_up;
        profile.corrected = counts.corrected;
        profile.careful_chunks = counts.careful_chunks;
        return gpu_check(queue.result, "read a profile", error);
    }

    Queue &queue;
    Tally *tally = nullptr;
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
    gpu->runs_hopper = gpu->base.info.compute_capability == 90 && hopper_is_built();
    gpu->overlaps_launches = kernels_await_each_other();
    for (const cudaError_t result :
         {load_chain(), load_split(), load_conv(), load_deferred(), load_key_update(),
          RECURRENT.load(*gpu), PORTABLE.load(*gpu), BLOCKWISE.load(*gpu),
          gpu->runs_hopper ? HOPPER_DELTA.load(*gpu) : cudaSuccess,
          gpu->runs_hopper ? HOPPER_ADDITIVE.load(*gpu) : cudaSuccess})
        if (gpu_check(result, "load the kernels", error))
            return error->status;
    return RECURD_OK;
}

recurd_status gpu_launch(device_stream *stream, const advance *call,
                         const struct advance_plan *plan, void *workspace, error *error)
{
    Queue queue(stream);
    queue_stages(queue, prepare_launch(queue.gpu, *call, *plan, workspace),
                 family_of(plan->kernel, call->shape), false, [](const char *) {});
    return gpu_check(queue.result, "launch the kernels", error);
}

recurd_status gpu_profile(device_stream *stream, const advance *call,
                          const struct advance_plan *plan, void *workspace, int timeout_ms,
                          struct advance_profile *profile, error *error)
{
    Queue queue(stream);
    *profile = {};
    return Profiler(queue).run(prepare_launch(queue.gpu, *call, *plan, workspace),
                               family_of(plan->kernel, call->shape), timeout_ms, *profile, error);
}
