#include "cache/objects/core.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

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
