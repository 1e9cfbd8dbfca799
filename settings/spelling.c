#include "settings/spelling.h"

#include "protocol/base/size.h"

#include <ctype.h>
#include <string.h>

enum {
    MAX_LENGTH = 48,
    MIN_PART_LENGTH = 3
};

static int fold(char character)
{
    return character == '_' ? '-' : tolower((unsigned char)character);
}

static bool starts_alike(const char *a, const char *b, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (fold(a[i]) != fold(b[i]))
            return false;
    return true;
}

bool spelling_is_same(const char *typed, size_t length, const char *name)
{
    return strlen(name) == length && starts_alike(typed, name, length);
}

/* The fewest insertions, deletions, changes and swaps of neighbours that turn `a` into `b`. */
static size_t count_edits(const char *a, size_t a_length, const char *b, size_t b_length)
{
    size_t edits[MAX_LENGTH + 1][MAX_LENGTH + 1];
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            if (i == 0 || j == 0) {
                edits[i][j] = i + j;
                continue;
            }
            edits[i][j] = size_min(size_min(edits[i - 1][j], edits[i][j - 1]) + 1,
                                   edits[i - 1][j - 1] + (fold(a[i - 1]) != fold(b[j - 1])));
            if (i > 1 && j > 1 && fold(a[i - 1]) == fold(b[j - 2]) &&
                fold(a[i - 2]) == fold(b[j - 1]))
                edits[i][j] = size_min(edits[i][j], edits[i - 2][j - 2] + 1);
        }
    }
    return edits[a_length][b_length];
}

static bool contains(const char *whole, size_t whole_length, const char *part, size_t part_length)
{
    for (size_t at = 0; part_length >= MIN_PART_LENGTH && at + part_length <= whole_length; at++)
        if (starts_alike(whole + at, part, part_length))
            return true;
    return false;
}

void spelling_consider(struct spelling_guess *guess, const char *name)
{
    const size_t length = strlen(name);
    if (guess->length > MAX_LENGTH || length > MAX_LENGTH)
        return;
    const size_t distance = count_edits(guess->typed, guess->length, name, length);
    const bool is_slip = distance <= 1 + length / 6;
    const bool related = contains(name, length, guess->typed, guess->length) ||
                         contains(guess->typed, guess->length, name, length);
    if ((is_slip || related) && (!guess->best || distance < guess->distance)) {
        guess->best = name;
        guess->distance = distance;
        guess->is_slip = is_slip;
    }
}
