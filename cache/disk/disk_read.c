#include "cache/disk/disk.h"

#include "protocol/base/size.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

static recurd_status read_failure(const struct disk_reader *file, int failure, struct error *error)
{
    return state_dir_failure(failure, "read", file->name.text, error);
}

/* Reader 0 is the disk's own thread. */
static recurd_status open_as(const struct cache *cache, size_t reader, struct file_name name,
                             struct disk_reader *file, struct error *error)
{
    *file = (struct disk_reader){
        cache, name, .context = reader == 0 ? cache->io.context : cache->io.readers[reader - 1],
        .staging = cache->staging.base + cache_staging_offset(&cache->config, reader),
        .piece_bytes = cache_piece_bytes(&cache->config, reader)};
    const int failure = cache->io.open(file->context, name.text, &file->bytes);
    if (failure == ENOENT)
        return error_set(error, RECURD_DAMAGED, "it is no longer there");
    return read_failure(file, failure, error);
}

recurd_status disk_open(const struct cache *cache, struct file_name name, struct disk_reader *file,
                        struct error *error)
{
    return open_as(cache, 0, name, file, error);
}

void disk_close(const struct disk_reader *file)
{
    const struct cache_io *io = &file->cache->io;
    io->finish(file->context);
    io->close(file->context);
}

static int start_piece(const struct disk_reader *file, char *piece, size_t offset, size_t end)
{
    const struct cache *cache = file->cache;
    if (offset >= end)
        return 0;
    return cache->io.start_read(file->context, piece, size_min(file->piece_bytes, end - offset),
                                offset);
}

/* Into the start of the staging buffer. */
static recurd_status read_piece(const struct disk_reader *file, size_t offset, size_t end,
                                struct error *error)
{
    const struct cache *cache = file->cache;
    const int failure = start_piece(file, file->staging, offset, end);
    return read_failure(file, failure ? failure : cache->io.finish(file->context), error);
}

recurd_status disk_read(const struct disk_reader *file, size_t offset, size_t bytes, void **data,
                        struct error *error)
{
    const size_t end = offset + bytes;
    char *to = *data = malloc(bytes + 1);
    if (!to)
        return error_set(error, RECURD_NO_MEMORY, "no memory to read %s", file->name.text);
    while (offset < end) {
        const size_t skipped = offset % IO_ALIGNMENT;
        const size_t count = size_min(file->piece_bytes - skipped, end - offset);
        if (read_piece(file, offset - skipped, end, error)) {
            free(*data);
            *data = NULL;
            return error->status;
        }
        to = mempcpy(to, file->staging + skipped, count);
        offset += count;
    }
    return RECURD_OK;
}

recurd_status disk_read_header(const struct disk_reader *file, struct state_file *state,
                               struct error *error)
{
    const size_t first_bytes = size_min(file->bytes, IO_ALIGNMENT);
    const char *start = file->staging;
    void *longer = NULL;
    size_t bytes = 0;
    *state = (struct state_file){0};
    if (read_piece(file, 0, first_bytes, error) ||
        state_file_header_bytes(start, file->bytes, &bytes, error) ||
        (bytes > first_bytes && disk_read(file, 0, bytes, &longer, error)))
        return error->status;
    const recurd_status status =
        state_file_open(longer ? longer : start, bytes, file->bytes, state, error);
    free(longer);
    if (status || (state->checksums && bytes % IO_ALIGNMENT == 0))
        return status;
    state_file_close(state);
    return error_set(error, RECURD_DAMAGED, "its header is not one that the daemon wrote");
}

recurd_status disk_check_model(const struct state_file *state, const struct model *model,
                               struct error *error)
{
    struct state_slot slot;
    recurd_status status = model_describe_slot(model, NULL, NULL, &slot, error);
    if (status == RECURD_OK && state_file_check_slot(state, &slot, error))
        status = error->status = RECURD_DAMAGED;
    if (status == RECURD_OK && !state_file_has_snapshot(state, &slot))
        status = error_set(error, RECURD_DAMAGED, "it is not laid out as its model's slots are");
    free((void *)slot.layers);
    return status;
}

