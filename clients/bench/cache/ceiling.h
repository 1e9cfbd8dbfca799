/* What the hardware itself does with as many bytes as a state has. Each call takes one sample. */
#ifndef CLIENTS_BENCH_CACHE_CEILING_H
#define CLIENTS_BENCH_CACHE_CEILING_H

#include "clients/bench/cache/finding.h"
#include "kernels/device.h"

/* The disk is tried in both ways, and the faster is its rate. */
enum disk_way {
    DISK_BUFFERED,
    DISK_DIRECT,
    DISK_WAY_COUNT
};

struct ceiling {
    size_t bytes;
    int folder;
    char *block; /* for the disk */
    struct device *device;
    struct device_stream *stream;
    struct device_event *event;
    void *pinned;
    void *local;

    struct samples copies;
    struct samples writes[DISK_WAY_COUNT];
    struct samples reads[DISK_WAY_COUNT];
};

/* `ceiling` starts as zero, and must be closed even if this fails. */
recurd_status ceiling_open(struct ceiling *ceiling, const char *device, const char *folder,
                           size_t bytes, struct error *error);
void ceiling_close(struct ceiling *ceiling);

/* From pinned memory to the device. */
recurd_status ceiling_copy(struct ceiling *ceiling, struct error *error);

/* Writes a new file and syncs it, and then reads it with a cold cache. */
recurd_status ceiling_use_disk(struct ceiling *ceiling, struct error *error);

/* The median of the faster way. */
double ceiling_best_us(struct samples ways[DISK_WAY_COUNT]);

#endif
