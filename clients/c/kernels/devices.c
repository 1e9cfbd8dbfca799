#include "clients/c/kernels/devices.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* One way to spell a device. The list only grows, at its head, so readers need no lock. */
struct spelling {
    const struct spelling *next;
    struct device *device;
    char spec[];
};

static const struct spelling *_Atomic spellings;
static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static pthread_once_t watching_forks = PTHREAD_ONCE_INIT;
static bool forked;

static void note_fork(void)
{
    forked = true;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, note_fork);
}

recurd_status devices_check_process(struct error *error)
{
    if (!forked)
        return RECURD_OK;
    return error_set(
        error, RECURD_FORKED,
        "this process was forked from one that had run recurd's kernels, whose threads "
        "and GPU context are gone here; fork before the first use, or exec");
}

static struct device *find(const char *spec)
{
    for (const struct spelling *known = atomic_load(&spellings); known; known = known->next)
        if (strcmp(known->spec, spec) == 0 ||
            strcmp(device_describe(known->device)->uuid, spec) == 0)
            return known->device;
    return NULL;
}

static recurd_status add(const char *spec, struct device **device, struct error *error)
{
    const size_t spec_bytes = strlen(spec) + 1;
    struct spelling *added = malloc(sizeof *added + spec_bytes);
    if (!added)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a device");
    if (device_open(spec, &added->device, error)) {
        free(added);
        return error->status;
    }
    struct device *same = find(device_describe(added->device)->uuid);
    if (same) {
        device_close(added->device);
        added->device = same;
    }
    memcpy(added->spec, spec, spec_bytes);
    added->next = atomic_load(&spellings);
    atomic_store(&spellings, added);
    *device = added->device;
    return RECURD_OK;
}

recurd_status devices_get(const char *spec, struct device **device, struct error *error)
{
    *device = NULL;
    if (devices_check_process(error))
        return error->status;
    *device = find(spec);
    if (*device)
        return RECURD_OK;
    pthread_once(&watching_forks, watch_forks);
    pthread_mutex_lock(&opening);
    *device = find(spec);
    const recurd_status status = *device ? RECURD_OK : add(spec, device, error);
    pthread_mutex_unlock(&opening);
    return status;
}
