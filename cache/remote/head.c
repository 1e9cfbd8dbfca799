#include "cache/remote/head.h"

#include "cache/remote/pages.h"
#include "protocol/base/clock.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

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

recurd_status head_release(struct store *store, const struct stored_json *head,
                           const json_t *former, struct error *error)
{
    const char *object = json_string_value(json_object_get(former, "object"));
    if (object && !strchr(object, '/') && strcmp(object, stored_json_text(head, "object")) != 0 &&
        s3_delete(store->s3, head_neighbour(head, object).text, NULL, error))
        return error->status;
    return pages_release(store, json_object_get(former, "pages"),
                         json_object_get(head->fields, "pages"), error);
}

/* Adds what it has uploaded to the fields. */
static recurd_status upload(struct store *store, const struct stored_json *head, json_t *fields,
                            const struct store_state *state, struct error *error)
{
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
    const int64_t start_ns = clock_now_ns();
    if (pages_upload(store, head, label, state, json_object_get(fields, "pages"), error) ||
        s3_upload(store->s3, head_neighbour(head, object).text, state->file, info.st_size, error))
        return error->status;
    if ((clock_now_ns() - start_ns) / 1000000 > store->abandoned_ms / 2)
        return error_set(error, RECURD_STORAGE,
                         "the upload took so long that it could be cleaned up as abandoned; raise "
                         "--store-abandoned-after");
    return RECURD_OK;
}

/*
 * A conflict may be with a try whose answer was lost, and another daemon may have built on that
 * since. So only the head as it is now says which of the old and the new objects may go.
 */
static recurd_status commit(struct store *store, struct stored_json *head, json_t *fields,
                            struct error *error)
{
    const recurd_status status = stored_json_write(store->s3, head, json_incref(fields), error);
    struct error left_for_the_sweep;
    if (status == RECURD_OK) {
        stored_json_free(head);
        head->fields = json_incref(fields);
    }
    if (status != RECURD_CONFLICT || stored_json_read(store->s3, head, error))
        return status ? error->status : RECURD_OK;
    if (json_equal(json_object_get(head->fields, "object"), json_object_get(fields, "object")))
        return RECURD_OK;
    head_release(store, head, fields, &left_for_the_sweep);
    return RECURD_CONFLICT;
}

recurd_status head_replace(struct store *store, struct stored_json *head, json_t *fields,
                           const struct store_state *state, struct error *error)
{
    struct error left_for_the_sweep;
    json_t *former = json_incref(head->fields);
    recurd_status status = upload(store, head, fields, state, error);
    status = status ? status : commit(store, head, fields, error);
    if (status == RECURD_OK)
        head_release(store, head, former, &left_for_the_sweep);
    json_decref(former);
    json_decref(fields);
    return status;
}
