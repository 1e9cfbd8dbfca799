/* One caller of the daemon: a stream with sequences of its own, or one that serves conversations.
 */
#ifndef CLIENTS_BENCH_LOAD_CALLER_H
#define CLIENTS_BENCH_LOAD_CALLER_H

#include "clients/bench/harness/connection.h"
#include "clients/bench/load/agenda.h"
#include "clients/bench/load/stats.h"

enum caller_role {
    CALLER_DECODES,
    CALLER_PREFILLS,
    CALLER_CONVERSES
};

struct caller {
    enum caller_role role;
    struct connection connection;
    struct verdict verdict;
    char *fetched; /* outputs to check, in host memory */
    bool is_wrong; /* they were not what float64 gives */

    struct conversation own; /* a stream's sequences, which advance together */
    int32_t count;
    recurd_sequence **handles;
    int32_t *slots;

    /* Set these for the measurement. */
    struct stage_stats *stats;
    const atomic_bool *is_over;
    bool is_background; /* it drops its chunk when the measurement is over */
};

struct caller_id {
    char text[VISIT_NAME_BYTES + 40];
};

static inline const struct load *caller_load(const struct caller *caller)
{
    return caller->connection.inputs->load;
}

/* A caller starts as all zero, and needs closing after a failure too. */
recurd_status caller_open(struct caller *caller, struct inputs *inputs, const char *url,
                          enum caller_role role, struct error *error);

/* Deletes its sequences through `client`, or leaves them if that is NULL. */
void caller_close(struct caller *caller, recurd_client *client);

/* Takes a stream through its prompt and its first turns. */
recurd_status caller_warm_up(struct caller *caller, struct error *error);

/*
 * Takes a turn. After a failure, a conversation is deleted and begins anew at its next turn, and so
 * do a stream's sequences.
 */
recurd_status caller_take_turn(struct caller *caller, const struct turn *turn, struct error *error);

/* Deletes `count` sequences, and returns false if the daemon has stopped answering. */
bool caller_delete(recurd_client *client, const struct load *load,
                   struct conversation *conversation, int32_t count);

#endif
