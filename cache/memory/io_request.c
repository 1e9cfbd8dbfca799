#include "cache/memory/io_request.h"

#include "protocol/base/size.h"

#include <string.h>

recurd_status io_request_queue_copy(const struct io_request *request, struct span span,
                                    struct error *error)
{
    const struct cache *cache = request->cache;
    const bool on_host = request->has_place && request->place.tier == TIER_HOST;
    if (!span.from && on_host &&
        span.bytes > 0) { /* a GPU need not be able to fill what is not its own */
        memset(span.to, 0, span.bytes);
        return RECURD_OK;
    }
    /* A GPU's driver would do this copy on the CPU too, but with its locks and an event. */
    if (span.from && on_host && host_has(&cache->staging, span.from)) {
        memcpy(span.to, span.from, span.bytes);
        return RECURD_OK;
    }
    while (span.bytes > 0) {
        const size_t bytes = size_min(host_run_bytes(&cache->host, span.to, span.bytes),
                                      host_run_bytes(&cache->host, span.from, span.bytes));
        struct span part = {span.to, span.from, bytes};
        if (rings_fold_first(&request->rings, &part, error) ||
            cache->io.copy(cache->io.context, request->worker, part.to, part.from, part.bytes,
                           error))
            return error->status;
        span.to = (char *)span.to + part.bytes;
        span.from = span.from ? (const char *)span.from + part.bytes : NULL;
        span.bytes -= part.bytes;
    }
    return RECURD_OK;
}

recurd_status io_request_await(const struct io_request *request, recurd_status queued,
                               struct error *error)
{
    const struct cache_io *io = &request->cache->io;
    struct error later;
    const recurd_status status =
        io->await_copies(io->context, request->worker, queued ? &later : error);
    return queued ? queued : status;
}
