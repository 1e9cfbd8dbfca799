/*
 * What librecurd's files share. A public function takes the client's lock with client_enter(),
 * asks the daemon with client_ask() or pipelines with client_send() and client_settle(), and
 * returns through client_leave(), which records a failure for recurd_last_error(). A time-out or a
 * broken connection leaves a request's outcome unknown, and the next call connects anew.
 *
 * Unless it says otherwise, a function here expects the lock to be held.
 */
#ifndef CLIENTS_C_CLIENT_H
#define CLIENTS_C_CLIENT_H

#include "clients/c/connection/credentials.h"
#include "clients/c/connection/link.h"
#include "clients/c/connection/tether.h"
#include "clients/c/sized.h"
#include "protocol/ops/op.h"
#include "protocol/wire/command.h"

#include <pthread.h>
#include <recurd/recurd.h>
#include <sys/queue.h>

/* Takes a reply's body, which lasts until it returns. A failure of its own fills `error`. */
typedef recurd_status client_reply_fn(void *context, const void *body, struct error *error);

/* A decoded reply. It is all zero if there is none. */
struct reply {
    const void *body; /* the command's reply struct; NULL if a failure came without one */
    struct wire_document *document;
    struct link_message message;
};

/* A request in flight. */
struct pending {
    TAILQ_ENTRY(pending) link;
    struct link_exchange *exchange; /* NULL once it has been settled */
    enum command command;
    size_t bytes;
    client_reply_fn *on_reply; /* if NULL, `reply` receives the reply instead */
    void *context;
    struct reply *reply;
    struct error error; /* the outcome, once it has been settled */
};

/* What a module above this one keeps with a client. It is the first member of that module's struct.
 */
struct client_extension {
    void (*destroy)(struct client_extension *extension);
};

struct recurd_client {
    pthread_mutex_t lock;
    int64_t references; /* the user's, and one for each handle */
    struct address address;
    struct credentials credentials;
    _Atomic int64_t timeout_ms; /* a transfer reads it without the lock */
    int64_t deadline_ms;        /* of advances; 0 is none */
    struct link *link;          /* may be NULL */
    struct hello_reply limits;
    struct reply reply; /* to the latest client_ask() */
    TAILQ_HEAD(, pending) in_flight;
    int64_t in_flight_count;
    size_t in_flight_bytes;
    uint64_t calls;        /* numbers them */
    uint64_t parcels;      /* likewise */
    struct tether *tether; /* for new buffers; may be NULL */
    LIST_HEAD(, recurd_buffer) buffers;
    struct client_extension *staging; /* NULL until pages move, like the next two */
    struct client_extension *host_tier;
    struct client_extension *_Atomic workers;
};

struct recurd_model {
    recurd_client *client;
    int64_t references;
    char *name;
    char *revision;
    bool deterministic;
    size_t layer_count;
    struct op_shape layers[];
};

/*
 * What a handle knows of one layer. A change is counted as soon as it is sent, so that the next can
 * follow at once. Each claim is chained to this handle's previous change, so the daemon refuses
 * whatever was sent behind a change that it did not apply.
 */
struct cursor {
    int64_t position; /* as the daemon last reported it, like the next two */
    int64_t changes;
    int32_t drafted;

    int64_t first_changes; /* where the handle began; the changes after that are its own */
    int64_t confirmed;     /* how far the daemon has confirmed those */
    int64_t next_changes;  /* what the next request follows */
    int64_t doubted;       /* how far requests of unknown outcome may have taken the layer */

    /* Calls made before the latest rewind of `next_changes` must not undo what came after it. */
    uint64_t rewound_at_call;
    int64_t rewound_to;
};

struct recurd_sequence {
    recurd_model *model;
    int64_t references;
    char *id;
    uint64_t epoch;
    uint64_t tag; /* random, and new after each refresh, so that no other writer has it */
    char tier[16];
    recurd_attachment *holder; /* through which this handle has its lease, or NULL */
    struct cursor layers[];
};

/* Records `error` as this thread's last, and returns its status. It needs no lock. */
recurd_status client_fail(const struct error *error);
recurd_status client_refuse_null(void);

recurd_status client_check_flags(uint32_t flags, uint32_t known, struct error *error);

static inline bool client_outcome_is_unknown(recurd_status status)
{
    return status == RECURD_TIMEOUT || status == RECURD_DISCONNECTED;
}

