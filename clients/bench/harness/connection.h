/* One connection, and the memory that its tensors travel through on the run's path. */
#ifndef CLIENTS_BENCH_HARNESS_CONNECTION_H
#define CLIENTS_BENCH_HARNESS_CONNECTION_H

#include "clients/bench/load/inputs.h"

struct connection {
    const struct inputs *inputs;
    recurd_client *client;
    recurd_model *model;
    recurd_buffer *buffer;
    recurd_attachment *attachment;
    struct device_stream *stream; /* if the memory is the device's */
    struct device_event *event;

    char *memory;
    const char *bases[OP_INPUT_COUNT];
    char *outputs[2]; /* the second is for a layer whose outputs will be read */

    int32_t sequences; /* the most in one request */
    int32_t *lists;    /* cu_seqlens, and then the slots */
    int32_t *device_lists;
    bool lists_changed;
};

/* The same tokens of some sequences, on their way through the layers. */
struct connection_pass {
    recurd_sequence *const *handles;
    const int32_t *slots; /* on the attached path */
    int32_t count;
    int32_t length;
};

/*
 * For requests of up to `sequences` sequences and `tokens` in all. Only one thread at a time may
 * open connections. One starts as all zero, and needs closing after a failure too.
 */
recurd_status connection_open(struct connection *connection, struct inputs *inputs, const char *url,
                              int32_t sequences, int32_t tokens, struct error *error);
void connection_close(struct connection *connection);

/* Around the passes of a sequence. They do nothing unless the path is the attached one. */
recurd_status connection_lease(struct connection *connection, recurd_sequence *handle,
                               int32_t *slot, struct error *error);
recurd_status connection_end_lease(struct connection *connection, recurd_sequence *handle,
                                   struct error *error);

/* Advances a layer by the inputs from `row` on. Work may be left for connection_wait(). */
recurd_status connection_send(struct connection *connection, const struct connection_pass *pass,
                              int32_t layer, int32_t row, bool keep_outputs, struct error *error);
recurd_status connection_wait(struct connection *connection, struct error *error);

/* Copies the first kept outputs to host memory. */
recurd_status connection_fetch(struct connection *connection, void *to, size_t bytes,
                               struct error *error);

#endif
