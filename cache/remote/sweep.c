/*
 * Removes what daemons that died, or lost their connection, have left in the store: unfinished
 * uploads, and the states and pages that no head names. All of it is left alone while an upload
 * could still come to name it, unless this directory knows that it cannot.
 * Published prefixes that have expired go too.
 */
#include "cache/remote/head.h"
#include "cache/remote/pages.h"
#include "cache/remote/pending.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    ENOUGH_OBJECTS = 10000, /* of sequences, and of pages, for one sweep to list */
    MAX_STATES = 16         /* of one folder; more are left for the next sweep */
};

struct sweep {
    struct store *store;
    int64_t removed;
    int64_t listed;

    /* The folder being listed. */
    char folder[S3_KEY_BYTES];
    bool has_head;
    int states;
    int old_count;
    char old[MAX_STATES][S3_KEY_BYTES];
    bool is_used; /* a page's folder has a live reference, or is too young to judge */
};

/* Some servers do not say when an upload began, but the name of a state or a page does. */
static bool is_abandoned(const struct sweep *sweep, const struct s3_entry *entry)
{
    int64_t age_s = entry->age_s;
    const char *label = strpbrk(strrchr(entry->key, '/'), "0123456789");
    if (age_s < 0 && label && strchr(label, '-') && !store_prefix_is_flat(entry->key))
        age_s = time(NULL) - strtoll(label, NULL, 10);
    return age_s > sweep->store->abandoned_ms / 1000;
}

static recurd_status remove_if_abandoned(void *context, const struct s3_entry *entry,
                                         struct error *error)
{
    struct sweep *sweep = context;
    struct s3 *s3 = sweep->store->s3;
    if (!is_abandoned(sweep, entry))
        return RECURD_OK;
    sweep->removed++;
    return *entry->upload_id ? s3_abort_upload(s3, entry->key, entry->upload_id, error)
                             : s3_delete(s3, entry->key, NULL, error);
}

static bool is_in_folder(const struct sweep *sweep, const char *key)
{
    const size_t length = (size_t)(strrchr(key, '/') + 1 - key);
    return length == strlen(sweep->folder) && strncmp(key, sweep->folder, length) == 0;
}

static void enter_folder(struct sweep *sweep, const char *key)
{
    snprintf(sweep->folder, sizeof sweep->folder, "%.*s", (int)(strrchr(key, '/') + 1 - key), key);
}

/* States */

/* An old state that the head does not name now will never be named, since no save takes so long. */
static recurd_status end_folder(struct sweep *sweep, struct error *error)
{
    struct s3 *s3 = sweep->store->s3;
    recurd_status status = RECURD_OK;
    if (sweep->old_count > 0 && !(sweep->has_head && sweep->states == 1)) {
        struct stored_json head = {0};
        snprintf(head.key, sizeof head.key, "%shead", sweep->folder);
        status = stored_json_read(s3, &head, error);
        for (int i = 0; !status && i < sweep->old_count; i++) {
            if (strcmp(strrchr(sweep->old[i], '/') + 1, stored_json_text(&head, "object")) == 0)
                continue;
            status = s3_delete(s3, sweep->old[i], NULL, error);
            sweep->removed++;
        }
        stored_json_free(&head);
    }
    sweep->has_head = false;
    sweep->states = sweep->old_count = 0;
    return status == RECURD_STORAGE ? status : RECURD_OK; /* one that cannot be read is left */
}

static recurd_status add_to_folder(void *context, const struct s3_entry *entry, struct error *error)
{
    struct sweep *sweep = context;
    const char *name = strrchr(entry->key, '/') + 1;
    sweep->listed++;
    if (!is_in_folder(sweep, entry->key)) {
        if (end_folder(sweep, error))
            return error->status;
        enter_folder(sweep, entry->key);
    }
    sweep->has_head |= strcmp(name, "head") == 0;
    if (strlen(sweep->folder) < strlen("sequences//") + LABEL_DIGITS ||
        !strstr(name, ".safetensors"))
        return RECURD_OK;
    sweep->states++;
    if (is_abandoned(sweep, entry) && sweep->old_count < MAX_STATES)
        snprintf(sweep->old[sweep->old_count++], S3_KEY_BYTES, "%s", entry->key);
    return RECURD_OK;
}

