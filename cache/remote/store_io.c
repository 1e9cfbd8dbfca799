/* The S3 store of store.h, as the table of io.h. */
#include "cache/remote/s3/http.h"
#include "cache/remote/store.h"

#include <stdlib.h>

_Static_assert((int)IO_KEY_BYTES == (int)S3_KEY_BYTES, "a match holds an object's key");

static bool remembers(struct store *store, const char *id, int file)
{
    return file < 0 ? store_may_have(store, id) : notes_match(&store->notes, id, file, NULL);
}

static void forget(struct store *store, const char *id)
{
    notes_forget(&store->notes, id);
}

static struct store_traffic traffic(struct store *store)
{
    const struct s3_counts counts = s3_count(store->s3);
    return (struct store_traffic){counts.requests, counts.retries, counts.sent_bytes,
                                  counts.received_bytes};
}

static void cancel(struct store *store)
{
    s3_cancel(store->s3);
}

recurd_status store_io_open(const struct store_config *config, struct store_io *io,
                            struct error *error)
{
    *io = (struct store_io){malloc(sizeof *io->store),
                            store_look,
                            store_take,
                            store_save,
                            store_remove,
                            store_publish,
                            store_match,
                            store_fetch,
                            store_fetch_pages,
                            store_erase,
                            store_is_intact,
                            store_sweep,
                            remembers,
                            forget,
                            traffic,
                            cancel};
    if (!io->store)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the store");
    if (store_open(io->store, config, error) == RECURD_OK)
        return RECURD_OK;
    store_io_close(io);
    return error->status;
}

void store_io_close(struct store_io *io)
{
    if (io->store)
        store_close(io->store);
    free(io->store);
    io->store = NULL;
}

/* Each thread may have a session. One that moves pages also has a batch's files and a state's. */
int64_t store_io_most_descriptors(void)
{
    const int64_t movers = io_thread_width(IO_THREAD_SEND) + io_thread_width(IO_THREAD_FETCH);
    const int64_t sessions = io_thread_width(IO_THREAD_ASK) + movers + 2 * HTTP_IDLE_SESSIONS;
    return sessions * HTTP_SESSION_DESCRIPTORS + movers * (S3_BATCH_ITEMS + 1);
}

recurd_status store_io_check_address(const char *url, const char *endpoint, struct error *error)
{
    return s3_address_parse(url, endpoint, NULL, &(struct s3_address){0}, error);
}
