#include "kernels/reference/parallel.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

enum {
    MAX_THREADS = 32
};

struct loop {
    atomic_int_fast64_t next;
    int64_t count;
    void (*body)(const void *context, int64_t index);
    const void *context;
};

static void *drain(void *argument)
{
    struct loop *loop = argument;
    for (int64_t index = loop->next++; index < loop->count; index = loop->next++)
        loop->body(loop->context, index);
    return NULL;
}

void parallel_for(int64_t count, void (*body)(const void *context, int64_t index),
                  const void *context)
{
    struct loop loop = {.count = count, .body = body, .context = context};
    cpu_set_t cores;
    int64_t threads = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
    if (threads > count)
        threads = count;

    /* The caller works too, so a thread that cannot start only costs time. */
    pthread_t helpers[MAX_THREADS];
    int started = 0;
    while (started < threads - 1 && started < MAX_THREADS &&
           pthread_create(&helpers[started], NULL, drain, &loop) == 0)
        started++;
    drain(&loop);
    while (started > 0)
        pthread_join(helpers[--started], NULL);
}
