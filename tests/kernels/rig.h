/*
 * The device under test, and buffers on it with NaN on either side. A device that fails cannot be
 * used again, so these functions then say why and end the process.
 */
#ifndef TESTS_KERNELS_RIG_H
#define TESTS_KERNELS_RIG_H

#include "kernels/device.h"

enum {
    RIG_NAN_BYTE = 0xff /* NaN in every floating type, and -1 in integers */
};

struct rig {
    struct device *device;
    struct device_stream *stream;
    struct device_event *event;
    struct error error;
    bool on_real_gpu;
    bool checks_races;
    int timeout_ms;
    size_t guard_bytes;
};

/* In device memory: guard, `skipped_bytes` of NaN that no host copy covers, `bytes`, guard. */
struct buffer {
    char *memory; /* NULL if the buffer is not in use */
    size_t skipped_bytes;
    size_t bytes;
};

/* Under a sanitizer guards would only hide an overrun. */
void rig_open(struct rig *rig, const char *device, bool guards);
void rig_close(struct rig *rig);

/* `status` comes from a call that was given `&rig->error`. */
void rig_require(struct rig *rig, recurd_status status);
void rig_wait(struct rig *rig);

/* From now on the emulator runs blocks and warps last to first, or as usual. Others ignore it. */
void rig_reverse_order(struct rig *rig, bool reversed);

/* Turns the emulator's check for races off, or back to what the environment said. */
void rig_pause_race_check(struct rig *rig, bool paused);

/* Host memory, never NULL and not cleared. */
void *rig_malloc(size_t bytes);

/* A new buffer is all NaN. */
struct buffer buffer_create(struct rig *rig, size_t skipped_bytes, size_t bytes);
void buffer_destroy(struct rig *rig, struct buffer *buffer);

/* Where the skipped bytes begin. */
void *buffer_address(const struct rig *rig, const struct buffer *buffer);

/* These are queued, and do nothing for a buffer that is not in use. */
void buffer_fill_with_nan(struct rig *rig, const struct buffer *buffer);
void buffer_upload(struct rig *rig, const struct buffer *buffer, const void *from);
void buffer_download(struct rig *rig, const struct buffer *buffer, void *to);

/* Waits, and looks at the guards and at the first `skipped_bytes` of what was skipped. */
bool buffer_is_intact(struct rig *rig, const struct buffer *buffer, size_t skipped_bytes);

#endif
