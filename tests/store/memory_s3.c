#include "tests/store/memory_s3.h"

#include <assert.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct memory_s3 memory_s3;

/* Actors */

static struct actor {
    pthread_t thread;
    sem_t turn;
    bool is_acting;
    void (*act)(int32_t actor);
} actors[MEMORY_S3_ACTORS];
static struct actor *running;
static int32_t switch_odds;

/* Hands the turn to any actor that has not returned. Returns false if there is none. */
static bool hand_over(void)
{
    const int32_t first = rng_below(&memory_s3.rng, MEMORY_S3_ACTORS);
    for (int32_t i = 0; i < MEMORY_S3_ACTORS; i++) {
        running = &actors[(first + i) % MEMORY_S3_ACTORS];
        if (running->is_acting)
            return sem_post(&running->turn) == 0;
    }
    running = NULL;
    return false;
}

static void yield(void)
{
    struct actor *self = running;
    if (self && rng_one_in(&memory_s3.rng, switch_odds) && hand_over())
        sem_wait(&self->turn);
}

static void *run_actor(void *argument)
{
    struct actor *self = argument;
    sem_wait(&self->turn);
    self->act((int32_t)(self - actors));
    self->is_acting = false;
    hand_over();
    return NULL;
}

void memory_s3_run(void (*act)(int32_t actor), int32_t count)
{
    switch_odds = 1 << rng_below(&memory_s3.rng, 5);
    for (struct actor *each = actors; each < actors + count; each++) {
        *each = (struct actor){.is_acting = true, .act = act};
        const bool failed =
            sem_init(&each->turn, 0, 0) || pthread_create(&each->thread, NULL, run_actor, each);
        assert(!failed);
    }
    hand_over();
    for (struct actor *each = actors; each < actors + count; each++)
        pthread_join(each->thread, NULL);
}

/* The bucket */

void memory_s3_reset(uint64_t seed)
{
    while (memory_s3.count > 0)
        free(memory_s3.objects[--memory_s3.count].data);
    memset(&memory_s3, 0, offsetof(struct memory_s3, objects));
    memory_s3.rng = (struct rng){seed};
}

/* The first object at or after the key, or the end. */
static struct memory_object *seek(const char *key)
{
    size_t low = 0;
    for (size_t high = memory_s3.count; low < high;) {
        const size_t middle = (low + high) / 2;
        if (strcmp(memory_s3.objects[middle].key, key) < 0)
            low = middle + 1;
        else
            high = middle;
    }
    return &memory_s3.objects[low];
}

const struct memory_object *memory_s3_find(const char *key)
{
    const struct memory_object *object = seek(key);
    return object < memory_s3.objects + memory_s3.count && !strcmp(object->key, key) ? object
                                                                                     : NULL;
}

static bool fails(void)
{
    if (memory_s3.fails_from > 0 && memory_s3.requests >= memory_s3.fails_from)
        return true;
    return memory_s3.failure_odds > 0 && rng_one_in(&memory_s3.rng, memory_s3.failure_odds);
}

static recurd_status begin_request(struct error *error)
{
    memory_s3.requests++;
    yield();
    return fails() ? error_set(error, RECURD_STORAGE, "the store failed") : RECURD_OK;
}

/* Takes `data`, which is NULL for a deletion. */
static recurd_status change(const char *key, char *data, size_t bytes, const char *expected,
                            struct error *error)
{
    static int64_t versions;
    recurd_status status = begin_request(error);
    const struct memory_object *old = memory_s3_find(key);
    if (!status && expected && strtoll(expected, NULL, 10) != (old ? old->version : 0))
        status = error_set(error, RECURD_CONFLICT, "the condition failed");
    if (status) {
        free(data);
        return status;
    }
    struct memory_object *at = seek(key);
    const size_t later = memory_s3.count - (size_t)(at - memory_s3.objects) - (old != NULL);
    free(old ? old->data : NULL);
    memory_s3.count += (size_t)(data != NULL) - (old != NULL);
    assert(memory_s3.count < MEMORY_S3_OBJECTS);
    memmove(at + (data != NULL), at + (old != NULL), later * sizeof *at);
    if (data) {
        *at = (struct memory_object){"", data, bytes, ++versions, memory_s3.now_s};
        snprintf(at->key, sizeof at->key, "%s", key);
    }
    if (memory_s3.changed)
        memory_s3.changed();
    if (!fails())
        return RECURD_OK;
    for (int i = 0; i < 64; i++)
        yield();
    return error_set(error, expected ? RECURD_CONFLICT : RECURD_STORAGE, "the answer was lost");
}

/* The client */

recurd_status s3_open(const struct s3_address *address, int64_t timeout_ms, struct s3 **opened,
                      struct error *error)
{
    (void)address, (void)timeout_ms, (void)error;
    *opened = (struct s3 *)&memory_s3;
    return RECURD_OK;
}

