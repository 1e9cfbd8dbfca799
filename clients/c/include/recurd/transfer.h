/*
 * Pages, and whole checkpoints, between a caller's own tensors and the daemon. The conventions of
 * <recurd/recurd.h> hold.
 *
 * Describe the tensors once, as a tensor set. Then recurd_put() stores a shared checkpoint from
 * them, recurd_find() looks for the longest one that a prompt begins with, and recurd_fetch() reads
 * it back. None needs a sequence. Each returns at once, with a transfer that runs on the library's
 * own threads and connections. If the daemon fails, so does the transfer; the next connects anew.
 */
#ifndef RECURD_TRANSFER_H
#define RECURD_TRANSFER_H

#include <recurd/recurd.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct recurd_tensor_set recurd_tensor_set;
typedef struct recurd_transfer recurd_transfer;

/* The caller's tensors */

#define RECURD_VIEW_MAX_RANK 5

/* A tensor with any strides, aligned to its elements. */
typedef struct recurd_view {
    size_t size;
    void *data;            /* NULL for a part that the layer lacks */
    recurd_dtype dtype;    /* of a state or a window, which is converted to the layer's own type */
    int32_t element_bytes; /* of spare bytes or pages, which keep their bits: 1, 2, 4, 8 or 16 */
    int32_t rank;
    int64_t shape[RECURD_VIEW_MAX_RANK];
    int64_t strides[RECURD_VIEW_MAX_RANK]; /* in elements */
} recurd_view;

typedef struct recurd_tensor_set_args {
    size_t size;
    const char *device; /* of all the tensors: "cpu", the default, or "cuda:N" */

    /* Each is NULL, or has a view for each of the model's layers. Without states, only pages move.
     */
    const recurd_view *states;  /* [slots, value_heads, K, V] */
    const recurd_view *windows; /* [slots, conv_width - 1, channels], oldest first */
    const recurd_view *spares;  /* [slots, n], with spare_bytes in a row */
    bool state_v_first;         /* the states are [slots, value_heads, V, K] */

    /*
     * What belongs to tokens, such as attention's KV: each is [blocks, block_tokens, ...]. A page
     * holds the first tensor's rows for its tokens, dense, then the second's, and so on.
     */
    const recurd_view *pages;
    size_t page_count;
    int32_t page_tokens; /* 0 means block_tokens */
    const char *layout;  /* names the pages' types and shapes; only the same text can read them */
} recurd_tensor_set_args;

/* Checks the tensors against the model. It asks no daemon, and keeps nothing of the model's. */
RECURD_API recurd_status recurd_tensor_set_create(const recurd_model *model,
                                                  const recurd_tensor_set_args *args,
                                                  recurd_tensor_set **tensors);

/* Transfers that use the set go on. */
RECURD_API void recurd_tensor_set_release(recurd_tensor_set *tensors);

/* What the `snapshot` of a selection needs. */
RECURD_API size_t recurd_snapshot_bytes(const recurd_tensor_set *tensors);

/* Where one checkpoint lies in a tensor set. */
typedef struct recurd_selection {
    size_t size;
    recurd_tensor_set *tensors;

    const int32_t *slots; /* one for all layers, or one for each; none means slot 0 */
    size_t slot_count;

    /*
     * [block_lists, block_count]: the block of each `block_tokens` tokens, from token 0. There is
     * one list for all page tensors, or one for each. With none, the blocks are 0, 1, 2 and so on.
     */
    const int32_t *blocks;
    size_t block_count;
    size_t block_lists;

    /* The tokens whose pages are read. An `end` of 0 means the checkpoint's position. */
    int64_t start;
    int64_t end;

    /* The tensors are used only after the work that is on this stream now. It never has to wait. */
    void *stream;

    /*
     * For recurd_put(): NULL, or room on the device, aligned to 16 bytes, into which the stream
     * copies the states, windows and spare bytes. Its later work may then overwrite them.
     */
    void *snapshot;
} recurd_selection;

/* Pages of a sequence: see also `pages` in recurd_checkpoint_options */

/*
 * Holds the checkpoint at `position`, or the latest if that is negative, and starts to read from
 * its pages. The transfer is a fetch, as below.
 */
RECURD_API recurd_status recurd_fetch_pages(recurd_sequence *sequence, int64_t position,
                                            const recurd_selection *selection,
                                            recurd_transfer **transfer);

/* The daemon has the prefix's pages before `first`, and lacks the `count` from there on. */
RECURD_API recurd_status recurd_missing_pages(recurd_model *model, const recurd_prefix *prefix,
                                              const recurd_tensor_set *tensors, int64_t *first,
                                              int64_t *count);

/*
 * Transfers. Puts run in order, and so do fetches; neither waits for the other, or for a find.
 * RECURD_BUSY if 1,024 of one kind are waiting.
 */

typedef struct recurd_put_options {
    size_t size;
    const char *durability; /* "memory" or "disk"; with NULL, the disk follows in the background */
    bool publish;           /* it also goes to the store, as a prefix for other daemons */
} recurd_put_options;

/* Stores the checkpoint at the prefix's end. Only what the daemon lacks moves. */
RECURD_API recurd_status recurd_put(recurd_model *model, const recurd_prefix *prefix,
                                    const recurd_selection *selection,
                                    const recurd_put_options *options, recurd_transfer **transfer);

/*
 * Reads the checkpoint at exactly the prefix's end. The transfer ends with RECURD_NOT_FOUND if
 * there is none. After any other failure, the selection may hold anything.
 */
RECURD_API recurd_status recurd_fetch(recurd_model *model, const recurd_prefix *prefix,
                                      const recurd_selection *selection,
                                      recurd_transfer **transfer);

enum {
    RECURD_FIND_HOLD = 1 /* the hit is not evicted until the transfer is cancelled or freed */
};

/* Finds the longest start of the prefix at which all the models, such as ranks, have a checkpoint.
 */
RECURD_API recurd_status recurd_find(recurd_model *const *models, size_t model_count,
                                     const recurd_prefix *prefix, uint32_t flags,
                                     recurd_transfer **transfer);

/* Makes now the connections and buffers that the first put and the first fetch would. */
RECURD_API recurd_status recurd_prepare_transfers(recurd_model *model, recurd_tensor_set *tensors);

/* Whether it has ended, after a wait of up to `timeout_ms`. A negative one means no limit. */
RECURD_API bool recurd_transfer_done(recurd_transfer *transfer, int64_t timeout_ms);

/* Whether it has finished with the tensors, which is so at its end, or sooner. It never waits. */
RECURD_API bool recurd_transfer_source_done(recurd_transfer *transfer);

/*
 * Never waits. The transfer soon finishes with the tensors, even if the daemon hangs, and ends with
 * RECURD_CANCELLED unless it had moved everything. A find gives up its hold.
 */
RECURD_API void recurd_transfer_cancel(recurd_transfer *transfer);

typedef struct recurd_transfer_report {
    size_t size;
    int64_t position; /* of the checkpoint; 0 if a find missed */
    char tier[16];    /* the slowest that held a part of what was found or fetched */
    int64_t bytes;    /* that moved, like the pages */
    int64_t pages;
    int64_t elapsed_us; /* from the call to the end */
} recurd_transfer_report;

/* Waits for the end, and returns the transfer's status. `report` may be NULL. */
RECURD_API recurd_status recurd_transfer_wait(recurd_transfer *transfer,
                                              recurd_transfer_report *report);

/* Cancels a find. For a put or a fetch, it waits until the tensors are no longer used. */
RECURD_API void recurd_transfer_free(recurd_transfer *transfer);

#ifdef __cplusplus
}
#endif

#endif
