/* One owner at a time. Each change reads the head, decides, and writes it if it is still so. */
#include "cache/remote/store.h"
#include "cache/remote/stored_json.h"
#include "protocol/base/clock.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

enum {
    OBJECT_NAME_BYTES = 80,
    MAX_REMOVED = 16 /* objects at a deletion; more are left for the sweep */
};

struct key {
    char text[S3_KEY_BYTES];
};

static struct key key_of(const char *id, const char *name)
{
    struct key key;
    const struct label folder = label_of_text(id);
    snprintf(key.text, sizeof key.text, "sequences/%s/%s", folder.text, name);
    return key;
}

static recurd_status read_head(struct store *store, const char *id, struct stored_json *head,
                               enum store_standing *standing, struct error *error)
{
    /* Read first, since a save that ends meanwhile would make an absent head look deleted. */
    const bool known = notes_know(&store->notes, id);
    const struct key key = key_of(id, "head");
    memcpy(head->key, key.text, sizeof head->key);
    *standing = STORE_ABSENT;
    if (stored_json_read(store->s3, head, error))
        return error->status;
    if (!head->fields) {
        bool deleted = false;
        const recurd_status status = known ? store_is_intact(store, &deleted, error) : RECURD_OK;
        *standing = deleted ? STORE_DELETED : STORE_ABSENT;
        return status;
    }
    const char *object = stored_json_text(head, "object");
    if (strcmp(stored_json_text(head, "id"), id) != 0 || !*object || strchr(object, '/'))
        return error_set(error, RECURD_DAMAGED, "the store's %s is not this sequence's", head->key);
    *standing =
        notes_ran_here(&store->notes, stored_json_text(head, "owner")) ? STORE_OURS : STORE_FOREIGN;
    return RECURD_OK;
}

static recurd_status check_model(const struct stored_json *head, const struct store_model *model,
                                 struct error *error)
{
    const char *name = stored_json_text(head, "model");
    const char *revision = stored_json_text(head, "revision");
    if (!head->fields || !model ||
        (strcmp(name, model->name) == 0 && strcmp(revision, model->revision) == 0))
        return RECURD_OK;
    return error_set(error, RECURD_CONFLICT,
                     "the store has it for model \"%.64s\" at revision \"%.64s\", not \"%.64s\" at "
                     "\"%.64s\"",
                     name, revision, model->name, model->revision);
}

static recurd_status contended(struct error *error)
{
    return error_set(error, RECURD_BUSY, "other daemons keep changing it in the store; try again");
}

recurd_status store_look(struct store *store, const char *id, const struct store_model *model,
                         enum store_standing *standing, struct error *error)
{
    struct stored_json head = {0};
    const bool failed =
        read_head(store, id, &head, standing, error) || check_model(&head, model, error);
    stored_json_free(&head);
    return failed ? error->status : RECURD_OK;
}

/* Leaves in `head` one that is ours. */
static recurd_status become_owner(struct store *store, const char *id,
                                  const struct store_model *model, struct stored_json *head,
                                  struct error *error)
{
    for (int round = 0; round < STORE_MOST_ROUNDS; round++) {
        enum store_standing standing;
        if (read_head(store, id, head, &standing, error) || check_model(head, model, error))
            return error->status;
        if (standing != STORE_FOREIGN)
            return head->fields ? RECURD_OK
                                : error_set(error, RECURD_NOT_FOUND, "it is not in the store");
        const recurd_status status = stored_json_write(
            store->s3, head, json_pack("{ss}", "owner", store->notes.run.text), error);
        if (status != RECURD_CONFLICT)
            return status;
    }
    return contended(error);
}

recurd_status store_take(struct store *store, const char *id, const struct store_model *model,
                         int file, struct error *error)
{
    struct stored_json head = {0};
    struct key missing = {""};
    recurd_status status = contended(error);
    notes_forget(&store->notes, id);
    for (int round = 0; round < STORE_MOST_ROUNDS && status == RECURD_BUSY; round++) {
        status = become_owner(store, id, model, &head, error);
        if (status)
            break;
        const struct key key = key_of(id, stored_json_text(&head, "object"));
        const int64_t bytes = json_integer_value(json_object_get(head.fields, "bytes"));
        status = store_fetch(store, key.text, bytes, file, error);

        /* A still newer owner may have replaced the object since. */
        if (status == RECURD_NOT_FOUND)
            status = strcmp(key.text, missing.text) != 0
                         ? contended(error)
                         : error_set(error, RECURD_DAMAGED, "the store has lost %s", key.text);
        missing = key;
    }
    if (!status)
        notes_remember(&store->notes, id, file, stored_json_text(&head, "object"));
    stored_json_free(&head);
    return status;
}

static recurd_status check_owner(enum store_standing standing, struct error *error)
{
    if (standing == STORE_FOREIGN)
        return error_set(error, RECURD_CONFLICT,
                         "another daemon has taken it over and is now its owner; open it again to "
                         "go on from the store's state, or fork it to keep this one");
    if (standing == STORE_DELETED)
        return error_set(
            error, RECURD_CONFLICT,
            "another daemon has deleted it from the store; fork it to keep this state");
    return RECURD_OK;
}

