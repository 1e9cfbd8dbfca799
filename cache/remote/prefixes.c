/*
 * Published checkpoints. They have no owner: whoever computes one computes the same.
 *
 * Each start of a prompt has a folder, named by its hash. A prefix has a head in its own folder. It
 * also leaves a mark in the folder of each length that arises by clearing the lowest bits of its
 * own. A look-up adds one bit at a time to a length, from the highest down, and goes on only from
 * folders that have a mark. Prefixes that part from the prompt at one place share all such folders,
 * so their number costs nothing.
 *
 * Format 1 kept all prefixes of a model and salt as files in one folder, which is listed whole.
 */
#include "cache/remote/head.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <xxhash.h>

#define ROOT "prefixes/"
#define MARK "longer"

enum {
    LEVEL_BYTES = LABEL_DIGITS + 1 /* of a key: the tenant, the model and the salt each take one */
};

static const char *salt_of(const struct store_prefix *prefix)
{
    return prefix->salt ? prefix->salt : "";
}

/* The spans' hashes are added up, so their order does not matter. */
static struct key key_of(const struct store_prefix *prefix, size_t count, const char *name)
{
    struct {
        XXH128_hash_t revision, tokens, context;
    } parts = {XXH3_128bits(prefix->model.revision, strlen(prefix->model.revision)),
               XXH3_128bits(prefix->tokens, count * sizeof(int32_t))};
    for (size_t i = 0; i < prefix->context.count; i++) {
        const struct context_span cut = context_span_cut(prefix->context.spans[i], (int64_t)count);
        const XXH128_hash_t hash =
            cut.start < cut.end ? XXH3_128bits(&cut, sizeof cut) : (XXH128_hash_t){0};
        parts.context.low64 += hash.low64;
        parts.context.high64 += hash.high64;
    }
    struct key key;
    snprintf(key.text, sizeof key.text, ROOT "%s/%s/%s/%zu-%s/%s",
             label_of_text(prefix->tenant).text, label_of_text(prefix->model.name).text,
             label_of_text(salt_of(prefix)).text, count, label_of_bytes(&parts, sizeof parts).text,
             name);
    return key;
}

static void add_key(struct s3_batch *batch, const struct store_prefix *prefix, size_t count,
                    const char *name)
{
    memcpy(batch->items[batch->count++].key, key_of(prefix, count, name).text, S3_KEY_BYTES);
}

static bool is_head(const char *key)
{
    return strcmp(strrchr(key, '/'), "/head") == 0;
}

static bool is_mark(const char *key)
{
    return strcmp(strrchr(key, '/'), "/" MARK) == 0;
}

bool store_prefix_is_flat(const char *key)
{
    return strrchr(key, '/') - key == (ptrdiff_t)strlen(ROOT) + LABEL_DIGITS;
}

bool store_prefix_matches(const char *key, const struct cache_filter *filter)
{
    const char *const wanted[] = {filter->tenant, filter->model, filter->salt};
    const size_t levels = sizeof wanted / sizeof *wanted;
    bool matches = !filter->id_prefix && strncmp(key, ROOT, strlen(ROOT)) == 0 &&
                   strlen(key) > strlen(ROOT) + levels * LEVEL_BYTES;
    for (size_t i = 0; matches && i < levels; i++)
        matches = !wanted[i] || strncmp(key + strlen(ROOT) + i * LEVEL_BYTES,
                                        label_of_text(wanted[i]).text, LABEL_DIGITS) == 0;
    return matches;
}

/* Publishing */

/* They are written after the head, so none expires before it. */
static recurd_status leave_marks(struct store *store, const struct store_prefix *prefix,
                                 struct error *error)
{
    for (size_t count = prefix->token_count & (prefix->token_count - 1); count > 0;) {
        struct s3_batch marks = {0};
        for (; count > 0 && marks.count < S3_BATCH_ITEMS; count &= count - 1)
            add_key(&marks, prefix, count, MARK);
        if (s3_put_each(store->s3, &marks, MARK, error))
            return error->status;
    }
    return RECURD_OK;
}

/* The names of pages cover all that went into a checkpoint, and the layout of their bytes. */
static bool is_published(const struct stored_json *head, const struct store_state *state)
{
    const json_t *pages = json_object_get(head->fields, "pages");
    struct stat info;
    bool is_same = state->page_count > 0 && json_array_size(pages) == state->page_count &&
                   fstat(state->file, &info) == 0 &&
                   info.st_size == json_integer_value(json_object_get(head->fields, "bytes"));
    for (size_t i = 0; is_same && i < state->page_count; i++) {
        const char *name = json_string_value(json_array_get(json_array_get(pages, i), 0));
        is_same = name && strcmp(name, state->pages[i].name) == 0;
    }
    return is_same;
}

/* After a conflict, another daemon has published or erased it just now, and may count as later. */
recurd_status store_publish(struct store *store, const struct store_prefix *prefix,
                            const struct store_state *state, struct error *error)
{
    struct stored_json head = {0};
    memcpy(head.key, key_of(prefix, prefix->token_count, "head").text, sizeof head.key);
    recurd_status status = stored_json_read(store->s3, &head, error);
    if (!status && !is_published(&head, state))
        status = head_replace(store, &head, json_object(), state, error);
    stored_json_free(&head);
    return status && status != RECURD_CONFLICT ? status : leave_marks(store, prefix, error);
}

