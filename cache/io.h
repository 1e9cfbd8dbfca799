/*
 * All that the cache needs from outside: clocks, threads, copies between tiers, one folder on a
 * disk, and an object store. The daemon supplies real ones. tests/sim supplies ones that it steps,
 * fails and cuts off, so the cache must not reach any of these in another way.
 */
#ifndef CACHE_IO_H
#define CACHE_IO_H

#include "protocol/base/error.h"
#include "protocol/formats/cargo.h"
#include "protocol/ops/op.h"

#include <stdint.h>

enum {
    IO_ALIGNMENT = 4096, /* of every buffer and offset that is read or written */
    IO_NAME_BYTES = 48,
    IO_MOST_EXPECTED = 256,
    IO_READERS = 4,
    IO_KEY_BYTES = 256,
    IO_PAGE_NAME_BYTES = 65
};

/* Each kind of work has its own threads, so that fast work never queues behind slow work. */
enum io_thread {
    IO_THREAD_MEMORY, /* copies within and between the device and the host */
    IO_THREAD_DISK,
    IO_THREAD_READ, /* reads pages, whose files are never renamed */
    IO_THREAD_PART, /* copies between memory and callers' buffers */
    IO_THREAD_SLOT, /* tasks that read or write one slot */
    IO_THREAD_ASK,  /* small requests to the store */
    IO_THREAD_SEND,
    IO_THREAD_FETCH,
    IO_THREAD_COUNT
};

/* How many threads of a kind may work at once. */
static inline int32_t io_thread_width(enum io_thread thread)
{
    return (const int32_t[IO_THREAD_COUNT]){1, 1, IO_READERS, 16, 1, 20, 8, 4}[thread];
}

enum {
    IO_WORKERS = 55 /* the sum of the widths */
};

/* Workers number the threads, kind by kind. This is the first of a kind. */
static inline int32_t io_first_worker(enum io_thread thread)
{
    int32_t worker = 0;
    for (enum io_thread earlier = 0; earlier < thread; earlier++)
        worker += io_thread_width(earlier);
    return worker;
}

typedef void io_work_fn(void *argument);

/* Returns an errno value, which ends the listing, or 0. */
typedef int io_visit_fn(void *argument, const char *name);

struct io_names {
    char names[IO_MOST_EXPECTED][IO_NAME_BYTES];
    size_t count;
};

/* Selects sequences and shared prefixes of one tenant. A condition that is NULL always holds. */
struct cache_filter {
    const char *tenant;
    const char *model;
    const char *salt;      /* a sequence matches if any of its checkpoints has it */
    const char *id_prefix; /* no shared prefix matches, since it has no id */
};

struct cache_erased {
    int64_t sequences;
    int64_t prefixes;
    int64_t published_prefixes;
};

/* The store */

struct store;

struct store_model {
    const char *name;
    const char *revision;
};

enum store_standing {
    STORE_ABSENT,
    STORE_OURS,
    STORE_FOREIGN,
    STORE_DELETED /* this directory's copy was in the store, and another daemon removed it */
};

struct store_prefix {
    const char *tenant;
    struct store_model model;
    const char *salt;
    const void *tokens; /* little-endian int32_t */
    size_t token_count;
    struct context context;
};

struct store_match {
    size_t token_count; /* 0 if nothing matches */
    int64_t bytes;
    char key[IO_KEY_BYTES];
};

struct store_page {
    char name[IO_PAGE_NAME_BYTES]; /* in hexadecimal */
    char file[IO_NAME_BYTES];      /* in the state directory */
    char source[IO_NAME_BYTES];    /* this and the next are set by a download of the state */
    int64_t bytes;
};

/* A state's file, and the pages that it needs. The store opens their files through `io`. */
struct store_state {
    const struct cache_io *io;
    int file;
    struct store_page *pages; /* from malloc(); a download replaces them */
    size_t page_count;
};

struct store_traffic {
    int64_t requests;
    int64_t retries;
    int64_t sent_bytes;
    int64_t received_bytes;
};

/*
 * An `id` is "TENANT/ID", and files come from open_handle(). Calls block, and only look() may
 * overlap another call on the same id. RECURD_STORAGE means that the store could not be reached;
 * a write may then have happened all the same.
 */
struct store_io {
    struct store *store; /* NULL if there is none */

    /* RECURD_CONFLICT if the store has the id under another model. `model` may be NULL. */
    recurd_status (*look)(struct store *store, const char *id, const struct store_model *model,
                          enum store_standing *standing, struct error *error);

    /*
     * Becomes the owner, writes the state to its file, synced, and lists its pages. Any older copy
     * must be gone from the directory first, since it would count as the owner's.
     */
    recurd_status (*take)(struct store *store, const char *id, const struct store_model *model,
                          struct store_state *state, struct error *error);

    /* Makes this the sequence's state. RECURD_CONFLICT if another daemon took or deleted it. */
    recurd_status (*save)(struct store *store, const char *id, const struct store_model *model,
                          const struct store_state *state, struct error *error);

    /* RECURD_NOT_FOUND if it is absent. With `if_ours`, another owner's sequence is left alone. */
    recurd_status (*remove)(struct store *store, const char *id, bool if_ours, struct error *error);

