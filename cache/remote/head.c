#include "cache/remote/head.h"

#include "cache/remote/pages.h"
#include "cache/remote/pending.h"
#include "protocol/base/clock.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

/* In a pending upload: the time until which a write that points the head at it may arrive. */
#define UNTIL "may_commit_until"

enum {
    MOST_PENDING = 8 /* until then, failed uploads keep their pages for the next try */
};

struct key head_neighbour(const struct stored_json *head, const char *name)
{
    struct key key;
    snprintf(key.text, sizeof key.text, "%.*s/%s", (int)(strrchr(head->key, '/') - head->key),
             head->key, name);
    return key;
}

recurd_status head_download(struct store *store, const struct stored_json *head,
                            struct store_state *state, struct error *error)
{
    const struct key key = head_neighbour(head, stored_json_text(head, "object"));
    const int64_t bytes = json_integer_value(json_object_get(head->fields, "bytes"));
    if (pages_read(json_object_get(head->fields, "pages"), state, error) ||
        s3_download(store->s3, key.text, state->file, bytes, error))
        return error->status;
    return store_sync_download(state->file, bytes, error);
}

/* Removes what the `former` fields named and the head's own do not. */
static recurd_status release(struct store *store, const struct stored_json *head,
                             const json_t *former, struct error *error)
{
    const char *object = json_string_value(json_object_get(former, "object"));
    if (object && !strchr(object, '/') && strcmp(object, stored_json_text(head, "object")) != 0 &&
        s3_delete(store->s3, head_neighbour(head, object).text, NULL, error))
        return error->status;
    return pages_release(store, json_object_get(former, "pages"),
                         json_object_get(head->fields, "pages"), error);
}

/* The head must be up to date. If it is `wary`, uploads that the head may yet name stay. */
static recurd_status release_pending(const struct pending *pending, const struct stored_json *head,
                                     bool wary, struct error *error)
{
    for (size_t i = json_array_size(pending->entries); i-- > 0;) {
        const json_t *entry = json_array_get(pending->entries, i);
        if (wary && json_integer_value(json_object_get(entry, UNTIL)) >= time(NULL))
            continue;
        if (release(pending->store, head, entry, error))
            return error->status;
        json_array_remove(pending->entries, i);
    }
    pending_save(pending);
    return RECURD_OK;
}

static recurd_status tidy(const struct pending *pending, bool wary, struct error *error)
{
    struct stored_json head = {0};
    snprintf(head.key, sizeof head.key, "%s", pending->key);
    const bool failed = json_array_size(pending->entries) > 0 &&
                        (stored_json_read(pending->store->s3, &head, error) ||
                         release_pending(pending, &head, wary, error));
    stored_json_free(&head);
    return failed ? error->status : RECURD_OK;
}

recurd_status head_tidy(struct store *store, const char *key, bool wary, struct error *error)
{
    struct pending pending;
    pending_open(store, key, &pending);
    const recurd_status status = tidy(&pending, wary, error);
    pending_close(&pending);
    return status;
}

/* The list is in memory too, so the objects go at once even if the note cannot be written. */
recurd_status head_delete(struct store *store, const struct stored_json *head, const char *expected,
                          struct error *error)
{
    struct pending pending;
    pending_open(store, head->key, &pending);
    pending_add(&pending, head->fields, NULL);
    const bool failed =
        s3_delete(store->s3, head->key, expected, error) || tidy(&pending, false, error);
    pending_close(&pending);
    return failed ? error->status : RECURD_OK;
}

/* Adds what it has uploaded to the fields. */
static recurd_status upload(struct pending *pending, const struct stored_json *head, json_t *fields,
                            const struct store_state *state, struct error *error)
{
    struct store *store = pending->store;
    struct stat info;
    if (fstat(state->file, &info) != 0)
        return error_set(error, RECURD_STORAGE, "the local file: %s", strerror(errno));
    char label[IO_NAME_BYTES];
    char object[IO_NAME_BYTES + sizeof ".safetensors"];
    snprintf(label, sizeof label, "%u-%s", (unsigned)time(NULL), label_draw().text);
    snprintf(object, sizeof object, "%s.safetensors", label);
    if (json_object_update_new(fields, json_pack("{ss sI s[]}", "object", object, "bytes",
                                                 (json_int_t)info.st_size, "pages")) != 0)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a head");
    const json_int_t until = time(NULL) + store->abandoned_ms / 1000;
    json_t *plan = json_pack("{ss so sI}", "object", object, "pages",
                             pages_plan(head, label, state), UNTIL, until);
    pending_add(pending, head->fields, plan);

    const int64_t start_ns = clock_now_ns();
    bool failed =
        pages_upload(store, head, label, state, json_object_get(fields, "pages"), error) ||
        s3_upload(store->s3, head_neighbour(head, object).text, state->file, info.st_size, error);
    if (!failed && (clock_now_ns() - start_ns) / 1000000 > store->abandoned_ms / 2)
        failed =
            error_set(error, RECURD_STORAGE,
                      "the upload took so long that it could be cleaned up as abandoned; raise "
                      "--store-abandoned-after");
    if (failed && json_object_del(plan, UNTIL) == 0)
        pending_save(pending);
    json_decref(plan);
    return failed ? error->status : RECURD_OK;
}

/*
 * A conflict may be with a try whose answer was lost, and another daemon may have built on that
 * since. So only the head as it is now says which of the old and the new objects may go.
 */
static recurd_status commit(struct store *store, struct stored_json *head, json_t *fields,
                            struct error *error)
{
    const recurd_status status = stored_json_write(store->s3, head, json_incref(fields), error);
    if (status == RECURD_OK) {
        stored_json_free(head);
        head->fields = json_incref(fields);
    }
    if (status != RECURD_CONFLICT || stored_json_read(store->s3, head, error))
        return status ? error->status : RECURD_OK;
    return json_equal(json_object_get(head->fields, "object"), json_object_get(fields, "object"))
               ? RECURD_OK
               : RECURD_CONFLICT;
}

recurd_status head_replace(struct store *store, struct stored_json *head, json_t *fields,
                           const struct store_state *state, struct error *error)
{
    struct pending pending;
    struct error left_for_later;
    pending_open(store, head->key, &pending);
    recurd_status status =
        json_array_size(pending.entries) >= MOST_PENDING ? tidy(&pending, true, error) : RECURD_OK;
    status = status ? status : upload(&pending, head, fields, state, error);
    status = status ? status : commit(store, head, fields, error);
    if (status == RECURD_OK || status == RECURD_CONFLICT)
        release_pending(&pending, head, false, &left_for_later);
    pending_close(&pending);
    json_decref(fields);
    return status;
}
