#include "cache/remote/store.h"

#include "cache/remote/stored_json.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* The name is empty if the prefix holds no store. */
static recurd_status read_name(struct store *store, bool create, struct label *name,
                               struct error *error)
{
    struct stored_json record = {"recurd.json"};
    recurd_status status = stored_json_read(store->s3, &record, error);
    if (!status && !record.fields && create) {
        const struct label drawn = label_draw();
        status =
            stored_json_write(store->s3, &record, json_pack("{ss}", "name", drawn.text), error);
        if (!status || status == RECURD_CONFLICT)
            status = stored_json_read(store->s3, &record, error);
    }
    *name = record.fields ? label_of_text(stored_json_text(&record, "name")) : (struct label){""};
    stored_json_free(&record);
    if (!status && create && !*name->text)
        return error_set(error, RECURD_STORAGE, "recurd.json was written, but is not there");
    return status;
}

recurd_status store_open(struct store *store, const struct store_config *config,
                         struct error *error)
{
    *store = (struct store){.abandoned_ms = config->abandoned_ms,
                            .expiry_ms = config->expiry_ms,
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .changed = PTHREAD_COND_INITIALIZER};
    struct s3_address address;
    char probe[S3_KEY_BYTES];
    const struct label drawn = label_draw();
    snprintf(probe, sizeof probe, "probes/%s", drawn.text);
    if (s3_address_parse(config->url, config->endpoint, config->addressing, &address, error) ||
        s3_open(&address, config->timeout_ms, &store->s3, error) ||
        s3_probe(store->s3, probe, error) || read_name(store, true, &store->name, error))
        return error->status;
    return notes_open(&store->notes, config->state_dir, &store->name, error);
}

void store_close(struct store *store)
{
    notes_close(&store->notes);
    if (store->s3)
        s3_close(store->s3);
    store->s3 = NULL;
}

recurd_status store_is_intact(struct store *store, bool *intact, struct error *error)
{
    struct label name;
    const recurd_status status = read_name(store, false, &name, error);
    *intact = strcmp(name.text, store->name.text) == 0;
    return status;
}

recurd_status store_contended(struct error *error)
{
    return error_set(error, RECURD_BUSY, "other daemons keep changing it in the store; try again");
}

recurd_status store_sync_download(int file, int64_t bytes, struct error *error)
{
    if (ftruncate(file, bytes) != 0 || fdatasync(file) != 0)
        return error_set(error, errno == ENOSPC ? RECURD_FULL : RECURD_STORAGE,
                         "cannot write a state from the store to disk: %s", strerror(errno));
    return RECURD_OK;
}