/* The part of the request's span that lies in a piece, which holds the data from `offset` on. */
static struct span overlap(const struct io_request *request, const char *piece, size_t offset,
                           size_t bytes)
{
    const size_t from = offset > request->offset ? offset : request->offset;
    const size_t to = size_min(offset + bytes, request->offset + request->spans[0].bytes);
    if (from >= to)
        return (struct span){0};
    return (struct span){(char *)request->spans[0].to + (from - request->offset),
                         piece + (from - offset), to - from};
}

/* Each tensor has its own checksum, so a slot can be read without its attachments. */
static size_t needed_bytes(const struct io_request *request, size_t data_bytes)
{
    const size_t slot_bytes = snapshot_bare_bytes(request->source);
    return request->offset + request->spans[0].bytes <= slot_bytes ? slot_bytes : data_bytes;
}

static recurd_status stream_in(const struct io_request *request, const struct disk_reader *file,
                               struct state_file *state, struct error *error)
{
    const struct cache *cache = request->cache;
    const size_t piece_bytes = file->piece_bytes;
    char *const pieces[] = {file->staging, file->staging + piece_bytes};
    const size_t start = state->header_bytes;
    const size_t end = start + needed_bytes(request, file->bytes - start);
    if (read_failure(file, start_piece(file, pieces[0], start, end), error))
        return error->status;
    for (size_t offset = start, i = 0; offset < end; offset += piece_bytes, i ^= 1) {
        const size_t bytes = size_min(piece_bytes, end - offset);
        if (read_failure(file, cache->io.finish(file->context), error) ||
            io_request_await(request, RECURD_OK, error) ||
            read_failure(file, start_piece(file, pieces[i ^ 1], offset + bytes, end), error) ||
            io_request_queue_copy(request, overlap(request, pieces[i], offset - start, bytes),
                                  error) ||
            state_file_feed(state, pieces[i], bytes, error))
            return error->status;
    }
    return RECURD_OK;
}

/* Checksums show that a file is intact. This shows that it has not been swapped for another. */
static recurd_status check_identity(const struct state_file *state,
                                    const struct io_request *request, struct error *error)
{
    const struct snapshot *snapshot = request->source;
    const struct page *page = snapshot->page;
    if (!page && disk_check_model(state, snapshot->model, error))
        return error->status;
    if (disk_note(state, NOTE_EDITION) != request->read.edition ||
        state->data_bytes < snapshot->bytes ||
        (page && memcmp(&state->name, &page->name, sizeof page->name) != 0))
        return error_set(error, RECURD_DAMAGED, "another file has taken its place");
    return RECURD_OK;
}

static recurd_status read_snapshot(const struct io_request *request, const struct disk_reader *file,
                                   struct error *error)
{
    struct state_file state;
    if (disk_read_header(file, &state, error))
        return error->status;
    const bool failed =
        check_identity(&state, request, error) || stream_in(request, file, &state, error);
    state_file_close(&state);
    return failed ? error->status : RECURD_OK;
}

recurd_status disk_read_snapshot(struct io_request *request, struct error *error)
{
    const struct disk_file *disk_file = &request->read;
    if (disk_file->number == 0)
        return error_set(error, RECURD_DAMAGED, "its file has been set aside");
    struct disk_reader file;
    recurd_status status =
        open_as(request->cache, (size_t)(request->worker - io_first_worker(IO_THREAD_DISK)),
                state_dir_file_name(disk_file->number, disk_file->role), &file, error);
    if (status == RECURD_OK) {
        status = read_snapshot(request, &file, error);
        disk_close(&file);
    }
    return status == RECURD_DAMAGED ? error_wrap(error, "%s is damaged", file.name.text) : status;
}

uint64_t disk_note(const struct state_file *state, const char *key)
{
    const char *text = safetensors_metadata(&state->tensors, key);
    return text ? strtoull(text, NULL, 10) : 0;
}
