#include "store/token.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>
#include <xxhash.h>

static struct token spell(XXH128_hash_t bits)
{
    struct token token;
    snprintf(token.text, sizeof token.text, "%016" PRIx64 "%016" PRIx64, bits.high64, bits.low64);
    return token;
}

/* The cache draws from the same source when it starts, and says so if there is none. */
struct token token_draw(void)
{
    XXH128_hash_t bits;
    const int failure = getentropy(&bits, sizeof bits);
    assert(!failure);
    return spell(bits);
}

struct token token_of_bytes(const void *bytes, size_t length)
{
    return spell(XXH3_128bits(bytes, length));
}

struct token token_of_text(const char *text)
{
    return token_of_bytes(text, strlen(text));
}
