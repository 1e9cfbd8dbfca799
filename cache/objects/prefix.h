/*
 * Finds the checkpoint whose token ids are the longest start of a prompt. A hash of each length
 * that may match picks the candidates, and their ids are then compared. Loop thread only, except
 * that a prompt never changes, and that any thread may create one.
 */
#ifndef CACHE_OBJECTS_PREFIX_H
#define CACHE_OBJECTS_PREFIX_H

#include "cache/objects/model.h"
#include "cache/objects/table.h"

/* Token ids, and the salt that a look-up must share. */
struct prompt {
    int64_t references;
    int64_t checkpoints; /* how many of the references are checkpoints */
    const char *salt;    /* "" for none */
    size_t count;
    int32_t ids[];
};

/* One reference. `ids` need not be aligned, and `salt` may be NULL. */
struct prompt *prompt_create(const void *ids, size_t count, const char *salt, struct error *error);
struct prompt *prompt_retain(struct prompt *tokens); /* takes NULL too, like the next */
void prompt_release(struct prompt *tokens);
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
