#include "cache/ops/attaching.h"

#include "cache/engine/residency.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

enum {
    KEY_WORDS = 2
};

struct attachment_name {
    uint64_t key[KEY_WORDS];
    XXH128_canonical_t hash;
};

_Static_assert(sizeof(struct attachment_name) == sizeof(struct page_name), "one is the other");

/* The latest that are pages; or NULL. */
static const struct attachments *find_earlier(const struct sequence *sequence)
{
    const struct checkpoint *each = CHECKPOINT_LATEST(sequence);
    while (each && !each->snapshot->attached)
        each = CHECKPOINT_PREVIOUS(each);
    return each ? &each->snapshot->attachments : NULL;
}

/* Attachments usually keep their order, so the search starts at the same place. */
static recurd_status choose_key(const struct attachments *earlier, const char *name, size_t place,
                                uint64_t key[KEY_WORDS], struct error *error)
{
    for (size_t i = 0; earlier && i < earlier->count; i++) {
        const size_t other = (place + i) % earlier->count;
        if (earlier->entries[other].bytes > 0 && strcmp(earlier->entries[other].name, name) == 0) {
            memcpy(key, &earlier->pages[other], KEY_WORDS * sizeof *key);
            return RECURD_OK;
        }
    }
    return cache_draw_bits(&key[0], error) ? error->status : cache_draw_bits(&key[1], error);
}

static recurd_status hash_attachments(struct cache_op *op, struct error *error)
{
    (void)error;
    const struct attachments *given = &op->args.attachments;
    const char *data = op->args.data;
    struct attachment_name *names = op->attachment_names;
    data += op->args.positions ? op->sequence->model->slot_bytes : 0;
    for (size_t i = 0; i < given->count; data += given->entries[i++].bytes)
        if (given->entries[i].bytes > 0)
            XXH128_canonicalFromHash(
                &names[i].hash,
                XXH3_128bits_withSeed(data, given->entries[i].bytes, names[i].key[0]));
    return RECURD_OK;
}

recurd_status attaching_name(struct cache_op *op)
{
    struct attachments *given = &op->args.attachments;
    const size_t least = op->cache->config.paged_bytes;
    if (least == 0 || given->count == 0 || given->bytes / given->count < least)
        return RECURD_OK;
    struct attachment_name *names = op->attachment_names = calloc(given->count, sizeof *names);
    if (!names)
        return error_set(&op->error, RECURD_NO_MEMORY, "no memory for the attachments");
    const struct attachments *earlier = find_earlier(op->sequence);
    for (size_t i = 0; i < given->count; i++)
        if (given->entries[i].bytes > 0 &&
            choose_key(earlier, given->entries[i].name, i, names[i].key, &op->error))
            return op->error.status;
    given->pages = op->attachment_names;
    return cache_op_call(op, (struct thread_call){IO_THREAD_PART, hash_attachments});
}

recurd_status attaching_fill(struct cache_op *op, struct snapshot *state, const char *data)
{
    for (; op->args.attachments.pages && op->cursor < state->attachments.count; op->cursor++) {
        struct snapshot *page = state->attached[op->cursor];
        const char *from = data + state->attachments.entries[op->cursor].offset;
        const recurd_status status = page ? residency_fill_page(op, page, from, false) : RECURD_OK;
        if (status)
            return status;
        if (page)
            page_publish(op->cache, page);
    }
    return RECURD_OK;
}
