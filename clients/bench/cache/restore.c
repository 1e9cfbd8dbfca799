/*
 * The trial of restores and saves against their ceilings: what the hardware itself does with as
 * many bytes. Each figure takes turns with its ceiling, so that both meet the same noise.
 */
#include "clients/bench/cache/trial.h"
#include "protocol/base/size.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    ALIGNMENT = 4096,
    BLOCK_BYTES = 8 << 20
};

/* The disk is tried in both ways, and the faster gives its ceiling. */
enum disk_way {
    DISK_BUFFERED,
    DISK_DIRECT,
    DISK_WAY_COUNT
};

struct restoring {
    struct trial *trial;
    size_t bytes; /* of a state, rounded up for direct I/O */
    recurd_sequence *sequence;
    struct samples from_host;
    struct samples from_disk;
    struct samples saves;

    struct samples copies;
    struct samples writes[DISK_WAY_COUNT];
    struct samples reads[DISK_WAY_COUNT];
};

static recurd_status time_restore(struct restoring *self, const char *tier, struct samples *samples,
                                  struct error *error)
{
    const struct trial *trial = self->trial;
    const char *id = recurd_sequence_id(self->sequence);
    if (check_call(recurd_offload(self->sequence, tier), error))
        return error->status;
    folder_drop_pages(&trial->state_dir);
    const int64_t restores = trial_count_restores(trial);
    samples_start(samples);
    if (check_call(recurd_prefetch(trial->session.client, &id, 1, RECURD_PREFETCH_WAIT), error))
        return error->status;
    samples_stop(samples);
    if (trial_count_restores(trial) == restores)
        return error_set(error, RECURD_INVALID, "the state had not left the device for %s", tier);
    return RECURD_OK;
}

/* Host memory */

static recurd_status time_host_restores(struct restoring *self, struct queue *queue, void *pinned,
                                        struct error *error)
{
    memset(pinned, 1, self->bytes);
    void *local = queue_alloc(queue, pinned, self->bytes);
    if (queue_wait(queue, error))
        return error->status;
    for (int32_t i = 0; i < self->trial->settings->repeats; i++) {
        if (program_check_stopping(error) || trial_step(self->trial, self->sequence, error) ||
            time_restore(self, "host", &self->from_host, error))
            return error->status;
        samples_start(&self->copies);
        queue_copy(queue, local, pinned, self->bytes);
        if (queue_wait(queue, error))
            return error->status;
        samples_stop(&self->copies);
    }
    return RECURD_OK;
}

static recurd_status try_host(struct restoring *self, struct error *error)
{
    struct session *session = &self->trial->session;
    struct queue queue = {0};
    void *pinned = NULL;
    const bool failed =
        session_open_device(session, self->trial->settings->device, error) ||
        queue_open(&queue, session->device, error) ||
        device_alloc(session->device, DEVICE_MEMORY_PINNED, self->bytes, &pinned, error) ||
        time_host_restores(self, &queue, pinned, error);
    queue_close(&queue);
    device_free(session->device, DEVICE_MEMORY_PINNED, pinned);
    return failed ? error->status : RECURD_OK;
}

/* The disk */

static bool transfer(int file, char *block, size_t bytes, bool writing)
{
    ssize_t moved = 1;
    for (size_t done = 0; done < bytes && moved > 0; done += (size_t)moved) {
        const size_t part = size_min(BLOCK_BYTES, bytes - done);
        moved = writing ? pwrite(file, block, part, (off_t)done)
                        : pread(file, block, part, (off_t)done);
    }
    return moved > 0;
}

/* Writes a new file and syncs it, and then reads it with a cold cache. */
static recurd_status time_file(struct restoring *self, int folder, char *block, enum disk_way way,
                               struct error *error)
{
    static const char name[] = "ceiling";
    const int flags = O_RDWR | O_CREAT | O_CLOEXEC | (way == DISK_DIRECT ? O_DIRECT : 0);
    samples_start(&self->writes[way]);
    const int file = openat(folder, name, flags, 0600);
    bool done = file >= 0 && transfer(file, block, self->bytes, true) && fsync(file) == 0 &&
                fsync(folder) == 0;
    if (done) {
        samples_stop(&self->writes[way]);
        posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
        samples_start(&self->reads[way]);
        done = transfer(file, block, self->bytes, false);
        samples_stop(&self->reads[way]);
    }
    const int cause = errno;
    if (file >= 0)
        close(file);
    unlinkat(folder, name, 0);
    fsync(folder); /* or the next sync, the daemon's, would pay for the removal */
    if (!done && !(way == DISK_DIRECT && cause == EINVAL))
        return error_set(error, RECURD_STORAGE, "cannot time the disk: %s", strerror(cause));
    return RECURD_OK;
}

