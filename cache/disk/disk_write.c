#include "cache/disk/disk.h"

#include "protocol/base/size.h"

#include <stdlib.h>
#include <string.h>

/* Fills one piece while the other is written. */
struct outflow {
    const struct cache *cache;
    const struct io_request *request; /* NULL if nothing has to be copied by the device */
    struct file_name name;
    struct state_writer *writer; /* NULL, or is fed each piece */
    size_t offset;               /* in the file, of the piece that is being filled */
    size_t filled;
    size_t turn;
};

static recurd_status write_failure(const struct outflow *flow, int failure, struct error *error)
{
    return state_dir_failure(failure, "write", flow->name.text, error);
}

static char *piece_of(const struct outflow *flow)
{
    return flow->cache->staging.base + flow->turn * flow->cache->config.piece_bytes;
}

static recurd_status flush(struct outflow *flow, struct error *error)
{
    const struct cache_io *io = &flow->cache->io;
    if (flow->filled == 0)
        return RECURD_OK;
    if (flow->request && io_request_await(flow->request, RECURD_OK, error))
        return error->status;
    if (flow->writer)
        state_writer_feed(flow->writer, piece_of(flow), flow->filled);
    if (write_failure(flow, io->finish(io->context), error) ||
        write_failure(
            flow, io->start_write(io->context, piece_of(flow), flow->filled, flow->offset), error))
        return error->status;
    flow->offset += flow->filled;
    flow->filled = 0;
    flow->turn ^= 1;
    return RECURD_OK;
}

static recurd_status pour(struct outflow *flow, struct span span, bool by_device,
                          struct error *error)
{
    const size_t piece_bytes = flow->cache->config.piece_bytes;
    for (size_t done = 0; done < span.bytes;) {
        const struct span part = {piece_of(flow) + flow->filled,
                                  span.from ? (const char *)span.from + done : NULL,
                                  size_min(span.bytes - done, piece_bytes - flow->filled)};
        if (!part.from)
            memset(part.to, 0, part.bytes);
        else if (!by_device)
            memcpy(part.to, part.from, part.bytes);
        else if (io_request_queue_copy(flow->request, part, error))
            return error->status;
        done += part.bytes;
        flow->filled += part.bytes;
        if (flow->filled == piece_bytes && flush(flow, error))
            return error->status;
    }
    return RECURD_OK;
}

static recurd_status create(const struct outflow *flow, size_t bytes, struct error *error)
{
    const struct cache_io *io = &flow->cache->io;
    return state_dir_failure(io->create(io->context, flow->name.text, bytes), "create",
                             flow->name.text, error);
}

/* Returns the first failure: `status`, or its own. */
static recurd_status close_file(struct outflow *flow, recurd_status status, bool syncs,
                                struct error *error)
{
    const struct cache_io *io = &flow->cache->io;
    if (status == RECURD_OK)
        status = flush(flow, error);
    int failure = io->finish(io->context);
    if (!status && !failure && syncs)
        failure = io->sync(io->context);
    const int closing = io->close(io->context);
    return status ? status : write_failure(flow, failure ? failure : closing, error);
}

recurd_status disk_write(const struct cache *cache, struct file_name name, const struct span *spans,
                         size_t count, struct error *error)
{
    struct outflow flow = {cache, .name = name};
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += spans[i].bytes;
    if (create(&flow, bytes, error))
        return error->status;
    recurd_status status = RECURD_OK;
    for (size_t i = 0; status == RECURD_OK && i < count; i++)
        status = pour(&flow, spans[i], false, error);
    return close_file(&flow, status, true, error);
}

static recurd_status pour_data(struct outflow *flow, const struct state_contents *contents,
                               struct error *error)
{
    const struct span *spans = flow->request->spans;
    const struct span tokens = {NULL, contents->tokens, contents->token_count * sizeof(int32_t)};
    const struct span context = {NULL, contents->context.spans,
                                 contents->context.count * sizeof *contents->context.spans};
    if (pour(flow, spans[0], true, error) || pour(flow, spans[1], false, error) ||
        pour(flow, tokens, false, error) || pour(flow, context, false, error))
        return error->status;
    for (size_t layer = 0; layer < contents->slot.layer_count; layer++) {
        const struct state_draft *draft = &contents->slot.layers[layer].draft;
        if (pour(flow, (struct span){NULL, draft->data, draft->bytes}, false, error))
            return error->status;
    }
    return flush(flow, error);
}

