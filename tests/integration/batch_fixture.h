/*
 * Enough sequences of one model that a GPU defers the writes of their steps. Each member has tokens
 * of its own for each layer, and takes them from wherever it stands.
 */
#ifndef TESTS_INTEGRATION_BATCH_FIXTURE_H
#define TESTS_INTEGRATION_BATCH_FIXTURE_H

#include "tests/support/route.h"
#include "tests/support/session.h"

enum {
    BATCH_LAYERS = 2,
    BATCH_LEAST_MEMBERS = 12,
    BATCH_MOST_MEMBERS = 128,
    BATCH_TOKENS = 48, /* of each member */
    BATCH_ROUTE_BYTES = 32 << 20
};

struct member {
    recurd_sequence *sequence; /* owned */
    int32_t position;
};

struct batch_fixture {
    struct session *session;
    struct op_shape shape;
    recurd_model *model;
    bool defers; /* is expected to */
    struct chunk histories[BATCH_LAYERS];
    struct member members[BATCH_MOST_MEMBERS];
    int32_t count;
};

/* The next few tokens of every member, packed for one layer. It must not be moved once filled. */
struct drill {
    struct chunk chunk;
    struct chunk_call call;
    recurd_sequence *sequences[BATCH_MOST_MEMBERS];
    int32_t cu_seqlens[BATCH_MOST_MEMBERS + 1];
    int32_t tokens; /* of each */
};

/* The layers have a convolution, and are as large as the daemon's device calls for. */
struct batch_fixture *batch_open(struct session *session, bool deterministic);
void batch_close(struct batch_fixture *batch);

/* Puts the sequence in a member's place. */
void batch_replace(struct member *member, recurd_sequence *sequence);

/* Opens every member by its id, as after a restart. */
void batch_reopen(struct batch_fixture *batch);

void drill_begin(struct drill *drill, const struct batch_fixture *batch, size_t layer,
                 int32_t tokens);

/* Fetches the members' tokens again, from where they stand now. */
void drill_gather(struct drill *drill, const struct batch_fixture *batch);

/* Files the outputs with the members' own, and checks the kernel that the call reported. */
void drill_scatter(const struct drill *drill, struct batch_fixture *batch);

/* Every layer of every member, in one advance each. Not for the attached path. */
void batch_send(struct batch_fixture *batch, struct route *route, int32_t tokens, bool draft);

/* So many advances of one token. */
void batch_advance(struct batch_fixture *batch, struct route *route, int32_t steps);

/* One member alone, inline. */
void batch_send_alone(struct batch_fixture *batch, int32_t index, int32_t tokens);

/* `sequence` holds the first `position` tokens of that member, whose outputs were right. */
void batch_verify_as(const struct batch_fixture *batch, int32_t index, recurd_sequence *sequence,
                     int32_t position);
void batch_verify(const struct batch_fixture *batch);

#endif
