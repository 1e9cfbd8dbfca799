/*
 * One caller of the daemon: a stream with sequences of its own, or one that serves conversations.
 *
 * A turn opens its sequences if need be, takes their tokens through every layer, and records how
 * long that took. A request that is refused as busy or expired is counted and sent again. After any
 * other failure the sequences are deleted, and begin anew at their next turn.
 */
#ifndef CLIENTS_BENCH_LOAD_CALLER_H
#define CLIENTS_BENCH_LOAD_CALLER_H

#include "clients/bench/load/kv.h"
#include "clients/bench/load/stats.h"

enum caller_role {
    CALLER_DECODES,
    CALLER_PREFILLS,
    CALLER_CONVERSES
};

/* Set the first two fields, and clear the rest. A caller needs closing after a failure too. */
struct caller {
    const struct load *load;
    enum caller_role role;
    struct connection connection;
    struct kv kv;
    struct conversation own; /* a stream's sequences, which advance together */

    char *fetched;          /* outputs to verify, in host memory */
    struct accuracy recent; /* too few to judge yet: one token's outputs may be all but zero */
    struct accuracy judged;
    bool is_wrong; /* outputs were not what float64 gives */

    /* These are set for the measurement, after the warm-up. */
    struct stats *stats;
    const atomic_bool *is_over;
    bool is_background; /* it drops its chunk when the measurement is over */
};

recurd_status caller_open(struct caller *caller, struct session *session, const char *url,
                          struct error *error);

/* With `clean_up`, the caller's sequences are deleted through the session's own client. */
void caller_close(struct caller *caller, bool clean_up);

/* Takes a stream through its prompt and its first turns. */
recurd_status caller_warm_up(struct caller *caller, struct error *error);

recurd_status caller_take_turn(struct caller *caller, const struct turn *turn, struct error *error);

#endif