recurd_status store_unpublish(struct store *store, const char *key, int64_t *removed,
                              struct error *error)
{
    struct stored_json head = {0};
    if (!is_head(key) && !is_mark(key) && !store_prefix_is_flat(key))
        return RECURD_OK;
    snprintf(head.key, sizeof head.key, "%s", key);
    recurd_status status = is_head(key) ? stored_json_read(store->s3, &head, error) : RECURD_OK;
    if (status == RECURD_DAMAGED)
        stored_json_free(&head);
    if (!status || status == RECURD_DAMAGED)
        status = head.fields ? head_delete(store, &head, NULL, error)
                             : s3_delete(store->s3, key, NULL, error);
    *removed += !status && (head.fields || store_prefix_is_flat(key));
    stored_json_free(&head);
    return status;
}

/* Looking up */

struct search {
    struct store *store;
    const struct store_prefix *prefix;
    size_t least; /* a match must have more tokens than this */
    struct store_match *match;
};

static void note_match(struct search *search, size_t count, const char *key, int64_t bytes)
{
    if (count <= search->least)
        return;
    search->least = count;
    *search->match = (struct store_match){count, bytes};
    snprintf(search->match->key, sizeof search->match->key, "%s", key);
}

/* The folders of one batch. */
struct probes {
    struct search *search;
    size_t counts[S3_BATCH_ITEMS];
    bool leads_on[S3_BATCH_ITEMS];
};

static recurd_status note_folder(void *context, const struct s3_entry *entry, struct error *error)
{
    (void)error;
    struct probes *probes = context;
    if (is_head(entry->key))
        note_match(probes->search, probes->counts[entry->item], entry->key, 0);
    probes->leads_on[entry->item] |= is_mark(entry->key);
    return RECURD_OK;
}

static size_t lowest_bit(size_t count)
{
    return count & -count;
}

/* Tries the lengths that add to `base` one bit, of `bit` or less. */
/* NOLINTNEXTLINE(misc-no-recursion): each level has a lower bit */
static recurd_status search_from(struct search *search, size_t base, size_t bit,
                                 struct error *error)
{
    while (bit > 0 && base + 2 * bit - 1 > search->least) {
        struct s3_batch folders = {0};
        struct probes probes = {search};
        for (; bit > 0 && base + 2 * bit - 1 > search->least && folders.count < S3_BATCH_ITEMS;
             bit /= 2) {
            if (base + bit > search->prefix->token_count)
                continue;
            probes.counts[folders.count] = base + bit;
            add_key(&folders, search->prefix, base + bit, "");
        }
        if (s3_list_each(search->store->s3, &folders, note_folder, &probes, error))
            return error->status;
        for (size_t i = 0; i < folders.count; i++)
            if (probes.leads_on[i] &&
                search_from(search, probes.counts[i], lowest_bit(probes.counts[i]) / 2, error))
                return error->status;
    }
    return RECURD_OK;
}

/* A file of format 1 is named LENGTH-HASH.safetensors, and has no context. */
static recurd_status note_flat(void *context, const struct s3_entry *entry, struct error *error)
{
    (void)error;
    struct search *search = context;
    const struct store_prefix *prefix = search->prefix;
    char *hash = NULL;
    const size_t count = strtoull(strrchr(entry->key, '/') + 1, &hash, 10);
    if (count > search->least && count <= prefix->token_count && *hash == '-' &&
        (prefix->context.count == 0 || prefix->context.spans[0].start >= (int64_t)count) &&
        strncmp(hash + 1, label_of_bytes(prefix->tokens, count * sizeof(int32_t)).text,
                LABEL_DIGITS) == 0)
        note_match(search, count, entry->key, entry->bytes);
    return RECURD_OK;
}

recurd_status store_match(struct store *store, const struct store_prefix *prefix, size_t least,
                          struct store_match *match, struct error *error)
{
    const struct label parts[] = {label_of_text(prefix->tenant), label_of_text(prefix->model.name),
                                  label_of_text(prefix->model.revision),
                                  label_of_text(salt_of(prefix))};
    char flat[S3_KEY_BYTES];
    snprintf(flat, sizeof flat, ROOT "%s/", label_of_bytes(parts, sizeof parts).text);
    struct search search = {store, prefix, least, match};
    *match = (struct store_match){0};
    if (search_from(&search, 0, (size_t)1 << 31, error))
        return error->status;
    return s3_list(store->s3, flat, note_flat, &search, error);
}

recurd_status store_fetch(struct store *store, const struct store_match *match,
                          struct store_state *state, struct error *error)
{
    if (store_prefix_is_flat(match->key))
        return s3_download(store->s3, match->key, state->file, match->bytes, error)
                   ? error->status
                   : store_sync_download(state->file, match->bytes, error);
    struct stored_json head = {0};
    memcpy(head.key, match->key, sizeof head.key);
    recurd_status status = stored_json_read(store->s3, &head, error);
    if (!status)
        status = head.fields ? head_download(store, &head, state, error)
                             : error_set(error, RECURD_NOT_FOUND, "it has just been removed");
    stored_json_free(&head);
    return status;
}
