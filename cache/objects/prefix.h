/*
 * Finds the checkpoint whose prompt is the longest start of another. Hashes pick the candidates,
 * and their ids, salts and contexts are then compared. Nothing here can fail. Loop thread only.
 *
 * An entry's anchor is the hash of its whole blocks of ids. A look-up goes back from the prompt's
 * last block, and tries single lengths only in a block at whose start some entry is anchored. Its
 * cost thus follows the number of the prompt's blocks, which it has hashed already, and not the
 * number of entries.
 */
#ifndef CACHE_OBJECTS_PREFIX_H
#define CACHE_OBJECTS_PREFIX_H

#include "cache/memory/table.h"
#include "cache/objects/model.h"
#include "cache/objects/prompt.h"

struct prefixes {
    struct table table;
    struct table anchors; /* one entry for each anchor */
    uint64_t seed;
    uint64_t hash_mask; /* all ones, unless a test forces collisions */
};

/* A checkpoint's place in the index. */
struct prefix_entry {
    struct table_link link;
    const struct model *model;
    const struct prompt *tokens; /* NULL while it is not in the index */
    int32_t tail;                /* how many of them follow its whole blocks */
    int32_t last_id;             /* of those, if there are any */

    struct table_link anchor_link;
    bool is_anchor;                     /* it stands in the table of anchors for the others */
    struct prefix_entry *next_anchored; /* a ring of those with the same anchor */
    struct prefix_entry *previous_anchored;
};

/* No other entry may have the same model and tokens. */
void prefixes_add(struct prefixes *prefixes, struct prefix_entry *entry, const struct model *model,
                  const struct prompt *tokens);
void prefixes_remove(struct prefixes *prefixes, struct prefix_entry *entry);

/* Among the entries of that model with at most `most` tokens. NULL if none matches. */
struct prefix_entry *prefixes_find(const struct prefixes *prefixes, const struct model *model,
                                   const struct prompt *prompt, size_t most);

/* The entry whose ids prefixes_find() would compare first, if any. It is only likely to match. */
struct prefix_entry *prefixes_guess(const struct prefixes *prefixes, const struct model *model,
                                    const struct prompt *prompt);

#endif
