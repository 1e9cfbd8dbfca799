#include "cache/objects/prefix.h"

#include "protocol/base/size.h"

#include <string.h>
#include <xxhash.h>

enum {
    BLOCK_TOKENS = PROMPT_BLOCK_TOKENS,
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
    return hasher->prompt->run->hashes[block] *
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
    *entry = (struct prefix_entry){
        .model = model, .tokens = tokens, .tail = (int32_t)(tokens->count % BLOCK_TOKENS)};
    if (entry->tail > 0)
        entry->last_id = tokens->ids[tokens->count - 1];
    table_add(&prefixes->table, &entry->link,
              hash_entry(&hasher, (size_t)entry->tail) & prefixes->hash_mask);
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

/*
 * Marks the lengths past the anchor at which an entry ends with the prompt's id; or all, if there
 * are many entries. Returns whether it has marked any.
 */
static bool mark_tails(const struct prefix_entry *first, const int32_t *ids, size_t longest,
                       bool tails[BLOCK_TOKENS])
{
    const struct prefix_entry *each = first;
    bool any = false;
    for (int count = 0; count < FEW_ANCHORED; count++) {
        const size_t tail = (size_t)each->tail;
        if (tail == 0 || (tail <= longest && ids[tail - 1] == each->last_id))
            any = tails[tail] = true;
        if ((each = each->next_anchored) == first)
            return any;
    }
    memset(tails, true, BLOCK_TOKENS * sizeof *tails);
    return true;
}

/* The longest entry that ends in the block after the hasher's, with at most `most` tokens. */
static struct prefix_entry *find_in_block(const struct prefixes *prefixes,
                                          const struct model *model, struct hasher *hasher,
                                          size_t most, bool compares)
{
    const size_t start = hasher->blocks * BLOCK_TOKENS;
    const size_t longest = size_min(most - start, BLOCK_TOKENS - 1);
    struct table_link *anchor =
        table_first(&prefixes->anchors, hasher->anchor & prefixes->hash_mask);
    if (!anchor)
        return NULL;
    bool tails[BLOCK_TOKENS] = {0};
    if (!mark_tails(TABLE_ENTRY(anchor, struct prefix_entry, anchor_link),
                    hasher->prompt->ids + start, longest, tails))
        return NULL;
    for (size_t tail = longest + 1; tail-- > 0;) {
        if (!tails[tail])
            continue;
        cut_context(hasher, start + tail);
        const uint64_t hash = hash_entry(hasher, tail);
        struct table_link *link = table_first(&prefixes->table, hash & prefixes->hash_mask);
        for (; link; link = table_next(link)) {
            struct prefix_entry *entry = TABLE_ENTRY(link, struct prefix_entry, link);
            if (entry->model == model && entry->tokens->count == start + tail &&
                (!compares || prompt_begins(hasher->prompt, entry->tokens)))
                return entry;
        }
    }
    return NULL;
}

static struct prefix_entry *search(const struct prefixes *prefixes, const struct model *model,
                                   const struct prompt *prompt, size_t most, bool compares)
{
    struct hasher hasher = hash_start(prefixes, model, prompt, most);
    for (;;) {
        struct prefix_entry *found = find_in_block(prefixes, model, &hasher, most, compares);
        if (found || hasher.blocks == 0)
            return found;
        hasher.anchor -= hash_block(&hasher, --hasher.blocks);
    }
}

struct prefix_entry *prefixes_find(const struct prefixes *prefixes, const struct model *model,
                                   const struct prompt *prompt, size_t most)
{
    return search(prefixes, model, prompt, most, true);
}

struct prefix_entry *prefixes_guess(const struct prefixes *prefixes, const struct model *model,
                                    const struct prompt *prompt)
{
    return search(prefixes, model, prompt, prompt->count, false);
}
