/*
 * msgpack-c reserves room for as many values as an array claims to hold, so five bytes can cost
 * gigabytes. This walk allocates nothing, and proves first that every claimed value is there.
 */
#include "protocol/base/limits.h"
#include "protocol/wire/wire.h"

struct format {
    uint8_t prefix_bytes; /* of the big-endian count after the tag */
    uint8_t fixed_bytes;  /* that follow in any case */
    uint8_t values_per;   /* values for each unit of the count; 0 if it counts bytes */
    uint8_t count_in_tag;
};

enum {
    FIRST_TABLED_TAG = 0xc0,
    UNUSED_TAG = 0xc1
};

static struct format format_of(uint8_t tag)
{
    /* clang-format off */
    static const struct format tabled[32] = {
        {0}, {0}, {0}, {0},                                                   /* nil, -, bool */
        {1, 0, 0, 0}, {2, 0, 0, 0}, {4, 0, 0, 0},                             /* bin */
        {1, 1, 0, 0}, {2, 1, 0, 0}, {4, 1, 0, 0},                             /* ext */
        {0, 4, 0, 0}, {0, 8, 0, 0},                                           /* float */
        {0, 1, 0, 0}, {0, 2, 0, 0}, {0, 4, 0, 0}, {0, 8, 0, 0},               /* uint */
        {0, 1, 0, 0}, {0, 2, 0, 0}, {0, 4, 0, 0}, {0, 8, 0, 0},               /* int */
        {0, 2, 0, 0}, {0, 3, 0, 0}, {0, 5, 0, 0}, {0, 9, 0, 0}, {0, 17, 0, 0}, /* fixext */
        {1, 0, 0, 0}, {2, 0, 0, 0}, {4, 0, 0, 0},                             /* str */
        {2, 0, 1, 0}, {4, 0, 1, 0},                                           /* array */
        {2, 0, 2, 0}, {4, 0, 2, 0},                                           /* map */
    };
    /* clang-format on */
    if (tag < 0x80 || tag >= 0xe0)
        return (struct format){0};
    if (tag < 0x90)
        return (struct format){.values_per = 2, .count_in_tag = tag & 0x0f};
    if (tag < 0xa0)
        return (struct format){.values_per = 1, .count_in_tag = tag & 0x0f};
    if (tag < FIRST_TABLED_TAG)
        return (struct format){.count_in_tag = tag & 0x1f};
    return tabled[tag - FIRST_TABLED_TAG];
}

/* Steps over one value's own bytes, and says how many values it contains. */
static bool step(const uint8_t *bytes, size_t length, size_t *at, uint64_t *contained)
{
    const struct format format = format_of(bytes[(*at)++]);
    if (length - *at < format.prefix_bytes)
        return false;
    uint64_t count = format.count_in_tag;
    for (uint8_t i = 0; i < format.prefix_bytes; i++)
        count = count << 8 | bytes[(*at)++];

    const uint64_t payload = format.fixed_bytes + (format.values_per == 0 ? count : 0);
    *contained = count * format.values_per;
    if (length - *at < payload + *contained)
        return false;
    *at += payload;
    return true;
}

recurd_status wire_check_framing(const void *bytes, size_t length, struct error *error)
{
    const uint8_t *message = bytes;
    uint64_t owed[LIMIT_DEPTH + 1] = {1};
    uint64_t values = 1;
    size_t at = 0;
    for (int depth = 0; depth >= 0;) {
        if (owed[depth] == 0) {
            depth--;
            continue;
        }
        owed[depth]--;

        const size_t start = at;
        uint64_t contained = 0;
        if (at == length || !step(message, length, &at, &contained))
            return error_set(error, RECURD_MALFORMED,
                             "the message is truncated: the value at byte %zu does not end within "
                             "its %zu bytes",
                             start, length);
        if (message[start] == UNUSED_TAG)
            return error_set(error, RECURD_MALFORMED, "byte %zu is not msgpack", start);
        values += contained;
        if (values > LIMIT_VALUES)
            return error_set(error, RECURD_TOO_LARGE,
                             "the message has more than %d values; send a tensor's data as bin",
                             LIMIT_VALUES);
        if (contained > 0 && depth == LIMIT_DEPTH)
            return error_set(error, RECURD_TOO_LARGE, "the message is nested more than %d deep",
                             LIMIT_DEPTH);
        if (contained > 0)
            owed[++depth] = contained;
    }
    if (at < length)
        return error_set(error, RECURD_MALFORMED,
                         "the message is not one msgpack value: %zu trailing bytes follow byte %zu",
                         length - at, at);
    return RECURD_OK;
}
