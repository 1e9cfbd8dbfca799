/*
 * The plain model: a sequence is the tokens that it was sent. A layer's state is a pattern that
 * follows from those up to its position, so any state can be checked against the history alone.
 */
#ifndef TESTS_SIM_PLAIN_H
#define TESTS_SIM_PLAIN_H

#include "cache/objects/model.h"
#include "cache/objects/prompt.h"
#include "tests/sim/rng.h"

enum {
    PLAIN_LAYERS = 3,
    PLAIN_MAX_TOKENS = 96,
    PLAIN_CONTEXT_START = 5
};

struct history {
    int32_t salt; /* 1 is a salt, and 2 a context. Each changes the states that it covers. */
    int64_t count;
    int32_t tokens[PLAIN_MAX_TOKENS];
};

/* `size` scales its slots, which take about 6 KiB for 1. */
struct model *plain_create_model(const char *tenant, const char *name, int32_t size);

/* Makes up tokens as far as `count`, from so few that histories often begin alike. */
void plain_extend(struct history *history, int64_t count, struct rng *rng);

/* Its first `count` tokens, with one reference. */
struct prompt *plain_prompt(const struct history *history, int64_t count);

/* The pattern for a position, and a `use` such as a layer's number. At position 0 it is all zero.
 */
void plain_fill(const struct history *history, int64_t position, int32_t use, void *to,
                size_t bytes);
bool plain_matches(const struct history *history, int64_t position, int32_t use, const void *data,
                   size_t bytes);

/* The same for a layer of a slot, with the position that kernels keep there. */
void plain_fill_layer(const struct history *history, int64_t position, const struct model *model,
                      int32_t layer, char *slot);
bool plain_layer_matches(const struct history *history, int64_t position, const struct model *model,
                         int32_t layer, const char *slot);

/*
 * A stand-in for deferred writes: a ring holds bits in which its block is wrong. On the device, a
 * layer must be folded before it is looked at, and may be deferred once it has been filled.
 */
enum {
    PLAIN_RING_BYTES = 200
};
void plain_fold(size_t block_bytes, void *block, void *ring);
void plain_fold_layer(const struct model *model, int32_t layer, char *slot);
void plain_defer_layer(const struct model *model, int32_t layer, char *slot, int64_t position);

#endif
