#include "cache/remote/label.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <xxhash.h>

static struct label spell(XXH128_hash_t bits)
{
    struct label label;
    snprintf(label.text, sizeof label.text, "%016" PRIx64 "%016" PRIx64, bits.high64, bits.low64);
    return label;
}

/* The cache draws from the same source when it starts, and says so if there is none. */
struct label label_draw(void)
{
    XXH128_hash_t bits;
    const int failure = getentropy(&bits, sizeof bits);
    assert(!failure);
    return spell(bits);
}

struct label label_of_bytes(const void *bytes, size_t length)
{
    return spell(XXH3_128bits(bytes, length));
}

struct label label_of_text(const char *text)
{
    return label_of_bytes(text, strlen(text));
}
