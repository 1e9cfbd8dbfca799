/*
 * Finds the checkpoint whose token ids are the longest start of a prompt. A hash of each length
 * that may match picks the candidates, and their ids are then compared. Loop thread only, except
 * that a prompt never changes, and that any thread may create one.
 * Only creating a prompt can fail, for lack of memory.
 */
#ifndef CACHE_OBJECTS_PREFIX_H
#define CACHE_OBJECTS_PREFIX_H

#include "cache/objects/model.h"
#include "cache/objects/table.h"

/* Token ids that prompts share. It grows only at its end, so what a prompt sees never changes. */
struct token_run {
    int64_t references;
    int64_t checkpoints; /* whose prompts lie in it; while there are any, the ledger counts it */
    size_t count;
    size_t capacity;
    int32_t ids[];
};

/* Token ids, and the salt that a look-up must share. */
struct prompt {
    int64_t references;
    struct token_run *run;
    const int32_t *ids; /* the first `count` of the run */
    size_t count;
    char salt[]; /* "" for none */
};

/* One reference. `ids` need not be aligned, and `salt` may be NULL. */
struct prompt *prompt_create(const void *ids, size_t count, const char *salt, struct error *error);
struct prompt *prompt_retain(struct prompt *tokens); /* takes NULL too, like the next */
void prompt_release(struct prompt *tokens);

/*
 * A reference to a prompt that equals `tokens`. If `earlier` is its start, the two share their ids,
 * so the turns of a conversation take room in proportion to its length. `earlier` may be NULL.
 */
struct prompt *prompt_share(struct prompt *tokens, const struct prompt *earlier);

bool prompt_equal(const struct prompt *a, const struct prompt *b);

enum {
    PREFIX_LENGTH_CLASSES = 1 << 14
};

struct prefixes {
    struct table table;
    uint64_t seed;
    uint64_t hash_mask;                      /* all ones, unless a test forces collisions */
    uint32_t lengths[PREFIX_LENGTH_CLASSES]; /* how many entries have each length, modulo this */
};

/* A checkpoint's place in the index. */
struct prefix_entry {
    struct table_link link;
    const struct model *model;
    const struct prompt *tokens; /* NULL while it is not in the index */
};

/* No other entry may have the same model and tokens. */
void prefixes_add(struct prefixes *prefixes, struct prefix_entry *entry, const struct model *model,
                  const struct prompt *tokens);
void prefixes_remove(struct prefixes *prefixes, struct prefix_entry *entry);

/* NULL if no entry of that model and salt matches. */
struct prefix_entry *prefixes_find(const struct prefixes *prefixes, const struct model *model,
                                   const struct prompt *prompt);

#endif
