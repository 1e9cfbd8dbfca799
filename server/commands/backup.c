/*
 * backup. The first request has the cache save, and link its files. Each request then reads the
 * next piece on libuv's pool. A backup that has expired, or given way to a later one, is `stale`.
 */
#include "server/io/backup.h"
#include "server/commands/cache_request.h"
#include "server/request/work.h"

enum {
    PIECE_BYTES = 512 << 10
};

struct piece {
    size_t bytes;
    char data[PIECE_BYTES];
};

static recurd_status read_piece(struct request *request)
{
    struct piece *piece = request->state;
    piece->bytes = sizeof piece->data;
    return backup_read(request->services->backup, piece->data, &piece->bytes, &request->error);
}

static void conclude(struct request *request)
{
    const struct piece *piece = request->state;
    struct backup *backup = request->services->backup;
    backup_release(backup);
    request_conclude(request, &(struct backup_reply){backup->number,
                                                     *backup->name ? backup->name : NULL,
                                                     backup->offset - (int64_t)piece->bytes,
                                                     {piece->data, piece->bytes}});
}

static void send_piece(struct request *request)
{
    if (request->error.status)
        conclude(request);
    else
        work_in_pool(request, read_piece, conclude);
}

static recurd_status link_files(void *context, struct error *error)
{
    return backup_link(((struct request *)context)->services->backup, error);
}

static void on_linked(void *context, const struct cache_result *result)
{
    send_piece(cache_request_note(context, result));
}

static recurd_status accept_backup(struct request *request)
{
    const int64_t number = ((const struct backup_request *)request->body)->backup;
    struct backup *backup = request->services->backup;
    struct error *error = &request->error;
    if (number != 0 && (number != backup->number || backup->is_busy || !backup->links))
        return error_set(error, RECURD_STALE,
                         "the backup has ended: another began, the daemon restarted, or it was not "
                         "read for a minute");
    uint64_t drawn = 0;
    if (!request_allocate(request, sizeof(struct piece)) || cache_draw_bits(&drawn, error) ||
        backup_claim(backup, error))
        return error->status;
    if (number == 0)
        backup->number = (int64_t)(drawn >> 1 | 1);
    if (number != 0 || cache_back_up(request->services->cache, link_files,
                                     &(struct cache_args){on_linked, request}, error))
        send_piece(request);
    return RECURD_OK;
}

const struct handler handle_backup = {.accept = accept_backup};
