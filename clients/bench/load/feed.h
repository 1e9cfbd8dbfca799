/* Takes a caller's open sequences through the layers, and times and checks each pass. */
#ifndef CLIENTS_BENCH_LOAD_FEED_H
#define CLIENTS_BENCH_LOAD_FEED_H

#include "clients/bench/load/caller.h"

enum {
    FEED_BUSY_PAUSE_NS = 2000000,
    FEED_NOT_TIMED = -1
};

struct caller_id feed_id(const struct load *load, const struct conversation *conversation,
                         int32_t member);

bool feed_should_stop(const struct caller *caller);

/* A refused request changed nothing, so it is sent again after a pause, as an engine would. */
bool feed_try_again(struct caller *caller, recurd_status status, const struct error *error);

/* A prompt goes a chunk and a member at a time. Each wait began at `start_ns`. */
recurd_status feed_prompt(struct caller *caller, struct conversation *conversation, int32_t tokens,
                          int64_t start_ns, struct error *error);
recurd_status feed_step(struct caller *caller, struct conversation *conversation, int64_t start_ns,
                        struct error *error);

/* Has the verifier take in the prefix that a look-up found. */
recurd_status feed_catch_up(struct caller *caller, struct conversation *conversation,
                            struct error *error);

#endif
