#include "tests/sim/machine.h"

#include "tests/sim/plain.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int64_t now_ms(void *context)
{
    return ((struct machine *)context)->now_ms;
}

/* As on a host without a clock, so that the order of saves must not rest on the date. */
static int64_t date_us(void *context)
{
    (void)context;
    return 1;
}

static void warn(void *context, const char *message)
{
    struct machine *machine = context;
    snprintf(machine->warning, sizeof machine->warning, "%s", message);
}

static void run(void *context, int32_t index, io_work_fn *work, io_work_fn *done, void *argument)
{
    struct machine_thread *thread = &((struct machine *)context)->threads[index];
    assert(!thread->done);
    thread->work = work;
    thread->done = done;
    thread->argument = argument;
}

static recurd_status copy(void *context, int32_t index, void *to, const void *from, size_t bytes,
                          struct error *error)
{
    struct machine *machine = context;
    struct machine_thread *thread = &machine->threads[index];
    if (drive_fails(&machine->drive))
        return error_set(error, RECURD_DEVICE, "a copy was refused");
    assert(thread->copy_count < MACHINE_MAX_COPIES);
    thread->copies[thread->copy_count++] = (struct machine_copy){{to, from, bytes}};
    return RECURD_OK;
}

static recurd_status copy_ahead(void *context, void *to, const void *from, size_t bytes,
                                struct error *error)
{
    return copy(context, io_first_worker(IO_THREAD_MEMORY), to, from, bytes, error);
}

static size_t ring_bytes(void *context, const struct op_shape *shape)
{
    (void)context;
    (void)shape;
    return PLAIN_RING_BYTES;
}

static recurd_status fold(void *context, int32_t index, const struct op_shape *shape, void *block,
                          void *ring, struct error *error)
{
    struct machine_thread *thread = &((struct machine *)context)->threads[index];
    if (copy(context, index, block, ring, op_layout(shape).bytes, error))
        return error->status;
    thread->copies[thread->copy_count - 1].folds = true;
    return RECURD_OK;
}

static recurd_status await_copies(void *context, int32_t index, struct error *error)
{
    struct machine *machine = context;
    struct machine_thread *thread = &machine->threads[index];
    const bool fails = drive_fails(&machine->drive);
    for (size_t i = 0; i < thread->copy_count; i++) {
        const struct span *span = &thread->copies[i].span;
        if (thread->copies[i].folds)
            plain_fold(span->bytes, span->to, (void *)span->from);
        else if (span->from && !fails)
            memcpy(span->to, span->from, span->bytes);
        else
            memset(span->to, fails ? 0xdd : 0, span->bytes);
    }
    thread->copy_count = 0;
    return fails ? error_set(error, RECURD_DEVICE, "a copy failed") : RECURD_OK;
}

struct machine *machine_create(uint64_t seed)
{
    struct error error;
    struct machine *machine = calloc(1, sizeof *machine);
    assert(machine);
    setenv("RECURD_CPU_THREADS", "1", 1); /* no kernel runs */
    machine->rng.seed = seed;
    machine->drive.rng = &machine->rng;
    const recurd_status status = device_open("cpu", &machine->device, &error);
    assert(status == RECURD_OK);
    machine->config = (struct cache_config){
        .pool_bytes = device_describe(machine->device)->block_bytes,
        .max_slots = 4,
        .has_state_dir = true,
        .piece_bytes = IO_ALIGNMENT,
        .part_bytes = IO_ALIGNMENT,
        .keep_saves = 2,
        .disk_bytes = SIZE_MAX / 4,
        .overflow_bytes = 1 << 20,
        .token_bytes = 1 << 20,
    };
    machine->drive.capacity_bytes = SIZE_MAX / 4;
    return machine;
}

void machine_destroy(struct machine *machine)
{
    machine_kill(machine);
    drive_destroy(&machine->drive);
    device_close(machine->device);
    free(machine);
}

/* Before the recovery. A device's smallest pool would hold hundreds of these states. */
static recurd_status adjust(struct machine *machine)
{
    struct pool *pool = &machine->cache.pool;
    if (machine->pool_bytes > 0)
        pool->capacity_bytes = pool->extents.free_bytes = pool->extents.gaps[0].bytes =
            machine->pool_bytes;
    if (machine->hashes_collide)
        machine->cache.prefixes.hash_mask = 0;
    return RECURD_OK;
}

recurd_status machine_boot(struct machine *machine, struct error *error)
{
    struct cache_io io;
    drive_serve(&io);
    io.context = machine;
    for (size_t i = 0; i < IO_READERS; i++)
        io.readers[i] = machine;
    io.now_ms = now_ms;
    io.date_us = date_us;
    io.warn = warn;
    io.run = run;
    io.copy = copy;
    io.copy_ahead = copy_ahead;
    io.await_copies = await_copies;
    io.ring_bytes = ring_bytes;
    io.fold = fold;
    io.remote = machine->store;
    machine->running = true;
    if (cache_init(&machine->cache, machine->device, &machine->config, &io, error) ||
        adjust(machine) ||
        (machine->config.has_state_dir && cache_recover(&machine->cache, error))) {
        machine_kill(machine);
        return error->status;
    }
    return RECURD_OK;
}

/* Calls still complete, since only that frees what they hold, but they change nothing on the disk.
 */
void machine_kill(struct machine *machine)
{
    if (!machine->running)
        return;
    const bool dead = machine->drive.dead;
    machine->drive.dead = true;
    while (machine_step(machine)) {
    }
    machine->drive.dead = dead;
    cache_destroy(&machine->cache);
    drive_close_handles(&machine->drive);
    machine->running = false;
}

bool machine_step(struct machine *machine)
{
    struct machine_thread *thread = NULL;
    int64_t busy = 0;
    for (size_t i = 0; i < IO_WORKERS; i++)
        if (machine->threads[i].done && rng_one_in(&machine->rng, ++busy))
            thread = &machine->threads[i];
    if (!thread)
        return false;
    io_work_fn *next = thread->work ? thread->work : thread->done;
    assert(thread->work || thread->copy_count == 0); /* work awaits what was copied ahead too */
    *(thread->work ? &thread->work : &thread->done) = NULL;
    next(thread->argument);
    return true;
}
