#include "clients/bench/cache/ceiling.h"

#include "protocol/size.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    ALIGNMENT = 4096,
    BLOCK_BYTES = 8 << 20,
    COPY_TIMEOUT_MS = 60000
};

static const char file_name[] = "ceiling";

recurd_status ceiling_open(struct ceiling *self, const char *device, const char *folder,
                           size_t bytes, struct error *error)
{
    self->bytes = size_round_up(bytes, ALIGNMENT);
    self->folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    self->block = aligned_alloc(ALIGNMENT, BLOCK_BYTES);
    if (self->folder < 0 || !self->block)
        return error_set(error, RECURD_STORAGE, "cannot use %.300s: %s", folder, strerror(errno));
    for (size_t i = 0; i < BLOCK_BYTES; i++) /* nothing that a disk could compress to nothing */
        self->block[i] = (char)(i * i * 2654435761U >> 24);
    if (device_open(device, &self->device, error) ||
        device_stream_create(self->device, &self->stream, error) ||
        device_event_create(self->device, &self->event, error) ||
        device_alloc(self->device, DEVICE_MEMORY_PINNED, self->bytes, &self->pinned, error) ||
        device_alloc(self->device, DEVICE_MEMORY_LOCAL, self->bytes, &self->local, error))
        return error->status;
    memset(self->pinned, 1, self->bytes);
    if (ceiling_copy(self, error))
        return error->status;
    self->copies.count = 0;
    return RECURD_OK;
}

void ceiling_close(struct ceiling *self)
{
    if (self->stream)
        device_stream_destroy(self->stream);
    if (self->event)
        device_event_destroy(self->event);
    if (self->pinned)
        device_free(self->device, DEVICE_MEMORY_PINNED, self->pinned);
    if (self->local)
        device_free(self->device, DEVICE_MEMORY_LOCAL, self->local);
    if (self->device)
        device_close(self->device);
    if (self->folder > 0)
        close(self->folder);
    free(self->block);
}

recurd_status ceiling_copy(struct ceiling *self, struct error *error)
{
    samples_start(&self->copies);
    if (device_copy(self->stream, self->local, self->pinned, self->bytes, error) ||
        device_event_record(self->event, self->stream, error) ||
        device_event_wait(self->event, COPY_TIMEOUT_MS, error))
        return error->status;
    samples_stop(&self->copies);
    return RECURD_OK;
}

static bool pass_over(const struct ceiling *self, int file, bool writing)
{
    for (size_t done = 0; done < self->bytes;) {
        const size_t bytes = size_min(BLOCK_BYTES, self->bytes - done);
        const ssize_t moved = writing ? pwrite(file, self->block, bytes, (off_t)done)
                                      : pread(file, self->block, bytes, (off_t)done);
        if (moved <= 0)
            return false;
        done += (size_t)moved;
    }
    return true;
}

static bool time_file(struct ceiling *self, int file, enum disk_way way)
{
    if (!pass_over(self, file, true) || fsync(file) != 0 || fsync(self->folder) != 0)
        return false;
    samples_stop(&self->writes[way]);
    posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
    samples_start(&self->reads[way]);
    if (!pass_over(self, file, false))
        return false;
    samples_stop(&self->reads[way]);
    return true;
}

recurd_status ceiling_use_disk(struct ceiling *self, struct error *error)
{
    for (enum disk_way way = 0; way < DISK_WAY_COUNT; way++) {
        samples_start(&self->writes[way]);
        const int file =
            openat(self->folder, file_name,
                   O_RDWR | O_CREAT | O_CLOEXEC | (way == DISK_DIRECT ? O_DIRECT : 0), 0600);
        const bool timed = file >= 0 && time_file(self, file, way);
        const int cause = errno;
        if (file >= 0)
            close(file);
        unlinkat(self->folder, file_name, 0);
        fsync(self->folder); /* or the next sync, the daemon's, would pay for that */
        if (!timed && !(way == DISK_DIRECT && cause == EINVAL))
            return error_set(error, RECURD_STORAGE, "cannot time the disk: %s", strerror(cause));
    }
    return RECURD_OK;
}

double ceiling_best_us(struct samples ways[DISK_WAY_COUNT])
{
    double best = INFINITY;
    for (enum disk_way way = 0; way < DISK_WAY_COUNT; way++)
        if (ways[way].count > 0)
            best = fmin(best, samples_median_us(&ways[way]));
    return best;
}