/* The header holds the checksums, so it is written last. */
static recurd_status pour_header(struct outflow *flow, size_t bytes, struct error *error)
{
    struct state_writer *writer = flow->writer;
    void *header = malloc(bytes);
    if (!header)
        return error_set(error, RECURD_NO_MEMORY, "no memory to write %s", flow->name.text);
    flow->writer = NULL;
    flow->offset = 0;
    const bool failed = state_writer_finish(writer, header, error) ||
                        pour(flow, (struct span){NULL, header, bytes}, false, error);
    free(header);
    return failed ? error->status : RECURD_OK;
}

static recurd_status write_contents(struct io_request *request,
                                    const struct state_contents *contents, struct error *error)
{
    struct state_writer *writer = NULL;
    size_t header_bytes = 0;
    size_t data_bytes = 0;
    if (state_writer_begin(contents, &writer, &header_bytes, &data_bytes, error))
        return error->status;
    request->file_bytes = header_bytes + data_bytes;
    struct outflow flow = {request->cache, request,
                           state_dir_file_name(request->written->number, FILE_SCRATCH), writer,
                           header_bytes};
    recurd_status status = create(&flow, request->file_bytes, error);
    if (status == RECURD_OK) {
        if (pour_data(&flow, contents, error) || pour_header(&flow, header_bytes, error))
            status = error->status;
        status = close_file(&flow, status, request->written->synced, error);
    }
    state_writer_free(writer);
    return status;
}

static recurd_status write_state(struct io_request *request, json_t *notes, struct error *error)
{
    const struct snapshot *snapshot = request->target;
    const struct checkpoint *described = request->described;
    struct state_contents contents = {.id = request->id,
                                      .attachments = snapshot->attachments.entries,
                                      .attachment_count = snapshot->attachments.count,
                                      .base = request->base_number,
                                      .notes = notes};
    if (!request->omits_pages) {
        contents.attachment_pages = snapshot->attachments.pages;
        contents.below = snapshot->last_page;
        contents.paging = snapshot->paging;
    }
    prompt_describe(described ? described->tokens : NULL, &contents);
    contents.tokens_are_paged = contents.token_count > 0 && contents.paging.page_tokens > 0;
    if (contents.tokens_are_paged)
        contents.token_count = 0;
    const bool failed =
        model_describe_slot(snapshot->model, snapshot->positions,
                            described ? described->drafts : NULL, &contents.slot, error) ||
        write_contents(request, &contents, error);
    free((void *)contents.slot.layers);
    return failed ? error->status : RECURD_OK;
}

static recurd_status write_page(struct io_request *request, json_t *notes, struct error *error)
{
    const struct snapshot *snapshot = request->target;
    const struct state_contents contents = {
        .slot = {snapshot->model->name, snapshot->model->revision},
        .tokens = snapshot->page->ids,
        .token_count = snapshot->page->token_count,
        .name = snapshot->page->name,
        .below = snapshot->page->parent,
        .page_bytes = snapshot->bytes,
        .notes = notes};
    return write_contents(request, &contents, error);
}

recurd_status disk_name_page(const struct io_request *request, struct error *error)
{
    const struct cache_io *io = &request->cache->io;
    const struct file_name from = state_dir_file_name(request->written->number, FILE_SCRATCH);
    const struct file_name to = state_dir_file_name(request->written->number, FILE_PAGE);
    return state_dir_failure(io->rename(io->context, from.text, to.text), "rename", from.text,
                             error);
}

recurd_status disk_write_snapshot(struct io_request *request, struct error *error)
{
    const struct checkpoint *described = request->described;
    json_t *notes =
        json_pack("{s:s*, s:s, s:o, s:o}", NOTE_SHARED, described && described->shared ? "1" : NULL,
                  NOTE_TENANT, request->target->model->tenant, NOTE_SERIAL,
                  json_sprintf("%llu", (unsigned long long)request->written->serial), NOTE_EDITION,
                  json_sprintf("%llu", (unsigned long long)request->written->edition));
    if (!notes)
        return error_set(error, RECURD_NO_MEMORY, "no memory to write a state file");
    const recurd_status status =
        (request->target->page ? write_page : write_state)(request, notes, error);
    json_decref(notes);
    return status;
}