static recurd_status visit_prefix(void *context, const struct s3_entry *entry, struct error *error)
{
    struct sweep *sweep = context;
    const int64_t expiry_ms = sweep->store->expiry_ms;
    if (expiry_ms > 0 && entry->age_s > expiry_ms / 1000 && is_abandoned(sweep, entry) &&
        store_unpublish(sweep->store, entry->key, &sweep->removed, error) == RECURD_STORAGE)
        return RECURD_STORAGE;
    return store_prefix_is_flat(entry->key) ? RECURD_OK : add_to_folder(sweep, entry, error);
}

/* Pages */

static recurd_status end_page(struct sweep *sweep, struct error *error)
{
    struct s3_batch names = {*sweep->folder && !sweep->is_used};
    memcpy(names.items[0].key, sweep->folder, sizeof sweep->folder);
    sweep->removed += (int64_t)names.count;
    sweep->is_used = false;
    *sweep->folder = '\0';
    return pages_collect(sweep->store, &names, error);
}

/* Behind a live reference, a dead one keeps nothing, and is left for a later sweep. */
static recurd_status add_to_page(void *context, const struct s3_entry *entry, struct error *error)
{
    struct sweep *sweep = context;
    sweep->listed++;
    if (!is_in_folder(sweep, entry->key)) {
        if (end_page(sweep, error))
            return error->status;
        enter_folder(sweep, entry->key);
    }
    if (sweep->is_used || !pages_is_reference(entry->key))
        return RECURD_OK;
    sweep->is_used = !is_abandoned(sweep, entry);
    const recurd_status status =
        sweep->is_used ? RECURD_OK
                       : pages_check_reference(sweep->store, entry->key, &sweep->is_used, error);
    return status == RECURD_STORAGE ? status : RECURD_OK;
}

/* Goes through the folders under `root` by their first digit, from a random one on. */
static recurd_status sweep_shards(struct sweep *sweep, const char *root, s3_visit_fn *visit,
                                  recurd_status (*end)(struct sweep *, struct error *),
                                  struct error *error)
{
    static const char digits[] = "0123456789abcdef";
    const size_t first = (size_t)(strchr(digits, label_draw().text[0]) - digits);
    sweep->listed = 0;
    *sweep->folder = '\0';
    for (size_t i = 0; i < strlen(digits) && sweep->listed < ENOUGH_OBJECTS; i++) {
        char shard[32];
        snprintf(shard, sizeof shard, "%s%c", root, digits[(first + i) % strlen(digits)]);
        if (s3_list(sweep->store->s3, shard, visit, sweep, error) || end(sweep, error))
            return error->status;
    }
    return RECURD_OK;
}

/* A head that cannot be understood may name anything, so its objects stay. */
static recurd_status tidy_listed(struct store *store, const char *key, const void *filter,
                                 struct error *error)
{
    const bool is_erased = filter && store_prefix_matches(key, filter);
    const recurd_status status = head_tidy(store, key, !is_erased, error);
    return status == RECURD_DAMAGED || status == RECURD_UNSUPPORTED ? RECURD_OK : status;
}

recurd_status store_tidy_heads(struct store *store, const struct cache_filter *filter,
                               struct error *error)
{
    return pending_list(store, tidy_listed, filter, error);
}

recurd_status store_sweep(struct store *store, int64_t *removed, struct error *error)
{
    struct sweep sweep = {store};
    const bool failed =
        store_tidy_heads(store, NULL, error) ||
        s3_list_uploads(store->s3, "sequences/", remove_if_abandoned, &sweep, error) ||
        s3_list_uploads(store->s3, "prefixes/", remove_if_abandoned, &sweep, error) ||
        s3_list_uploads(store->s3, "pages/", remove_if_abandoned, &sweep, error) ||
        s3_list(store->s3, "probes/", remove_if_abandoned, &sweep, error) ||
        sweep_shards(&sweep, "sequences/", add_to_folder, end_folder, error) ||
        s3_list(store->s3, "prefixes/", visit_prefix, &sweep, error) || end_folder(&sweep, error) ||
        sweep_shards(&sweep, "pages/", add_to_page, end_page, error);
    *removed = sweep.removed;
    return failed ? error->status : RECURD_OK;
}
