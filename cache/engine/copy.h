/*
 * Starts the I/O requests of an operation, and does their bookkeeping when they complete. The room
 * that they fill must have been found before. Each function returns RECURD_OK once it has started.
 *
 * A failed copy or write fails the operation, with two exceptions after which its step should look
 * again: a file that fails its checksums is set aside, and a disk that turns out to be full is
 * measured anew, once.
 */
#ifndef CACHE_ENGINE_COPY_H
#define CACHE_ENGINE_COPY_H

#include "cache/engine/cache_op.h"

/* Copies the request's spans, or does its own `work` instead. */
recurd_status copy_spans(struct cache_op *op, struct io_request request);

/* The same, but the first span's `from` is filled in from the source's fastest tier. */
recurd_status copy_fetch(struct cache_op *op, struct io_request request);

/* Copies a whole snapshot to a place that was taken for it. */
recurd_status copy_to_place(struct cache_op *op, struct snapshot *snapshot, struct place place);

/*
 * Writes a scratch file into the room that the operation has reserved: of the request's source, or
 * else of its target from its spans. The header names `owner`, if that is not NULL. The snapshot
 * gets the file as a copy, and `op->file_number` says which it is.
 */
recurd_status copy_to_file(struct cache_op *op, struct io_request request,
                           const struct sequence *owner, bool synced);

/*
 * Writes `op->file`, synced, for the operation's checkpoint: a link to `base`, or a full file. A
 * FILE_OVERTAKEN file is written from the slot and the attachments that the result's data holds.
 */
recurd_status copy_to_own_file(struct cache_op *op, struct disk_file *base);

/*
 * Writes a page's file into its share of the room that the operation has reserved. The bytes come
 * from the page's own copy if `from` is NULL.
 */
recurd_status copy_page_to_file(struct cache_op *op, struct snapshot *page, const void *from);

/* Writes a snapshot to the disk, outside any reservation, so that it can leave memory. */
recurd_status copy_spill(struct cache_op *op, struct snapshot *snapshot);

/* Turns the start of a call into the status of a step that is to run again afterwards. */
static inline recurd_status copy_then_repeat(recurd_status started)
{
    return started ? started : CACHE_WAIT;
}

#endif