static recurd_status time_save(struct restoring *self, struct error *error)
{
    if (trial_step(self->trial, self->sequence, error))
        return error->status;
    samples_start(&self->saves);
    if (check_call(recurd_save(self->sequence, NULL, NULL), error))
        return error->status;
    samples_stop(&self->saves);
    return RECURD_OK;
}

/*
 * The daemon frees the files that it has removed before it creates another. So a tiny save leaves
 * the disk idle for the ceiling. A restore gets no such favour: it follows a large save at once.
 */
static recurd_status try_disk(struct restoring *self, struct error *error)
{
    const struct trial *trial = self->trial;
    const int folder = open(trial->state_dir.path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return error_set(error, RECURD_STORAGE, "cannot time the disk: %s", strerror(errno));
    char *memory = program_alloc(1, BLOCK_BYTES + ALIGNMENT);
    char *block = memory + -(uintptr_t)memory % ALIGNMENT;
    for (size_t i = 0; i < BLOCK_BYTES; i++) /* bytes that a disk cannot compress away */
        block[i] = (char)(i * i * 2654435761U >> 24);

    struct session tiny = {trial_tiny_model};
    recurd_sequence *sequence = NULL;
    bool failed = session_connect(&tiny, trial->session.url, error) ||
                  session_define(&tiny, error) ||
                  check_call(recurd_open(tiny.handle, "tiny", 0, &sequence), error);
    for (int32_t i = 1; i <= trial->settings->repeats && !failed; i++)
        failed = program_check_stopping(error) || time_save(self, error) ||
                 time_restore(self, "disk", &self->from_disk, error) ||
                 trial_save_tiny(sequence, 0, i, NULL, error) ||
                 time_file(self, folder, block, DISK_BUFFERED, error) ||
                 time_file(self, folder, block, DISK_DIRECT, error);
    recurd_sequence_release(sequence);
    session_close(&tiny, false);
    free(memory);
    close(folder);
    return failed ? error->status : RECURD_OK;
}

/* The rate in GB/s of the median sample, or 0 if there is none. */
static double rate(const struct restoring *self, struct samples *samples)
{
    const double bytes = (double)trial_state_bytes(&self->trial->session.model);
    return samples->count ? bytes / samples_median_us(samples) / 1e3 : 0;
}

static void report(struct restoring *self)
{
    const double read =
        fmax(rate(self, &self->reads[DISK_BUFFERED]), rate(self, &self->reads[DISK_DIRECT]));
    const double write =
        fmax(rate(self, &self->writes[DISK_BUFFERED]), rate(self, &self->writes[DISK_DIRECT]));
    const struct finding findings[] = {
        {"restore from host memory", "GB/s", rate(self, &self->from_host), "a pinned copy",
         rate(self, &self->copies), 0.8, true},
        {"restore from disk, cold", "GB/s", rate(self, &self->from_disk), "a cold read", read, 0.7,
         true},
        {"save, with its syncs", "GB/s", rate(self, &self->saves), "a write and its syncs", write,
         0.7, true},
    };
    for (size_t i = 0; i < sizeof findings / sizeof *findings; i++)
        trial_report(self->trial, findings[i]);
}

recurd_status trial_restore(struct trial *trial, struct error *error)
{
    const struct model *model = &trial->settings->options.model;
    struct restoring self = {trial, size_round_up(trial_state_bytes(model), ALIGNMENT)};
    const bool failed =
        trial_open(trial, model, error) ||
        check_call(recurd_open(trial->session.handle, "restored", 0, &self.sequence), error) ||
        try_host(&self, error) || try_disk(&self, error);
    if (!failed)
        report(&self);
    recurd_sequence_release(self.sequence);
    return failed ? error->status : RECURD_OK;
}
