/*
 * The slots and blocks of a tensor set that one transfer uses, and the copies that move them to or
 * from dense memory. A slot or a block that the tensors lack is RECURD_INVALID.
 *
 * The thread that moves the bytes has the tensors only between selection_enter() and
 * selection_leave(), and never waits for the daemon there. So another thread can close the
 * selection, and have the tensors back after at most a few copies, whatever the daemon does.
 */
#ifndef CLIENTS_C_TRANSFER_SELECTION_H
#define CLIENTS_C_TRANSFER_SELECTION_H

#include "clients/c/transfer/tensor_set.h"

struct selection {
    recurd_tensor_set *tensors; /* it has a reference */
    enum strided_direction direction;
    struct strided_copy *pieces; /* [layer_count, PIECE_KINDS], in their slots or in the snapshot */
    int32_t *blocks;             /* [block_lists, block_count]; NULL counts from 0 */
    size_t block_lists;
    size_t block_count;
    int64_t position; /* of the checkpoint */
    int64_t start;    /* of the tokens that move, like the end */
    int64_t end;
    struct device_event *ready; /* on the caller's stream; NULL once it has been reached */
    atomic_uint use;
};

/*
 * Reads the selection for a checkpoint at `position`, and queues its snapshot and its event on the
 * caller's stream. It needs selection_free() also after a failure.
 */
recurd_status selection_read(struct selection *selection, const recurd_selection *given,
                             const recurd_model *model, enum strided_direction direction,
                             int64_t position, struct error *error);
void selection_free(struct selection *selection);

/* Waits for the caller's stream. RECURD_CANCELLED once it is closed. Entering twice is harmless. */
recurd_status selection_enter(struct selection *selection, struct error *error);

/* All copies that were queued must be done. */
void selection_leave(struct selection *selection);

/* Any thread may call these two. A selection is over once it has been closed and left. */
void selection_close(struct selection *selection);
bool selection_is_over(const struct selection *selection);

/* Queues the copies between the layers and a slot's bytes at `dense`. */
recurd_status selection_queue_state(const struct selection *selection, struct device_stream *stream,
                                    const struct layout_reply *layout, char *dense,
                                    struct error *error);

/* Likewise for `count` pages from `first`, which are packed at `dense`. */
recurd_status selection_queue_pages(const struct selection *selection, struct device_stream *stream,
                                    int64_t first, int64_t count, char *dense, struct error *error);

#endif
