#include "cache/objects/prefix.h"

#include "protocol/base/size.h"

#include <string.h>
#include <xxhash.h>

enum {
    BLOCK_TOKENS = 256,
    FEW_ANCHORED = 16
};

/* The hashes of a prompt's blocks, and of its spans, are summed, so they can be taken off again. */
struct hasher {
    const struct prompt *prompt;
    uint64_t seed;
    size_t blocks;
    uint64_t anchor; /* of that many blocks */
    size_t spans;
    uint64_t context; /* of that many spans */
};

static uint64_t hash_block(const struct hasher *hasher, size_t block)
{
    return XXH3_64bits(hasher->prompt->ids + block * BLOCK_TOKENS, BLOCK_TOKENS * sizeof(int32_t)) *
           (2 * XXH3_64bits_withSeed(&block, sizeof block, hasher->seed) + 1);
}

/* A span's end depends on where the prompt is cut off, so it is left out. */
static uint64_t hash_span(const struct hasher *hasher, size_t index)
{
    const struct context_span *span = &hasher->prompt->context.spans[index];
    return XXH3_64bits_withSeed(span->value, (size_t)span->value_bytes,
                                hasher->seed + (uint64_t)span->start);
}

static struct hasher hash_start(const struct prefixes *prefixes, const struct model *model,
                                const struct prompt *prompt, size_t length)
{
    const uint64_t seed =
        XXH3_64bits_withSeed(prompt->salt, strlen(prompt->salt), prefixes->seed + model->instance);
    struct hasher hasher = {prompt, seed, .anchor = seed};
    for (; hasher.blocks < length / BLOCK_TOKENS; hasher.blocks++)
        hasher.anchor += hash_block(&hasher, hasher.blocks);
    for (; hasher.spans < prompt->context.count; hasher.spans++)
        hasher.context += hash_span(&hasher, hasher.spans);
    return hasher;
}

/* Leaves the spans that start before `length`, which may only fall from call to call. */
static void cut_context(struct hasher *hasher, size_t length)
{
    const struct context_span *spans = hasher->prompt->context.spans;
    while (hasher->spans > 0 && spans[hasher->spans - 1].start >= (int64_t)length)
        hasher->context -= hash_span(hasher, --hasher->spans);
}

/* The hash of an entry with the whole blocks, `tail` more ids, and the spans that are left. */
static uint64_t hash_entry(const struct hasher *hasher, size_t tail)
{
    const int32_t *ids = hasher->prompt->ids + hasher->blocks * BLOCK_TOKENS;
    return XXH3_64bits(ids, tail * sizeof *ids) + hasher->anchor + hasher->context;
}

static void add_anchor(struct prefixes *prefixes, struct prefix_entry *entry, uint64_t anchor)
{
    struct table_link *link = table_first(&prefixes->anchors, anchor);
    struct prefix_entry *first = link ? TABLE_ENTRY(link, struct prefix_entry, anchor_link) : entry;
    entry->previous_anchored = first;
    entry->next_anchored = link ? first->next_anchored : entry;
    entry->next_anchored->previous_anchored = first->next_anchored = entry;
    entry->is_anchor = !link;
    if (entry->is_anchor)
        table_add(&prefixes->anchors, &entry->anchor_link, anchor);
}

void prefixes_add(struct prefixes *prefixes, struct prefix_entry *entry, const struct model *model,
                  const struct prompt *tokens)
{
    const struct hasher hasher = hash_start(prefixes, model, tokens, tokens->count);
    *entry = (struct prefix_entry){.model = model, .tokens = tokens};
    table_add(&prefixes->table, &entry->link,
              hash_entry(&hasher, tokens->count % BLOCK_TOKENS) & prefixes->hash_mask);
    add_anchor(prefixes, entry, hasher.anchor & prefixes->hash_mask);
}

void prefixes_remove(struct prefixes *prefixes, struct prefix_entry *entry)
{
    if (!entry->tokens)
        return;
    table_remove(&prefixes->table, &entry->link);
    entry->tokens = NULL;
    struct prefix_entry *heir = entry->next_anchored;
    heir->previous_anchored = entry->previous_anchored;
    heir->previous_anchored->next_anchored = heir;
    if (!entry->is_anchor)
        return;
    table_remove(&prefixes->anchors, &entry->anchor_link);
    heir->is_anchor = true;
    if (heir != entry)
        table_add(&prefixes->anchors, &heir->anchor_link, entry->anchor_link.hash);
}

/* Marks the lengths past the anchor that its entries have; or all, if there are many entries. */
static void mark_tails(const struct prefix_entry *first, bool tails[BLOCK_TOKENS])
{
    const struct prefix_entry *each = first;
    for (int count = 0; count < FEW_ANCHORED; count++) {
        tails[each->tokens->count % BLOCK_TOKENS] = true;
        if ((each = each->next_anchored) == first)
            return;
    }
    memset(tails, true, BLOCK_TOKENS * sizeof *tails);
}

/* The longest entry that ends in the block after the hasher's, with at most `most` tokens. */
static struct prefix_entry *find_in_block(const struct prefixes *prefixes,
                                          const struct model *model, struct hasher *hasher,
                                          size_t most)
{
    const size_t start = hasher->blocks * BLOCK_TOKENS;
    const size_t longest = size_min(most - start, BLOCK_TOKENS - 1);
    struct table_link *anchor =
        table_first(&prefixes->anchors, hasher->anchor & prefixes->hash_mask);
    if (!anchor)
        return NULL;
    bool tails[BLOCK_TOKENS] = {0};
    mark_tails(TABLE_ENTRY(anchor, struct prefix_entry, anchor_link), tails);
    for (size_t tail = longest + 1; tail-- > 0;) {
        if (!tails[tail])
            continue;
        cut_context(hasher, start + tail);
        const uint64_t hash = hash_entry(hasher, tail);
        struct table_link *link = table_first(&prefixes->table, hash & prefixes->hash_mask);
        for (; link; link = table_next(link)) {
            struct prefix_entry *entry = TABLE_ENTRY(link, struct prefix_entry, link);
            if (entry->model == model && entry->tokens->count == start + tail &&
                prompt_begins(hasher->prompt, entry->tokens))
                return entry;
        }
    }
    return NULL;
}

struct prefix_entry *prefixes_find(const struct prefixes *prefixes, const struct model *model,
                                   const struct prompt *prompt, size_t most)
{
    struct hasher hasher = hash_start(prefixes, model, prompt, most);
    for (;;) {
        struct prefix_entry *found = find_in_block(prefixes, model, &hasher, most);
        if (found || hasher.blocks == 0)
            return found;
        hasher.anchor -= hash_block(&hasher, --hasher.blocks);
    }
}
