/* One owner at a time. Each change reads the head, decides, and writes it if it is still so. */
#include "cache/remote/head.h"
#include "cache/remote/pending.h"

#include <string.h>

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
    return store_contended(error);
}

recurd_status store_take(struct store *store, const char *id, const struct store_model *model,
                         struct store_state *state, struct error *error)
{
    struct stored_json head = {0};
    struct key missing = {""};
    recurd_status status = store_contended(error);
    notes_forget(&store->notes, id);
    for (int round = 0; round < STORE_MOST_ROUNDS && status == RECURD_BUSY; round++) {
        status = become_owner(store, id, model, &head, error);
        if (status)
            break;
        const struct key key = key_of(id, stored_json_text(&head, "object"));
        status = head_download(store, &head, state, error);

        /* A still newer owner may have replaced the object since. */
        if (status == RECURD_NOT_FOUND)
            status = strcmp(key.text, missing.text) != 0
                         ? store_contended(error)
                         : error_set(error, RECURD_DAMAGED, "the store has lost %s", key.text);
        missing = key;
    }
    if (!status)
        notes_remember(&store->notes, id, state->file, stored_json_text(&head, "object"));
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

static recurd_status save_if_ours(struct store *store, const char *id,
                                  const struct store_model *model, struct stored_json *head,
                                  const struct store_state *state, struct error *error)
{
    for (int round = 0; round < STORE_MOST_ROUNDS; round++) {
        enum store_standing standing;
        if (read_head(store, id, head, &standing, error) || check_owner(standing, error))
            return error->status;
        if (notes_match(&store->notes, id, state->file, stored_json_text(head, "object")))
            return RECURD_OK;
        json_t *fields = json_pack("{ss ss ss ss}", "id", id, "model", model->name, "revision",
                                   model->revision, "owner", store->notes.run.text);
        const recurd_status status = head_replace(store, head, fields, state, error);
        if (status == RECURD_OK)
            notes_remember(&store->notes, id, state->file, stored_json_text(head, "object"));
        if (status != RECURD_CONFLICT)
            return status;
    }
    return store_contended(error);
}

recurd_status store_save(struct store *store, const char *id, const struct store_model *model,
                         const struct store_state *state, struct error *error)
{
    struct stored_json head = {0};
    struct error left_for_later;
    const recurd_status status = save_if_ours(store, id, model, &head, state, error);
    if (status == RECURD_CONFLICT) /* no upload of it will follow those that have failed */
        head_tidy(store, head.key, false, &left_for_later);
    stored_json_free(&head);
    return status;
}

/*
 * Only what the head named, and what this directory has left, goes with it. Any other state in its
 * folder may be that of a daemon which found no head, and is about to create one.
 */
recurd_status store_remove(struct store *store, const char *id, bool is_here, struct error *error)
{
    struct stored_json head = {0};
    recurd_status status = RECURD_CONFLICT;
    for (int round = 0; round < STORE_MOST_ROUNDS && status == RECURD_CONFLICT; round++) {
        enum store_standing standing;
        status = read_head(store, id, &head, &standing, error);
        if (!status && !head.fields && round == 0)
            status = error_set(error, RECURD_NOT_FOUND, "it is not in the store");
        if (!status || status == RECURD_NOT_FOUND)
            notes_forget(&store->notes, id);
        if (status || !head.fields || (is_here && standing == STORE_FOREIGN))
            break;
        status = head_delete(store, &head, head.etag, error);
    }
    if ((!status || status == RECURD_NOT_FOUND) && head_tidy(store, head.key, false, error))
        status = error->status;
    stored_json_free(&head);
    return status == RECURD_CONFLICT ? store_contended(error) : status;
}

bool store_may_have(const struct store *store, const char *id)
{
    return notes_know(&store->notes, id) || pending_exists(store, key_of(id, "head").text);
}
