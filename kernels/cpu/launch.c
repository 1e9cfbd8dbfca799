/*
 * Cuts an advance into strips of value columns, which are independent, and queues them: behind a
 * job that settles the rings, and ahead of one that moves the windows. Only queueing a job can
 * fail.
 */
#include "kernels/cpu/cpu.h"
#include "kernels/cpu/recurrence.h"
#include "kernels/cpu/ring.h"
#include "kernels/cpu/rules.h"

#include <math.h>

enum {
    STRIPS_PER_THREAD = 4, /* enough that the last one to finish leaves the others little to wait */
    ELEMENTS_PER_NS = 10,  /* of a state, for one token */
    TOKEN_NS = 100         /* preparing one token of one head */
};

struct advance_job {
    struct job job;
    struct advance advance;
    const struct sweeper *sweeper;
    int32_t strip_columns;
    int32_t head_strips;
};

static int32_t divide_up(int32_t dividend, int32_t divisor)
{
    return (dividend + divisor - 1) / divisor;
}

static void run_strip(const struct job *job, int64_t item, void *scratch)
{
    const struct advance_job *self = (const struct advance_job *)job;
    const struct op_shape *shape = &self->advance.shape;
    const int64_t head = item / self->head_strips;
    const int32_t column = (int32_t)(item % self->head_strips) * self->strip_columns;
    const int32_t left = shape->value_dim - column;
    const struct strip strip = {
        .sequence = (int32_t)(head / shape->value_heads),
        .head = (int32_t)(head % shape->value_heads),
        .column = column,
        .columns = left < self->strip_columns ? left : self->strip_columns,
    };
    recurrence_run(&self->advance, &strip, self->sweeper, scratch);
}

/* Every strip prepares q and k anew, so a head is cut only if threads would otherwise be idle. */
static int32_t strip_columns(const struct cpu_device *cpu, const struct advance *advance)
{
    const int threads = cpu->base.info.processors;
    const double longest_heads =
        fmax(1, advance->tokens / fmax(1, advance->longest)) * advance->shape.value_heads;
    const int32_t strips =
        threads > 1 ? (int32_t)ceil(STRIPS_PER_THREAD * threads / longest_heads) : 1;
    const int32_t tiles = divide_up(advance->shape.value_dim, cpu->sweeper->tile_columns);
    const int32_t fewest = divide_up(advance->shape.value_dim, OP_MAX_HEAD_DIM);
    return divide_up(tiles, strips > fewest ? strips : fewest) * cpu->sweeper->tile_columns;
}

static void settle_head(const struct job *job, int64_t item, void *scratch)
{
    (void)scratch;
    const struct advance *advance = &((const struct advance_job *)job)->advance;
    const int32_t heads = advance->shape.value_heads;
    ring_settle(advance, (int32_t)(item / heads), (int32_t)(item % heads));
}

static recurd_status settle_rings(struct device_stream *stream, const struct advance *advance,
                                  struct error *error)
{
    const struct op_shape *shape = &advance->shape;
    const int64_t heads = (int64_t)advance->sequences * shape->value_heads;
    const int64_t head_ns = advance->states.accepted ? shape->key_dim * shape->value_dim : 1;
    const struct advance_job self = {.job = {.run = settle_head,
                                             .bytes = sizeof self,
                                             .items = heads,
                                             .cost_ns = heads * head_ns},
                                     .advance = *advance};
    return advance->states.ring ? cpu_stream_submit(stream, &self.job, error) : RECURD_OK;
}

recurd_status cpu_fold(struct device_stream *stream, const struct advance *advance,
                       struct error *error)
{
    if (settle_rings(stream, advance, error))
        return error->status;
    return advance->states.accepted ? cpu_keep_leftovers(stream, advance, error) : RECURD_OK;
}

recurd_status cpu_plan(const struct device *device, const struct advance *advance,
                       struct advance_choice choice, struct advance_plan *plan, struct error *error)
{
    (void)device;
    (void)advance;
    if (choice.kernel != ADVANCE_KERNEL_AUTO && choice.kernel != ADVANCE_KERNEL_CPU)
        return error_set(error, RECURD_UNSUPPORTED, "the %s kernel needs a GPU",
                         advance_kernel_name(choice.kernel));
    if (choice.split == ADVANCE_SPLIT_ON)
        return error_set(error, RECURD_UNSUPPORTED, "context parallelism needs a GPU");
    *plan = (struct advance_plan){.kernel = ADVANCE_KERNEL_CPU, .split = choice.split};
    return RECURD_OK;
}

recurd_status cpu_launch(struct device_stream *stream, const struct advance *advance,
                         const struct advance_plan *plan, void *workspace, struct error *error)
{
    (void)plan;
    (void)workspace;
    const struct cpu_device *cpu = (const struct cpu_device *)stream->device;
    const struct op_shape *shape = &advance->shape;
    const int32_t columns = strip_columns(cpu, advance);
    const int32_t strips = divide_up(shape->value_dim, columns);
    /* Fetching a sequence's state costs about as much as one token. */
    const int64_t steps =
        ((int64_t)advance->tokens * rules_steps(advance) + advance->sequences) * shape->value_heads;
    const struct advance_job self = {
        .job.run = run_strip,
        .job.bytes = sizeof self,
        .job.items = (int64_t)advance->sequences * shape->value_heads * strips,
        .job.cost_ns = steps * (TOKEN_NS + shape->key_dim * shape->value_dim / ELEMENTS_PER_NS),
        .advance = *advance,
        .sweeper = cpu->sweeper,
        .strip_columns = columns,
        .head_strips = strips,
    };
    if (settle_rings(stream, advance, error) || cpu_stream_submit(stream, &self.job, error))
        return error->status;
    return cpu_keep_leftovers(stream, advance, error);
}

recurd_status cpu_profile(struct device_stream *stream, const struct advance *advance,
                          const struct advance_plan *plan, void *workspace, int timeout_ms,
                          struct advance_profile *profile, struct error *error)
{
    struct device_event *start = NULL;
    struct device_event *end = NULL;
    profile->stage_count = 1;
    profile->stages[0].name = "cpu";
    const bool failed =
        cpu_event_create(stream->device, &start, error) ||
        cpu_event_create(stream->device, &end, error) || cpu_event_record(start, stream, error) ||
        cpu_launch(stream, advance, plan, workspace, error) ||
        cpu_event_record(end, stream, error) || cpu_event_wait(end, timeout_ms, error) ||
        cpu_event_elapsed(start, end, &profile->stages[0].elapsed_us, error);
    if (start)
        cpu_event_destroy(start);
    if (end)
        cpu_event_destroy(end);
    return failed ? error->status : RECURD_OK;
}
