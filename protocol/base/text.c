#include "protocol/base/text.h"

#include <stdint.h>
#include <string.h>

size_t text_read_character(const char *bytes, size_t available, uint32_t *character)
{
    static const uint32_t least[] = {[2] = 0x80, [3] = 0x800, [4] = 0x10000};
    const uint8_t lead = (uint8_t)bytes[0];
    *character = lead;
    if (lead < 0x80)
        return 1;

    const size_t length = 1U + (lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0);
    if (length == 1 || lead >= 0xf8 || length > available)
        return 0;
    uint32_t value = lead & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if (((uint8_t)bytes[i] & 0xc0) != 0x80)
            return 0;
        value = value << 6 | ((uint8_t)bytes[i] & 0x3fU);
    }
    *character = value;
    const bool surrogate = value >= 0xd800 && value <= 0xdfff;
    return value < least[length] || value > 0x10ffff || surrogate ? 0 : length;
}

bool text_is_utf8(const char *bytes, size_t length)
{
    for (size_t at = 0; at < length;) {
        uint32_t character = 0;
        const size_t taken = text_read_character(bytes + at, length - at, &character);
        if (taken == 0 || character == 0)
            return false;
        at += taken;
    }
    return true;
}

void text_make_printable(char *text)
{
    const size_t length = strlen(text);
    for (size_t at = 0; at < length;) {
        uint32_t character = 0;
        const size_t taken = text_read_character(text + at, length - at, &character);
        if (taken == 0 || character < 0x20 || (character >= 0x7f && character < 0xa0))
            text[at++] = '?';
        else
            at += taken;
    }
}