static void discard(struct store *store, const char *id, const char *object)
{
    struct error left_for_the_sweep;
    const struct key key = key_of(id, object);
    if (*object)
        s3_delete(store->s3, key.text, NULL, &left_for_the_sweep);
}

/* Points the head, as last read, at `object`, and removes the state that this leaves unnamed. */
static recurd_status commit(struct store *store, const char *id, const struct store_model *model,
                            struct stored_json *head, const char *object, int64_t bytes,
                            struct error *error)
{
    for (int round = 0; round < STORE_MOST_ROUNDS; round++) {
        const struct key previous = key_of(id, stored_json_text(head, "object"));
        const bool replaces = head->fields != NULL;
        recurd_status status =
            stored_json_write(store->s3, head,
                              json_pack("{ss ss ss ss ss sI}", "id", id, "model", model->name,
                                        "revision", model->revision, "owner", store->notes.run.text,
                                        "object", object, "bytes", (json_int_t)bytes),
                              error);
        enum store_standing standing = STORE_OURS;
        if (status == RECURD_CONFLICT) {
            if (read_head(store, id, head, &standing, error))
                return error->status;
            if (strcmp(stored_json_text(head, "object"), object) == 0)
                status = RECURD_OK; /* the conflict was with a try whose answer was lost */
        }
        if (!status && replaces)
            discard(store, id, strrchr(previous.text, '/') + 1);
        if (status != RECURD_CONFLICT)
            return status;
        if (check_owner(standing, error)) {
            discard(store, id, object);
            return RECURD_CONFLICT;
        }
    }
    return contended(error);
}

static recurd_status replace_state(struct store *store, const char *id,
                                   const struct store_model *model, struct stored_json *head,
                                   int file, struct error *error)
{
    struct stat info;
    if (fstat(file, &info) != 0)
        return error_set(error, RECURD_STORAGE, "the local file: %s", strerror(errno));
    char object[OBJECT_NAME_BYTES];
    const struct label drawn = label_draw();
    snprintf(object, sizeof object, "%lld-%s.safetensors", (long long)time(NULL), drawn.text);
    const struct key key = key_of(id, object);
    const int64_t start_ns = clock_now_ns();
    if (s3_upload(store->s3, key.text, file, info.st_size, error))
        return error->status;
    if ((clock_now_ns() - start_ns) / 1000000 > store->abandoned_ms / 2)
        return error_set(error, RECURD_STORAGE,
                         "the upload took so long that it could be cleaned up as abandoned; raise "
                         "--store-abandoned-after");
    if (commit(store, id, model, head, object, info.st_size, error))
        return error->status;
    notes_remember(&store->notes, id, file, object);
    return RECURD_OK;
}

recurd_status store_save(struct store *store, const char *id, const struct store_model *model,
                         int file, struct error *error)
{
    struct stored_json head = {0};
    enum store_standing standing;
    const bool failed = read_head(store, id, &head, &standing, error) ||
                        check_owner(standing, error) ||
                        (!notes_match(&store->notes, id, file, stored_json_text(&head, "object")) &&
                         replace_state(store, id, model, &head, file, error));
    stored_json_free(&head);
    return failed ? error->status : RECURD_OK;
}

struct objects {
    char names[MAX_REMOVED][OBJECT_NAME_BYTES];
    int count;
};

static recurd_status add_object(void *context, const struct s3_entry *entry, struct error *error)
{
    (void)error;
    struct objects *objects = context;
    const char *name = strrchr(entry->key, '/') + 1;
    if (strcmp(name, "head") != 0 && objects->count < MAX_REMOVED)
        snprintf(objects->names[objects->count++], OBJECT_NAME_BYTES, "%s", name);
    return RECURD_OK;
}

/* The objects are listed while the head stands, so none is of a new sequence with the same id. */
static recurd_status remove_head(struct store *store, const char *id,
                                 const struct stored_json *head, struct objects *objects,
                                 struct error *error)
{
    const struct key folder = key_of(id, "");
    objects->count = 0;
    if (s3_list(store->s3, folder.text, add_object, objects, error))
        return error->status;
    notes_forget(&store->notes, id);
    return s3_delete(store->s3, head->key, head->etag, error);
}

recurd_status store_remove(struct store *store, const char *id, bool is_here, struct error *error)
{
    struct stored_json head = {0};
    struct objects objects = {0};
    recurd_status status = RECURD_CONFLICT;
    for (int round = 0; round < STORE_MOST_ROUNDS && status == RECURD_CONFLICT; round++) {
        enum store_standing standing;
        status = read_head(store, id, &head, &standing, error);
        if (!status && is_here && standing == STORE_FOREIGN)
            objects.count = 0;
        else if (!status && head.fields)
            status = remove_head(store, id, &head, &objects, error);
        else if (!status && round == 0)
            status = error_set(error, RECURD_NOT_FOUND, "it is not in the store");
    }
    stored_json_free(&head);
    if (!status || status == RECURD_NOT_FOUND)
        notes_forget(&store->notes, id);
    for (int i = 0; !status && i < objects.count; i++)
        discard(store, id, objects.names[i]);
    return status == RECURD_CONFLICT ? contended(error) : status;
}