void s3_close(struct s3 *s3)
{
    (void)s3;
}

recurd_status s3_probe(struct s3 *s3, const char *key, struct error *error)
{
    (void)s3, (void)key;
    return begin_request(error);
}

recurd_status s3_get(struct s3 *s3, const char *key, struct s3_object *object, struct error *error)
{
    (void)s3;
    if (begin_request(error))
        return error->status;
    const struct memory_object *found = memory_s3_find(key);
    if (!found) {
        error_set(error, RECURD_NOT_FOUND, "there is no %s", key);
        return RECURD_NOT_FOUND;
    }
    *object = (struct s3_object){strdup(found->data), found->bytes};
    snprintf(object->etag, sizeof object->etag, "%lld", (long long)found->version);
    return RECURD_OK;
}

recurd_status s3_put(struct s3 *s3, const char *key, const char *text, const char *expected,
                     struct error *error)
{
    (void)s3;
    return change(key, strdup(text), strlen(text), expected, error);
}

recurd_status s3_delete(struct s3 *s3, const char *key, const char *expected, struct error *error)
{
    (void)s3;
    return change(key, NULL, 0, expected, error);
}

/* The files hold text. */
recurd_status s3_upload(struct s3 *s3, const char *key, int file, int64_t bytes,
                        struct error *error)
{
    (void)s3;
    char *data = calloc((size_t)bytes + 1, 1);
    const ssize_t length = pread(file, data, (size_t)bytes, 0);
    assert(length == bytes);
    memory_s3.uploads++;
    return change(key, data, (size_t)bytes, NULL, error);
}

recurd_status s3_download(struct s3 *s3, const char *key, int file, int64_t bytes,
                          struct error *error)
{
    struct s3_object object = {0};
    if (s3_get(s3, key, &object, error))
        return error->status;
    const bool fits = bytes <= (int64_t)object.length;
    const bool written =
        fits && object.bytes && pwrite(file, object.bytes, (size_t)bytes, 0) == bytes;
    assert(written);
    free(object.bytes);
    return RECURD_OK;
}

static recurd_status list(const char *prefix, size_t item, s3_visit_fn *visit, void *context,
                          struct error *error)
{
    char key[S3_KEY_BYTES];
    recurd_status status = begin_request(error);
    const struct memory_object *next = seek(prefix);
    while (!status && next < memory_s3.objects + memory_s3.count &&
           strncmp(next->key, prefix, strlen(prefix)) == 0) {
        memcpy(key, next->key, sizeof key);
        const struct s3_entry entry = {key, item, "", (int64_t)next->bytes,
                                       memory_s3.now_s - next->written_s};
        status = visit(context, &entry, error);
        yield();
        next = seek(key) + (memory_s3_find(key) != NULL);
    }
    return status == S3_ENOUGH ? RECURD_OK : status;
}

recurd_status s3_list(struct s3 *s3, const char *prefix, s3_visit_fn *visit, void *context,
                      struct error *error)
{
    (void)s3;
    return list(prefix, 0, visit, context, error);
}

/* No upload here has parts. */
recurd_status s3_list_uploads(struct s3 *s3, const char *prefix, s3_visit_fn *visit, void *context,
                              struct error *error)
{
    (void)s3, (void)prefix, (void)visit, (void)context;
    return begin_request(error);
}

recurd_status s3_abort_upload(struct s3 *s3, const char *key, const char *upload_id,
                              struct error *error)
{
    (void)s3, (void)key, (void)upload_id;
    return begin_request(error);
}

/* Returns after the first failure of `call`, which is made for each `item`. */
#define FOR_BATCH(call)                                                                            \
    for (const struct s3_item *item = batch->items; item < batch->items + batch->count; item++)    \
        if (call)                                                                                  \
            return error->status;                                                                  \
    return RECURD_OK

recurd_status s3_put_each(struct s3 *s3, const struct s3_batch *batch, const char *text,
                          struct error *error)
{
    FOR_BATCH(s3_put(s3, item->key, text, NULL, error));
}

recurd_status s3_delete_each(struct s3 *s3, const struct s3_batch *batch, struct error *error)
{
    FOR_BATCH(s3_delete(s3, item->key, NULL, error));
}

recurd_status s3_upload_each(struct s3 *s3, const struct s3_batch *batch, struct error *error)
{
    FOR_BATCH(s3_upload(s3, item->key, item->file, item->bytes, error));
}

recurd_status s3_download_each(struct s3 *s3, const struct s3_batch *batch, struct error *error)
{
    FOR_BATCH(s3_download(s3, item->key, item->file, item->bytes, error));
}

recurd_status s3_list_each(struct s3 *s3, const struct s3_batch *batch, s3_visit_fn *visit,
                           void *context, struct error *error)
{
    (void)s3;
    FOR_BATCH(list(item->key, (size_t)(item - batch->items), visit, context, error));
}
