/*
 * Opens the CPU: picks the threads and the instruction set, and starts the workers.
 * RECURD_CPU_THREADS and RECURD_CPU_ISA override the choice. Opening fails if either is wrong, or a
 * thread cannot start.
 */
#include "kernels/cpu/cpu.h"

#include "kernels/cpu/host.h"
#include "kernels/cpu/recurrence.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

enum {
    MAX_THREADS = 1024,
    BLOCK_BYTES = 2 << 20 /* as on a GPU, so that a pool has the same layout on both */
};

void cpu_close(struct device *device)
{
    workers_stop(((struct cpu_device *)device)->workers);
    free(device);
}

static const struct backend cpu_backend = {.stream_check = cpu_stream_check,
                                           BACKEND_ENTRIES(BACKEND_INITIALISER, cpu)};

/* Returns 0 on failure. */
static int choose_threads(struct error *error)
{
    const char *text = getenv("RECURD_CPU_THREADS");
    if (!text || !*text)
        return host_processors("");
    char *end;
    const long threads = strtol(text, &end, 10);
    while (isspace((unsigned char)*end))
        end++;
    if (!*end && threads >= 1 && threads <= MAX_THREADS)
        return (int)threads;
    error_set(error, RECURD_INVALID, "RECURD_CPU_THREADS is \"%s\", but must be from 1 to %d", text,
              MAX_THREADS);
    return 0;
}

/* Returns NULL on failure. */
static const struct sweeper *choose_sweeper(struct error *error)
{
    const struct {
        const struct sweeper *sweeper;
        bool usable;
    } fastest_first[] = {
#ifdef __x86_64__
        {&sweeper_avx512, __builtin_cpu_supports("avx512f")},
        {&sweeper_avx2, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")},
#endif
        {&sweeper_portable, true},
    };
    const char *name = getenv("RECURD_CPU_ISA");
    for (size_t i = 0; i < sizeof fastest_first / sizeof *fastest_first; i++) {
        const struct sweeper *sweeper = fastest_first[i].sweeper;
        if (fastest_first[i].usable && (!name || !*name || strcasecmp(name, sweeper->name) == 0))
            return sweeper;
    }
    error_set(error, RECURD_UNSUPPORTED,
              "RECURD_CPU_ISA is \"%s\", but must be one of portable, avx2 and avx512 that this "
              "processor has",
              name);
    return NULL;
}

recurd_status backend_open_cpu(struct device **device, struct error *error)
{
    const int threads = choose_threads(error);
    const struct sweeper *sweeper = threads ? choose_sweeper(error) : NULL;
    if (!sweeper)
        return error->status;
    struct cpu_device *cpu = calloc(1, sizeof *cpu);
    if (!cpu)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a device");
    if (workers_start(threads, sizeof(struct recurrence_scratch), &cpu->workers, error)) {
        free(cpu);
        return error->status;
    }
    cpu->sweeper = sweeper;
    cpu->base.backend = &cpu_backend;
    cpu->base.info = (struct device_info){
        .kind = DEVICE_CPU,
        .id = "cpu",
        .uuid = "cpu",
        .processors = threads,
        .free_bytes = host_free_bytes(""),
        .block_bytes = BLOCK_BYTES,
    };
    snprintf(cpu->base.info.name, sizeof cpu->base.info.name, "%d thread%s, %s", threads,
             threads == 1 ? "" : "s", sweeper->name);
    *device = &cpu->base;
    return RECURD_OK;
}
