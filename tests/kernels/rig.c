#include "tests/kernels/rig.h"

#include "tests/kernels/selection.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    GUARD_BYTES = 16384,
    GPU_TIMEOUT_MS = 3000,
    SLOW_TIMEOUT_MS = 120000
};

void rig_require(struct rig *rig, recurd_status status)
{
    if (status == RECURD_OK)
        return;
    fprintf(stderr, "%s\n", rig->error.message);
    /* Exit handlers would wait for a kernel that hangs. */
    _exit(EXIT_FAILURE);
}

void rig_open(struct rig *rig, const char *device, bool guards)
{
    rig_require(rig, device_open(device, &rig->device, &rig->error));
    rig_require(rig, device_stream_create(rig->device, &rig->stream, &rig->error));
    rig_require(rig, device_event_create(rig->device, &rig->event, &rig->error));
    const struct device_info *info = device_describe(rig->device);
    rig->on_real_gpu = info->kind == DEVICE_CUDA && strcmp(info->name, "emulator") != 0;
    rig->checks_races = is_set("RECURD_EMULATOR_RACES");
    rig->timeout_ms = guards && rig->on_real_gpu ? GPU_TIMEOUT_MS : SLOW_TIMEOUT_MS;
    rig->guard_bytes = guards ? GUARD_BYTES : 0;
}

void rig_close(struct rig *rig)
{
    device_event_destroy(rig->event);
    device_stream_destroy(rig->stream);
    device_close(rig->device);
}

void rig_wait(struct rig *rig)
{
    rig_require(rig, device_event_record(rig->event, rig->stream, &rig->error));
    rig_require(rig, device_event_wait(rig->event, rig->timeout_ms, &rig->error));
}

void rig_reverse_order(struct rig *rig, bool reversed)
{
    rig_wait(rig); /* the emulator reads the variable whenever it starts a kernel */
    setenv("RECURD_EMULATOR_REVERSE", reversed ? "1" : "0", 1);
}

void rig_pause_race_check(struct rig *rig, bool paused)
{
    rig_wait(rig);
    setenv("RECURD_EMULATOR_RACES", rig->checks_races && !paused ? "1" : "0", 1);
}

void *rig_malloc(size_t bytes)
{
    void *memory = malloc(bytes ? bytes : 1);
    if (!memory) {
        fprintf(stderr, "cannot allocate %zu bytes\n", bytes);
        _exit(EXIT_FAILURE);
    }
    return memory;
}

static size_t allocated_bytes(const struct rig *rig, const struct buffer *buffer)
{
    const size_t bytes = 2 * rig->guard_bytes + buffer->skipped_bytes + buffer->bytes;
    return bytes ? bytes : 1;
}

static char *payload(const struct rig *rig, const struct buffer *buffer)
{
    return buffer->memory + rig->guard_bytes + buffer->skipped_bytes;
}

static void copy(struct rig *rig, void *to, const void *from, size_t bytes)
{
    if (bytes > 0)
        rig_require(rig, device_copy(rig->stream, to, from, bytes, &rig->error));
}

struct buffer buffer_create(struct rig *rig, size_t skipped_bytes, size_t bytes)
{
    struct buffer buffer = {.skipped_bytes = skipped_bytes, .bytes = bytes};
    void *memory = NULL;
    rig_require(rig, device_alloc(rig->device, DEVICE_MEMORY_LOCAL, allocated_bytes(rig, &buffer),
                                  &memory, &rig->error));
    buffer.memory = memory;
    buffer_fill_with_nan(rig, &buffer);
    return buffer;
}

void buffer_destroy(struct rig *rig, struct buffer *buffer)
{
    if (!buffer->memory)
        return;
    rig_wait(rig);
    device_free(rig->device, DEVICE_MEMORY_LOCAL, buffer->memory);
    *buffer = (struct buffer){0};
}

void *buffer_address(const struct rig *rig, const struct buffer *buffer)
{
    return buffer->memory ? buffer->memory + rig->guard_bytes : NULL;
}

void buffer_fill_with_nan(struct rig *rig, const struct buffer *buffer)
{
    if (buffer->memory)
        rig_require(rig, device_fill(rig->stream, buffer->memory, RIG_NAN_BYTE,
                                     allocated_bytes(rig, buffer), &rig->error));
}

void buffer_upload(struct rig *rig, const struct buffer *buffer, const void *from)
{
    if (buffer->memory)
        copy(rig, payload(rig, buffer), from, buffer->bytes);
}

void buffer_download(struct rig *rig, const struct buffer *buffer, void *to)
{
    if (buffer->memory)
        copy(rig, to, payload(rig, buffer), buffer->bytes);
}

bool buffer_is_intact(struct rig *rig, const struct buffer *buffer, size_t skipped_bytes)
{
    if (!buffer->memory)
        return true;
    const size_t front_bytes = rig->guard_bytes + skipped_bytes;
    const size_t bytes = front_bytes + rig->guard_bytes;
    unsigned char *seen = rig_malloc(bytes);
    copy(rig, seen, buffer->memory, front_bytes);
    copy(rig, seen + front_bytes, payload(rig, buffer) + buffer->bytes, rig->guard_bytes);
    rig_wait(rig);

    unsigned char bits = RIG_NAN_BYTE;
    for (size_t i = 0; i < bytes; i++)
        bits &= seen[i];
    free(seen);
    return bits == RIG_NAN_BYTE;
}
