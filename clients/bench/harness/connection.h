/*
 * One caller's connection to the daemon, with its sequences, and with the session's inputs in the
 * kind of memory that its path needs.
 *
 * The owner opens sequences into `sequences` and leases them. Then connection_select() chooses the
 * sequences and tokens of a request, and connection_send() advances one layer by them. A call
 * fails with librecurd's or the device's error, and leaves the connection usable.
 */
#ifndef CLIENTS_BENCH_HARNESS_CONNECTION_H
#define CLIENTS_BENCH_HARNESS_CONNECTION_H

#include "clients/bench/harness/queue.h"
#include "clients/bench/harness/session.h"

enum path {
    PATH_INLINE,
    PATH_SHARED, /* in a host buffer */
    PATH_SHARED_DEVICE,
    PATH_ATTACHED,
    PATH_PRIVATE /* tensors in device memory, but no attachment; nothing can be sent */
};

/* Set the first six fields, and clear the rest. A connection needs closing after a failure too. */
struct connection {
    struct session *session;
    enum path path;
    int32_t sequence_count;
    int32_t max_tokens;   /* of one request */
    int32_t output_count; /* separate places for a request's outputs */
    int64_t deadline_ms;  /* for each request, or 0 */

    recurd_client *client;
    recurd_model *model;
    recurd_buffer *buffer;
    recurd_attachment *attachment;
    struct queue queue; /* has a stream only if the tensors are on the device */

    recurd_sequence **sequences; /* NULL where none is open */
    int32_t *slots;              /* of leased sequences */
    char *outputs;               /* the start of the memory, which has the inputs further on */
    size_t output_stride;
    const char *inputs[OP_INPUT_COUNT];

    /* What is selected. */
    recurd_advance_args request;
    recurd_tensor tensors[OP_INPUT_COUNT];
    int32_t length;
    int32_t *lists;        /* cu_seqlens, and then the slots */
    int32_t *device_lists; /* the same, on the attached path */
};

/* Only one thread at a time may open a session's connections. */
recurd_status connection_open(struct connection *connection, const char *url, struct error *error);
void connection_close(struct connection *connection);

/* Both do nothing unless the path is the attached one. */
recurd_status connection_lease(struct connection *connection, int32_t index, struct error *error);
recurd_status connection_end_leases(struct connection *connection, struct error *error);

/* Drops the handles of the sequences. */
void connection_release(struct connection *connection);

/* Selects `length` tokens for each of `count` sequences, from input row `row` on. */
void connection_select(struct connection *connection, int32_t first, int32_t count, int32_t length,
                       int32_t row);

/* The request for the selection, for those who send it in a way of their own. */
recurd_advance_args connection_request(const struct connection *connection, int32_t layer,
                                       int32_t output);

/* Waits for the reply; on the attached path, only queues the launch. */
recurd_status connection_send(struct connection *connection, int32_t layer, int32_t output,
                              struct error *error);

/* Waits for the connection's own work on the device, if it has any. */
recurd_status connection_wait(struct connection *connection, struct error *error);

/* Copies the outputs of one of the selected sequences to host memory. */
recurd_status connection_fetch(struct connection *connection, int32_t output, int32_t sequence,
                               void *to, struct error *error);

#endif
