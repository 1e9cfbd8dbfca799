/*
 * A caller on a bare Unix socket, without nng or librecurd, which can therefore do what they would
 * not: send any bytes, send them twice, stop halfway, or never read.
 */
#ifndef TESTS_SUPPORT_PEER_H
#define TESTS_SUPPORT_PEER_H

#include "protocol/wire/command.h"
#include "tests/support/chunk.h"

enum {
    PEER_HEADER_BYTES = 13 /* the frame's type and length, and the request's id */
};

struct bytes {
    char *data;
    size_t length;
};

struct peer {
    int fd;
    /* The latest reply. */
    struct bytes reply;
    struct wire_document *document;
    const void *body;
    struct error error;
};

/* One advance of layer 0 of one sequence. It must not be moved once filled. */
struct peer_advance {
    struct advance_entry entry;
    struct claim claim;
    const char *names[OP_INPUT_COUNT];
    struct tensor inputs[OP_INPUT_COUNT];
};

/* Returns a connected socket on which nothing has been sent. */
int peer_dial(const char *url);
struct peer peer_connect(const char *url);
void peer_close(struct peer *peer);

/* The caller frees the data. */
struct bytes peer_encode(enum command command, const void *body);
struct bytes peer_encode_advance(const struct advance_entry *entries, size_t count);

/* Announces `request`, and sends the first `length` of its bytes. False if the daemon hung up. */
bool peer_send_part(const struct peer *peer, struct bytes request, size_t length);
bool peer_send(const struct peer *peer, struct bytes request);

/* The next reply's status, or RECURD_DISCONNECTED. */
recurd_status peer_receive(struct peer *peer, enum command command);

recurd_status peer_ask(struct peer *peer, enum command command, const void *body);
recurd_status peer_ask_advance(struct peer *peer, const struct advance_entry *entries,
                               size_t count);

/* Opens a sequence of a model like session_define()'s, and claims its next change. */
void peer_prepare(struct peer_advance *advance, struct peer *peer, const recurd_model *model,
                  const char *id, const struct chunk *chunk, struct span span);

/* The reply has this status, and its message holds `cause`. */
#define assert_refused(peer, call, status, cause)                                                  \
    do {                                                                                           \
        assert_string_equal(error_status_name(call), error_status_name(status));                   \
        assert_contains((peer)->error.message, cause);                                             \
    } while (0)

#endif
