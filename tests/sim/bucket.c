#include "tests/sim/bucket.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

static size_t number_of(const char *id)
{
    return (size_t)(id[1] - '0');
}

static recurd_status call(const struct store *store, int32_t odds, struct error *error)
{
    if (store->drive->dead || (odds > 0 && rng_one_in(store->bucket->rng, odds)))
        return error_set(error, RECURD_STORAGE, "the store failed");
    return RECURD_OK;
}

static enum store_standing standing_of(const struct store *store, const char *id)
{
    const struct store *owner = store->bucket->objects[number_of(id)].owner;
    if (!owner)
        return store->notes[number_of(id)] ? STORE_DELETED : STORE_ABSENT;
    return owner == store ? STORE_OURS : STORE_FOREIGN;
}

static recurd_status look(struct store *store, const char *id, const struct store_model *model,
                          enum store_standing *standing, struct error *error)
{
    (void)model;
    *standing = standing_of(store, id);
    return call(store, store->bucket->read_odds, error);
}

static char *duplicate(const char *data, size_t bytes)
{
    char *copy = malloc(bytes);
    assert(copy);
    return memcpy(copy, data, bytes);
}

static recurd_status take(struct store *store, const char *id, const struct store_model *model,
                          int file, struct error *error)
{
    (void)model;
    struct bucket_object *object = &store->bucket->objects[number_of(id)];
    struct inode *inode = store->drive->handles[file];
    store->notes[number_of(id)] = 0;
    if (call(store, store->bucket->write_odds, error))
        return error->status;
    if (!object->owner)
        return error_set(error, RECURD_NOT_FOUND, "it is not in the store");
    object->owner = store;
    if (call(store, store->bucket->read_odds, error))
        return error->status;
    free(inode->data);
    inode->data = duplicate(object->data, object->bytes);
    inode->bytes = object->bytes;
    inode->synced = true;
    store->notes[number_of(id)] = inode->number;
    return RECURD_OK;
}

static recurd_status save(struct store *store, const char *id, const struct store_model *model,
                          int file, struct error *error)
{
    (void)model;
    struct bucket_object *object = &store->bucket->objects[number_of(id)];
    const struct inode *inode = store->drive->handles[file];
    const enum store_standing standing = standing_of(store, id);
    if (call(store, store->bucket->write_odds, error))
        return error->status;
    if (standing == STORE_FOREIGN || standing == STORE_DELETED)
        return error_set(error, RECURD_CONFLICT, "another daemon has taken it over or deleted it");
    free(object->data);
    *object = (struct bucket_object){store, duplicate(inode->data, inode->bytes), inode->bytes};
    if (call(store, store->bucket->write_odds, error))
        return error->status;
    store->notes[number_of(id)] = inode->number;
    return RECURD_OK;
}

static recurd_status remove_object(struct store *store, const char *id, bool if_ours,
                                   struct error *error)
{
    struct bucket_object *object = &store->bucket->objects[number_of(id)];
    if (call(store, store->bucket->write_odds, error))
        return error->status;
    store->notes[number_of(id)] = 0;
    if (!object->owner)
        return error_set(error, RECURD_NOT_FOUND, "it is not in the store");
    if (!if_ours || object->owner == store)
        object->owner = NULL;
    return RECURD_OK;
}

static recurd_status probe(struct store *store, bool *intact, struct error *error)
{
    *intact = true;
    return call(store, store->bucket->read_odds, error);
}

static recurd_status sweep(struct store *store, int64_t *removed, struct error *error)
{
    *removed = 0;
    return call(store, store->bucket->write_odds, error);
}

static bool remembers(struct store *store, const char *id, int file)
{
    const uint64_t note = store->notes[number_of(id)];
    return file < 0 ? note != 0 : note == store->drive->handles[file]->number;
}

static void forget(struct store *store, const char *id)
{
    store->notes[number_of(id)] = 0;
}

/* No simulation publishes a prefix. */
struct store_io bucket_serve(struct store *store)
{
    return (struct store_io){store,          look,           take,      save,  remove_object,
                             .probe = probe, .sweep = sweep, remembers, forget};
}

void bucket_destroy(struct bucket *bucket)
{
    for (size_t i = 0; i < BUCKET_IDS; i++)
        free(bucket->objects[i].data);
}
