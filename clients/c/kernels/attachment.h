/*
 * A model's view of the daemon's pool, from this process.
 *
 * Kernels find slots through the attachment's own table rather than the daemon's. Only its leases
 * have an entry there, so a stale or wrong index is padding, and cannot reach another's sequence.
 * Attaching asks for the layout, reserves the pool's addresses and uploads the parameters. It
 * fails, like the functions below, if the daemon has gone or the device does not finish in time.
 */
#ifndef CLIENTS_C_KERNELS_ATTACHMENT_H
#define CLIENTS_C_KERNELS_ATTACHMENT_H

#include "clients/c/client.h"
#include "kernels/advance.h"

enum {
    ATTACHMENT_MAX_STEPS = 65536 /* sequences in a launch without cu_seqlens */
};

struct attached_layer {
    struct op_shape shape;
    struct advance_states states;
    struct advance_tensor parameters[OP_INPUT_COUNT];
};

struct held_lease {
    LIST_ENTRY(held_lease) link;
    recurd_sequence *sequence;
    int32_t slot; /* -1 unless it is in the table */
};

struct recurd_attachment {
    /* These never change, so a launch needs no lock. */
    recurd_model *model;
    struct device *device;
    bool deterministic;
    char *memory; /* on the device; holds the next three, and the parameters */
    int64_t *slot_table;
    const int32_t *steps; /* 0, 1, 2 and so on */
    void *workspace;
    size_t workspace_bytes;
    struct attached_layer *layers;
    int32_t slot_count;
    uint64_t instance;

    struct tether *tether; /* its own, which makes it the holder of its leases */
    struct device_arena *pool;
    struct device_stream *stream;
    struct device_event *event;
    LIST_HEAD(, held_lease) leases;
};

/* RECURD_UNAVAILABLE if the daemon that gave it has gone. */
recurd_status attachment_check_daemon(const recurd_attachment *attachment, struct error *error);

/* Waits, within the client's time-out, for what a caller's stream holds now. */
recurd_status attachment_await(recurd_attachment *attachment, void *native_stream,
                               struct error *error);

/* Copies to the device, and waits for that. */
recurd_status attachment_upload(recurd_attachment *attachment, void *to, const void *from,
                                size_t bytes, struct error *error);

/* Maps blocks until this much of the pool is there. */
recurd_status attachment_map(recurd_attachment *attachment, size_t bytes, struct error *error);

/* It must hold no lease. Unless it is `at_rest`, memory that kernels may be using stays. */
void attachment_destroy(recurd_attachment *self, bool at_rest);

#endif
