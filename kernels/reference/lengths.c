#include "kernels/reference/lengths.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

static bool take_symbol(const char **text, const char *symbol)
{
    *text += strspn(*text, " \t");
    if (strncmp(*text, symbol, strlen(symbol)) != 0)
        return false;
    *text += strlen(symbol);
    return true;
}

static bool take_number(const char **text, long long *number)
{
    *text += strspn(*text, " \t");
    if (!isdigit((unsigned char)**text))
        return false;
    char *end = NULL;
    *number = strtoll(*text, &end, 10);
    *text = end;
    return true;
}

static bool take_term(const char **text, long long *count, long long *length)
{
    *count = 1;
    if (!take_number(text, length))
        return false;
    if (!take_symbol(text, "x") && !take_symbol(text, "X") && !take_symbol(text, "*") &&
        !take_symbol(text, "×"))
        return true;
    *count = *length;
    return take_number(text, length) && *count > 0;
}

static recurd_status append(struct lengths *lengths, long long count, long long length,
                            struct error *error)
{
    if (count > LENGTHS_MAX_SEQUENCES - lengths->sequences)
        return error_set(error, RECURD_INVALID, "more than %d sequences", LENGTHS_MAX_SEQUENCES);
    if (length > (INT32_MAX - lengths->tokens) / count)
        return error_set(error, RECURD_INVALID, "more than %d tokens", INT32_MAX);
    int32_t *grown = realloc(lengths->cu_seqlens, (lengths->sequences + count + 1) * sizeof *grown);
    if (!grown)
        return error_set(error, RECURD_NO_MEMORY, "out of memory");

    lengths->cu_seqlens = grown;
    grown[0] = 0;
    for (long long i = 0; i < count; i++) {
        lengths->tokens += (int32_t)length;
        grown[++lengths->sequences] = lengths->tokens;
    }
    if (length < lengths->shortest)
        lengths->shortest = (int32_t)length;
    if (length > lengths->longest)
        lengths->longest = (int32_t)length;
    return RECURD_OK;
}

static recurd_status take_terms(const char *text, struct lengths *lengths, struct error *error)
{
    long long count = 0;
    long long length = 0;
    while (take_term(&text, &count, &length)) {
        if (append(lengths, count, length, error) != RECURD_OK)
            return error->status;
        if (!take_symbol(&text, "+")) {
            if (*text == '\0')
                return RECURD_OK;
            break;
        }
    }
    return error_set(error, RECURD_INVALID, "write whole numbers, as in 8192, 1024+7168 or 8x1024");
}

recurd_status lengths_parse(const char *text, struct lengths *lengths, struct error *error)
{
    *lengths = (struct lengths){.shortest = INT32_MAX};
    if (take_terms(text, lengths, error) == RECURD_OK)
        return RECURD_OK;
    lengths_free(lengths);
    return error_wrap(error, "lengths \"%.80s\"", text);
}

void lengths_free(struct lengths *lengths)
{
    free(lengths->cu_seqlens);
    *lengths = (struct lengths){0};
}
