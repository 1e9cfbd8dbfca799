/* Removes what daemons that died, or lost their connection, have left in the store. */
#include "cache/remote/store.h"
#include "cache/remote/stored_json.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    ENOUGH_OBJECTS = 10000, /* for one sweep to list */
    SHARDS = 16,            /* by the first digit of a sequence's folder */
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
};

/* Some servers do not say when an upload began, but a state's name does. */
static bool is_abandoned(const struct sweep *sweep, const struct s3_entry *entry)
{
    int64_t age_s = entry->age_s;
    if (age_s < 0 && strncmp(entry->key, "sequences/", strlen("sequences/")) == 0)
        age_s = time(NULL) - strtoll(strrchr(entry->key, '/') + 1, NULL, 10);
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
    const size_t length = (size_t)(name - entry->key);
    sweep->listed++;
    if (length != strlen(sweep->folder) || strncmp(entry->key, sweep->folder, length) != 0) {
        if (end_folder(sweep, error))
            return error->status;
        snprintf(sweep->folder, sizeof sweep->folder, "%.*s", (int)length, entry->key);
    }
    sweep->has_head |= strcmp(name, "head") == 0;
    if (length != strlen("sequences//") + LABEL_DIGITS || !strstr(name, ".safetensors"))
        return RECURD_OK;
    sweep->states++;
    if (is_abandoned(sweep, entry) && sweep->old_count < MAX_STATES)
        snprintf(sweep->old[sweep->old_count++], S3_KEY_BYTES, "%s", entry->key);
    return RECURD_OK;
}

recurd_status store_sweep(struct store *store, int64_t *removed, struct error *error)
{
    struct sweep sweep = {store};
    bool failed = s3_list_uploads(store->s3, "sequences/", remove_if_abandoned, &sweep, error) ||
                  s3_list_uploads(store->s3, "prefixes/", remove_if_abandoned, &sweep, error) ||
                  s3_list(store->s3, "probes/", remove_if_abandoned, &sweep, error);
    struct label drawn = label_draw();
    drawn.text[1] = '\0';
    const long first = strtol(drawn.text, NULL, SHARDS);
    for (long i = 0; !failed && i < SHARDS && sweep.listed < ENOUGH_OBJECTS; i++) {
        char shard[32];
        snprintf(shard, sizeof shard, "sequences/%lx", (first + i) % SHARDS);
        failed =
            s3_list(store->s3, shard, add_to_folder, &sweep, error) || end_folder(&sweep, error);
    }
    *removed = sweep.removed;
    return failed ? error->status : RECURD_OK;
}
