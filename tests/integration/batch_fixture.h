/*
 * Enough sequences of one model that a GPU defers the writes of their steps. Each member has tokens
 * of its own for each layer, and takes them from wherever it stands.
 */
#ifndef TESTS_INTEGRATION_BATCH_FIXTURE_H
#define TESTS_INTEGRATION_BATCH_FIXTURE_H

#include "tests/support/route.h"
#include "tests/support/session.h"

enum {
    TROOP_LAYERS = 2,
    TROOP_LEAST_MEMBERS = 12,
    TROOP_MOST_MEMBERS = 128,
    TROOP_TOKENS = 48, /* of each member */
    TROOP_ROUTE_BYTES = 32 << 20
};

struct member {
    recurd_sequence *sequence; /* owned */
    int32_t position;
};

struct troop {
    struct session *session;
    struct op_shape shape;
    recurd_model *model;
    bool defers; /* is expected to */
    struct chunk histories[TROOP_LAYERS];
    struct member members[TROOP_MOST_MEMBERS];
    int32_t count;
};

/* The next few tokens of every member, packed for one layer. It must not be moved once filled. */
struct drill {
    struct chunk chunk;
    struct chunk_call call;
    recurd_sequence *sequences[TROOP_MOST_MEMBERS];
    int32_t cu_seqlens[TROOP_MOST_MEMBERS + 1];
    int32_t tokens; /* of each */
};

/* The layers have a convolution, and are as large as the daemon's device calls for. */
struct troop *troop_muster(struct session *session, bool deterministic);
void troop_dismiss(struct troop *troop);

/* Puts the sequence in a member's place. */
void troop_replace(struct member *member, recurd_sequence *sequence);

/* Opens every member by its id, as after a restart. */
void troop_reopen(struct troop *troop);

void drill_begin(struct drill *drill, const struct troop *troop, size_t layer, int32_t tokens);

/* Fetches the members' tokens again, from where they stand now. */
void drill_gather(struct drill *drill, const struct troop *troop);

/* Files the outputs with the members' own, and checks the kernel that the call reported. */
void drill_scatter(const struct drill *drill, struct troop *troop);

/* Every layer of every member, in one advance each. Not for the attached path. */
void troop_send(struct troop *troop, struct route *route, int32_t tokens, bool draft);

/* So many advances of one token. */
void troop_march(struct troop *troop, struct route *route, int32_t steps);

/* One member alone, inline. */
void troop_send_alone(struct troop *troop, int32_t index, int32_t tokens);

/* `sequence` holds the first `position` tokens of that member, whose outputs were right. */
void troop_verify_as(const struct troop *troop, int32_t index, recurd_sequence *sequence,
                     int32_t position);
void troop_verify(const struct troop *troop);

#endif
