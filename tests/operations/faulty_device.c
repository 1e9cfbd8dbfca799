/* Linked into recurd-faulty with --wrap=device_open. */
#include "kernels/backend.h"
#include "tests/operations/faults.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static struct faults *faults;
static const struct backend *sound;

static recurd_status fail(struct error *error)
{
    return error_set(error, RECURD_DEVICE, "the test broke the device");
}

static recurd_status launch(struct device_stream *stream, const struct advance *advance,
                            const struct advance_plan *plan, void *workspace, struct error *error)
{
    if (faults->fault != FAULT_NONE)
        return fail(error);
    const uint32_t number = atomic_fetch_add(&faults->launches, 1) + 1;
    if (sound->flag_wait(stream, (const uint32_t *)&faults->permitted, number, error))
        return error->status;
    return sound->launch(stream, advance, plan, workspace, error);
}

static recurd_status poll_event(struct device_event *event, bool *done, struct error *error)
{
    return faults->fault == FAULT_LOST ? fail(error) : sound->event_poll(event, done, error);
}

recurd_status open_faulty(const char *spec, struct device **device,
                          struct error *error) __asm__("__wrap_device_open");

recurd_status open_faulty(const char *spec, struct device **device, struct error *error)
{
    (void)spec;
    static struct backend faulty;
    const char *path = getenv(FAULTS_VARIABLE);
    const int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (file < 0)
        return error_set(error, RECURD_INVALID, FAULTS_VARIABLE " names no file");
    faults = mmap(NULL, sizeof *faults, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (faults == MAP_FAILED)
        return error_set(error, RECURD_NO_MEMORY, "cannot map %s", path);
    if (backend_open_cpu(device, error))
        return error->status;
    sound = (*device)->backend;
    faulty = *sound;
    faulty.launch = launch;
    faulty.event_poll = poll_event;
    (*device)->backend = &faulty;
    return RECURD_OK;
}
