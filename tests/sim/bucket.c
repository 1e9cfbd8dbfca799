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

static void fill(struct inode *inode, const char *data, size_t bytes)
{
    free(inode->data);
    inode->data = duplicate(data, bytes);
    inode->bytes = bytes;
    inode->synced = true;
}

/* The page of that name, or else one that is unused. */
static struct bucket_page *find_page(struct bucket *bucket, const char *name)
{
    struct bucket_page *unused = NULL;
    for (struct bucket_page *page = bucket->pages; page < bucket->pages + BUCKET_PAGES; page++) {
        if (page->users && strcmp(page->name, name) == 0)
            return page;
        unused = page->users ? unused : page;
    }
    assert(unused);
    return unused;
}

static void drop_pages(struct bucket *bucket, const char *id)
{
    for (size_t i = 0; i < BUCKET_PAGES; i++)
        bucket->pages[i].users &= ~(1U << number_of(id));
}

static void add_page(struct store *store, const char *id, const struct store_page *listed)
{
    struct bucket_page *page = find_page(store->bucket, listed->name);
    const struct inode *inode = drive_find(store->drive, listed->file);
    assert(inode);
    if (!page->users) {
        free(page->data);
        *page = (struct bucket_page){.data = duplicate(inode->data, inode->bytes), inode->bytes};
        memcpy(page->name, listed->name, sizeof page->name);
    }
    page->users |= 1U << number_of(id);
}

static void list_pages(const struct bucket *bucket, const char *id, struct store_state *state)
{
    free(state->pages);
    state->pages = calloc(BUCKET_PAGES, sizeof *state->pages);
    assert(state->pages);
    state->page_count = 0;
    for (size_t i = 0; i < BUCKET_PAGES; i++) {
        if (!(bucket->pages[i].users & 1U << number_of(id)))
            continue;
        state->pages[state->page_count].bytes = (int64_t)bucket->pages[i].bytes;
        memcpy(state->pages[state->page_count++].name, bucket->pages[i].name, IO_PAGE_NAME_BYTES);
    }
}

static recurd_status fetch_pages(struct store *store, const struct store_state *state,
                                 struct error *error)
{
    for (size_t i = 0; i < state->page_count; i++) {
        const struct bucket_page *page = find_page(store->bucket, state->pages[i].name);
        int file = -1;
        if (!*state->pages[i].file)
            continue;
        if (call(store, 8 * store->bucket->read_odds, error))
            return error->status;
        if (!page->users)
            return error_set(error, RECURD_NOT_FOUND, "a page has gone");
        state->io->open_handle(state->io->context, state->pages[i].file, true, &file);
        fill(store->drive->handles[file], page->data, page->bytes);
        state->io->close_handle(state->io->context, file);
        store->bucket->pages_fetched++;
    }
    return RECURD_OK;
}

static recurd_status take(struct store *store, const char *id, const struct store_model *model,
                          struct store_state *state, struct error *error)
{
    (void)model;
    struct bucket_object *object = &store->bucket->objects[number_of(id)];
    struct inode *inode = store->drive->handles[state->file];
    store->notes[number_of(id)] = 0;
    if (call(store, store->bucket->write_odds, error))
        return error->status;
    if (!object->owner)
        return error_set(error, RECURD_NOT_FOUND, "it is not in the store");
    object->owner = store;
    if (call(store, store->bucket->read_odds, error))
        return error->status;
    fill(inode, object->data, object->bytes);
    list_pages(store->bucket, id, state);
    store->notes[number_of(id)] = inode->number;
    return RECURD_OK;
}

static recurd_status save(struct store *store, const char *id, const struct store_model *model,
                          const struct store_state *state, struct error *error)
{
    (void)model;
    struct bucket_object *object = &store->bucket->objects[number_of(id)];
    const struct inode *inode = store->drive->handles[state->file];
    const enum store_standing standing = standing_of(store, id);
    if (call(store, store->bucket->write_odds, error))
        return error->status;
    if (standing == STORE_FOREIGN || standing == STORE_DELETED)
        return error_set(error, RECURD_CONFLICT, "another daemon has taken it over or deleted it");
    drop_pages(store->bucket, id);
    for (size_t i = 0; i < state->page_count; i++)
        add_page(store, id, &state->pages[i]);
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
    if (!if_ours || object->owner == store) {
        object->owner = NULL;
        drop_pages(store->bucket, id);
    }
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
    return (struct store_io){
        store,          look,           take,      save,  remove_object, .fetch_pages = fetch_pages,
        .probe = probe, .sweep = sweep, remembers, forget};
}

void bucket_destroy(struct bucket *bucket)
{
    for (size_t i = 0; i < BUCKET_IDS; i++)
        free(bucket->objects[i].data);
    for (size_t i = 0; i < BUCKET_PAGES; i++)
        free(bucket->pages[i].data);
}