    recurd_status (*publish)(struct store *store, const struct store_prefix *prefix,
                             const struct store_state *state, struct error *error);

    /* The longest published prefix with over `least` tokens, by hash. Compare its file's ids. */
    recurd_status (*match)(struct store *store, const struct store_prefix *prefix, size_t least,
                           struct store_match *match, struct error *error);
    recurd_status (*fetch)(struct store *store, const struct store_match *match,
                           struct store_state *state, struct error *error);

    /* Creates and syncs the file of each page that names one. RECURD_NOT_FOUND if one has gone. */
    recurd_status (*fetch_pages)(struct store *store, const struct store_state *state,
                                 struct error *error);

    /* Removes all that matches, whoever owns it, and adds to the counts. It reads every head. */
    recurd_status (*erase)(struct store *store, const struct cache_filter *filter,
                           struct cache_erased *erased, struct error *error);

    /* A read that succeeds if the store answers. `intact` is false if the bucket was emptied. */
    recurd_status (*probe)(struct store *store, bool *intact, struct error *error);

    /* Removes what dead daemons left behind, and expired prefixes. A large store is visited in
     * part. */
    recurd_status (*sweep)(struct store *store, int64_t *removed, struct error *error);

    /*
     * The rest sends nothing, so the loop may call it. remembers() says whether this directory has
     * exchanged the sequence with the store as `file`; or, if that is -1, any part of it.
     */
    bool (*remembers)(struct store *store, const char *id, int file);
    void (*forget)(struct store *store, const char *id);
    struct store_traffic (*traffic)(struct store *store);
    void (*cancel)(struct store *store); /* every call fails at once, those under way too */
};

struct store_config {
    const char *url;
    const char *endpoint; /* this and the next are as for s3_address_parse() */
    const char *addressing;
    const char *state_dir;
    int64_t timeout_ms;
    int64_t abandoned_ms; /* an upload of this age will never be finished */
    int64_t expiry_ms;    /* 0, or the age at which a published prefix is removed */
};

/* The S3 store of cache/remote. It refuses a server that ignores conditional writes. */
recurd_status store_io_open(const struct store_config *config, struct store_io *io,
                            struct error *error);
void store_io_close(struct store_io *io);

/* That its threads can have open at once. */
int64_t store_io_most_descriptors(void);

/* Sends nothing. `endpoint` may be NULL. */
recurd_status store_io_check_address(const char *url, const char *endpoint, struct error *error);

struct cache_io {
    void *context;

    /* On the loop. */
    int64_t (*now_ms)(void *context);  /* monotonic */
    int64_t (*date_us)(void *context); /* since 1970 */
    void (*warn)(void *context, const char *message);

    /* Runs `work` on a worker that is idle, and later `done` on the loop. */
    void (*run)(void *context, int32_t worker, io_work_fn *work, io_work_fn *done, void *argument);

    /* On a worker before IO_THREAD_SLOT. A copy is queued, and must be awaited. A copy from NULL
     * writes zeros. */
    recurd_status (*copy)(void *context, int32_t worker, void *to, const void *from, size_t bytes,
                          struct error *error);
    recurd_status (*await_copies)(void *context, int32_t worker, struct error *error);

    /* Only if the cache has folding rooms. A fold is queued among the thread's copies. */
    size_t (*ring_bytes)(void *context, const struct op_shape *shape);
    recurd_status (*fold)(void *context, int32_t worker, const struct op_shape *shape, void *block,
                          void *ring, struct error *error);

    /*
     * On the disk's thread, or before there is any work. Each returns an errno value, or 0. One
     * file is open at a time, and has at most one read or write started and not finished. A buffer
     * has room for its bytes rounded up to IO_ALIGNMENT.
     */
    int (*open)(void *context, const char *name, size_t *bytes);
    int (*create)(void *context, const char *name, size_t bytes);
    int (*start_read)(void *context, void *buffer, size_t bytes, size_t offset);
    int (*start_write)(void *context, const void *buffer, size_t bytes, size_t offset);
    int (*finish)(void *context); /* returns 0 if nothing was started */
    int (*sync)(void *context);
    int (*close)(void *context);

    /* With its own context, each IO_THREAD_READ may call open, start_read, finish and close. */
    void *readers[IO_READERS];

    int (*rename)(void *context, const char *from, const char *to);
    int (*remove)(void *context, const char *name);
    int (*sync_folder)(void *context);
    int (*list)(void *context, io_visit_fn *visit, void *argument);

    /* On the loop, while the disk's thread is idle: what further files could take. */
    size_t (*free_bytes)(void *context);

    /* On the loop or the store's threads. A handle keeps its file, whatever becomes of the name. */
    int (*open_handle)(void *context, const char *name, bool creates, int *file);
    void (*close_handle)(void *context, int file);

    /* A hint, which may be NULL: the start and the end of these files will soon be read. */
    void (*expect)(void *context, const struct io_names *files);

    /*
     * May be NULL. On the loop, while the memory thread is idle: queues a copy from pinned memory.
     * It runs beside that thread's next copies, in no order with them, and is awaited with them.
     */
    recurd_status (*copy_ahead)(void *context, void *to, const void *from, size_t bytes,
                                struct error *error);

    struct store_io remote;
};

#endif
