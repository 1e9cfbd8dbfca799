/*
 * What a back end provides. Its objects begin with the structs below, and device.c and advance.c
 * dispatch through the table. Each entry has the contract of its namesake in device.h or advance.h.
 */
#ifndef KERNELS_BACKEND_H
#define KERNELS_BACKEND_H

#include "kernels/advance.h"
#include "kernels/device.h"
#include "kernels/strided.h"

struct device {
    const struct backend *backend;
    struct device_info info;
};

struct device_arena {
    struct device *device;
    void *base;
    size_t reserved_bytes;
    size_t backed_bytes;
    bool imported;
};

struct device_event {
    struct device *device;
};

struct device_graph {
    struct device *device;
};

struct backend {
    /* May be NULL. Calls to the other entries, but for `close`, lie between these two. */
    void (*enter)(const struct device *);
    void (*leave)(const struct device *);

    void (*close)(struct device *);
    recurd_status (*alloc)(struct device *, enum device_memory, size_t, void **, struct error *);
    void (*free)(struct device *, enum device_memory, void *);
    recurd_status (*pin)(struct device *, void *, size_t, struct error *);
    void (*unpin)(struct device *, void *);
    struct device_place (*locate)(const struct device *, const void *);

    recurd_status (*arena_create)(struct device *, size_t, struct device_arena **, struct error *);
    /* The size is checked and larger than `backed_bytes`, which the caller then updates. */
    recurd_status (*arena_grow)(struct device_arena *, size_t, struct error *);
    /* The block's offset is checked and filled in. */
    recurd_status (*arena_export)(struct device_arena *, struct device_block *, struct error *);
    /* The block is checked to fit at `backed_bytes`, which the caller then updates. */
    recurd_status (*arena_import)(struct device_arena *, const struct device_block *,
                                  struct error *);
    void (*arena_destroy)(struct device_arena *);

    /* These three deal with `native` alone. The last may be NULL, and checks a borrowed one. */
    recurd_status (*stream_create)(struct device_stream *, struct error *);
    void (*stream_destroy)(struct device_stream *);
    recurd_status (*stream_check)(const struct device_stream *, struct error *);
    bool (*stream_is_recording)(const struct device_stream *);
    recurd_status (*copy)(struct device_stream *, void *, const void *, size_t, struct error *);
    recurd_status (*copy_strided)(struct device_stream *, const struct strided_batch *,
                                  struct error *);
    recurd_status (*fill)(struct device_stream *, void *, uint8_t, size_t, struct error *);
    recurd_status (*flag_write)(struct device_stream *, uint32_t *, uint32_t, struct error *);
    recurd_status (*flag_wait)(struct device_stream *, const uint32_t *, uint32_t, struct error *);

    recurd_status (*event_create)(struct device *, struct device_event **, struct error *);
    void (*event_destroy)(struct device_event *);
    recurd_status (*event_record)(struct device_event *, struct device_stream *, struct error *);
    recurd_status (*event_poll)(struct device_event *, bool *, struct error *);
    recurd_status (*event_wait)(struct device_event *, int, struct error *);
    recurd_status (*event_elapsed)(struct device_event *, struct device_event *, double *,
                                   struct error *);

    recurd_status (*graph_begin)(struct device_stream *, struct error *);
    recurd_status (*graph_end)(struct device_stream *, struct device_graph **, struct error *);
    recurd_status (*graph_launch)(struct device_graph *, struct device_stream *, struct error *);
    void (*graph_destroy)(struct device_graph *);

    recurd_status (*plan)(const struct device *, const struct advance *, struct advance_choice,
                          struct advance_plan *, struct error *);
    recurd_status (*launch)(struct device_stream *, const struct advance *,
                            const struct advance_plan *, void *, struct error *);
    recurd_status (*profile)(struct device_stream *, const struct advance *,
                             const struct advance_plan *, void *, int, struct advance_profile *,
                             struct error *);
    /* Both NULL if no write is ever deferred. The advance has only a shape, states and sequences.
     */
    size_t (*ring_bytes)(const struct op_shape *);
    recurd_status (*fold)(struct device_stream *, const struct advance *, struct error *);
    recurd_status (*update_keys)(struct device_stream *stream, const struct key_update *update,
                                 struct error *error);
};

static inline const struct device *backend_enter(const struct device *device)
{
    if (device->backend->enter)
        device->backend->enter(device);
    return device;
}

static inline void backend_leave(const struct device *const *device)
{
    if ((*device)->backend->leave)
        (*device)->backend->leave(*device);
}

/* Declares `backend`, the device's table, for use until the end of the enclosing block. */
#define BACKEND_ENTER(owner)                                                                       \
    __attribute__((cleanup(backend_leave))) const struct device *const entered =                   \
        backend_enter(owner);                                                                      \
    const struct backend *const backend = entered->backend

recurd_status backend_open_cpu(struct device **device, struct error *error);

/* Present when RECURD_WITH_CUDA is defined. Without a UUID, the index chooses the GPU. */
recurd_status backend_open_cuda(const char *uuid, int index, struct device **device,
                                struct error *error);

#endif