static inline bool client_daemon_is_gone(recurd_status status)
{
    return client_outcome_is_unknown(status) || status == RECURD_UNAVAILABLE;
}

/* A client with one reference, which connects at its first request. NULL if there is no memory. */
recurd_client *client_create(const struct address *address, const struct credentials *credentials);

/* Fails, having recorded why, for a NULL client and in a forked child. */
recurd_status client_enter(recurd_client *client);

/* Unlocks, records a failure, and frees the client if nothing refers to it. Returns `status`. */
recurd_status client_leave(recurd_client *client, recurd_status status, const struct error *error);

/* Connects anew if the connection has broken. The limits may change. */
recurd_status client_ensure_link(recurd_client *client, struct error *error);

/* Settles the requests in flight, and closes the connection. */
void client_disconnect(recurd_client *client);

/* Sends once the daemon's limits allow. A failure is in `pending->error`, and settles it. */
recurd_status client_send(recurd_client *client, struct pending *pending, const void *body);

/* Waits for the reply and hands it over, unless that has happened. Returns the outcome. */
recurd_status client_settle(recurd_client *client, struct pending *pending);
void client_settle_all(recurd_client *client);

/*
 * One request, from start to finish. Returns the reply's body, which lasts until the next
 * client_ask() or client_leave(); or NULL after a failure, whose body may be in `client->reply`.
 */
const void *client_ask(recurd_client *client, enum command command, const void *body,
                       struct error *error);

/* Makes the latest reply the caller's, so that it can be read without the lock. */
struct reply client_keep_reply(recurd_client *client);
void reply_free(struct reply reply);

/* client_ask() as a whole public call, which takes the lock itself. `kept` may be NULL. */
recurd_status client_run(recurd_client *client, enum command command, const void *body,
                         struct reply *kept);

void model_drop(recurd_model *model);
recurd_status model_check_index(const recurd_model *model, size_t layer, struct error *error);

static inline recurd_client *sequence_client(const recurd_sequence *sequence)
{
    return sequence ? sequence->model->client : NULL;
}

/* A handle that has heard nothing yet. */
recurd_status sequence_create(recurd_model *model, const char *id, recurd_sequence **sequence,
                              struct error *error);
recurd_status sequence_open(recurd_sequence *sequence, uint32_t flags, struct error *error);
void sequence_drop(recurd_sequence *sequence);

/*
 * RECURD_STALE unless another change may be sent behind those in flight. A chain cannot tell the
 * request in flight from an earlier one of this handle's with the same count, so where such a one
 * may have been applied, this first waits for the replies.
 */
recurd_status sequence_check_chain(recurd_sequence *sequence, size_t layer, struct error *error);

/* RECURD_STALE after a failed call that has not been waited for. Nothing may be in flight. */
recurd_status sequence_check_settled(const recurd_sequence *sequence, struct error *error);

/* The claim for the next change to a layer. */
struct claim sequence_claim(const recurd_sequence *sequence, size_t layer);

/* Starts afresh from where the daemon says that every layer stands. Nothing may be in flight. */
recurd_status sequence_adopt(recurd_sequence *sequence, const struct wire_list *standings,
                             struct error *error);

/* The same with the epoch, and the tier, which may be NULL. */
recurd_status sequence_begin_epoch(recurd_sequence *sequence, uint64_t epoch,
                                   const struct wire_list *standings, const char *tier,
                                   struct error *error);

/* Notes where the daemon says that a layer stands. Replies may be read in any order. */
void sequence_hear(recurd_sequence *sequence, size_t layer, const struct standing *standing);

/* Calls on a whole sequence */

/* The claim on every layer at once. Nothing may be in flight. */
struct claim sequence_claim_whole(const recurd_sequence *sequence);

/* Makes that claim once the sequence is at rest. A lease's holder gives its tether too. */
recurd_status sequence_hold(recurd_sequence *sequence, void *stream, struct claim *claim,
                            uint64_t *tether, struct error *error);

/* Notes that every layer is at this position, which a lease's holder learns only this way. */
void sequence_hear_position(recurd_sequence *sequence, int64_t position);

/* Like client_run(), but first fills in `id` and `epoch`, and waits for the requests in flight. */
recurd_status sequence_run(recurd_sequence *sequence, enum command command, const void *body,
                           const char **id, uint64_t *epoch, struct reply *kept);

recurd_status sequence_read_position(const int64_t *given, struct wire_optional *position,
                                     struct error *error);

#endif
