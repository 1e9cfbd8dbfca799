#include "cache/objects/core.h"

#include "protocol/base/size.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

size_t cache_piece_bytes(const struct cache_config *config, size_t reader)
{
    return reader == 0 ? config->piece_bytes : size_round_up(config->piece_bytes / 2, IO_ALIGNMENT);
}

size_t cache_staging_offset(const struct cache_config *config, size_t reader)
{
    size_t offset = 0;
    while (reader > 0)
        offset += 2 * cache_piece_bytes(config, --reader);
    return offset;
}

recurd_status cache_draw_bits(uint64_t *bits, struct error *error)
{
    if (getentropy(bits, sizeof *bits) != 0)
        return error_set(error, RECURD_UNSUPPORTED, "the system gives no random numbers: %s",
                         strerror(errno));
    *bits += *bits == 0;
    return RECURD_OK;
}

uint64_t cache_next_serial(struct cache *cache)
{
    const uint64_t date = (uint64_t)cache->io.date_us(cache->io.context);
    cache->latest_serial = date > cache->latest_serial ? date : cache->latest_serial + 1;
    return cache->latest_serial;
}

void cache_warn(struct cache *cache, const char *format, ...)
{
    char message[2 * ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    cache->io.warn(cache->io.context, message);
}
