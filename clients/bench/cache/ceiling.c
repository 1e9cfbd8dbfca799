#include "clients/bench/cache/ceiling.h"

#include "protocol/base/size.h"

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

recurd_status ceiling_open(struct ceiling *ceiling, const char *device, const char *folder,
                           size_t bytes, struct error *error)
{
    ceiling->bytes = size_round_up(bytes, ALIGNMENT);
    ceiling->folder = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    ceiling->block = aligned_alloc(ALIGNMENT, BLOCK_BYTES);
    if (ceiling->folder < 0 || !ceiling->block)
        return error_set(error, RECURD_STORAGE, "cannot use %.300s: %s", folder, strerror(errno));
    for (size_t i = 0; i < BLOCK_BYTES; i++) /* nothing that a disk could compress to nothing */
        ceiling->block[i] = (char)(i * i * 2654435761U >> 24);
    if (device_open(device, &ceiling->device, error) ||
        device_stream_create(ceiling->device, &ceiling->stream, error) ||
        device_event_create(ceiling->device, &ceiling->event, error) ||
        device_alloc(ceiling->device, DEVICE_MEMORY_PINNED, ceiling->bytes, &ceiling->pinned,
                     error) ||
        device_alloc(ceiling->device, DEVICE_MEMORY_LOCAL, ceiling->bytes, &ceiling->local, error))
        return error->status;
    memset(ceiling->pinned, 1, ceiling->bytes);
    if (ceiling_copy(ceiling, error))
        return error->status;
    ceiling->copies.count = 0;
    return RECURD_OK;
}

void ceiling_close(struct ceiling *ceiling)
{
    if (ceiling->stream)
        device_stream_destroy(ceiling->stream);
    if (ceiling->event)
        device_event_destroy(ceiling->event);
    if (ceiling->pinned)
        device_free(ceiling->device, DEVICE_MEMORY_PINNED, ceiling->pinned);
    if (ceiling->local)
        device_free(ceiling->device, DEVICE_MEMORY_LOCAL, ceiling->local);
    if (ceiling->device)
        device_close(ceiling->device);
    if (ceiling->folder > 0)
        close(ceiling->folder);
    free(ceiling->block);
}

recurd_status ceiling_copy(struct ceiling *ceiling, struct error *error)
{
    samples_start(&ceiling->copies);
    if (device_copy(ceiling->stream, ceiling->local, ceiling->pinned, ceiling->bytes, error) ||
        device_event_record(ceiling->event, ceiling->stream, error) ||
        device_event_wait(ceiling->event, COPY_TIMEOUT_MS, error))
        return error->status;
    samples_stop(&ceiling->copies);
    return RECURD_OK;
}

static bool pass_over(const struct ceiling *ceiling, int file, bool writing)
{
    for (size_t done = 0; done < ceiling->bytes;) {
        const size_t bytes = size_min(BLOCK_BYTES, ceiling->bytes - done);
        const ssize_t moved = writing ? pwrite(file, ceiling->block, bytes, (off_t)done)
                                      : pread(file, ceiling->block, bytes, (off_t)done);
        if (moved <= 0)
            return false;
        done += (size_t)moved;
    }
    return true;
}

static bool time_file(struct ceiling *ceiling, int file, enum disk_way way)
{
    if (!pass_over(ceiling, file, true) || fsync(file) != 0 || fsync(ceiling->folder) != 0)
        return false;
    samples_stop(&ceiling->writes[way]);
    posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
    samples_start(&ceiling->reads[way]);
    if (!pass_over(ceiling, file, false))
        return false;
    samples_stop(&ceiling->reads[way]);
    return true;
}

recurd_status ceiling_use_disk(struct ceiling *ceiling, struct error *error)
{
    for (enum disk_way way = 0; way < DISK_WAY_COUNT; way++) {
        samples_start(&ceiling->writes[way]);
        const int file =
            openat(ceiling->folder, file_name,
                   O_RDWR | O_CREAT | O_CLOEXEC | (way == DISK_DIRECT ? O_DIRECT : 0), 0600);
        const bool timed = file >= 0 && time_file(ceiling, file, way);
        const int cause = errno;
        if (file >= 0)
            close(file);
        unlinkat(ceiling->folder, file_name, 0);
        fsync(ceiling->folder); /* or the next sync, the daemon's, would pay for that */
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
