/* The words, numbers and marks of PTX. Text that is not as expected ends the process. */
#ifndef TESTS_EMULATOR_TOKENS_H
#define TESTS_EMULATOR_TOKENS_H

#include <stdbool.h>
#include <stdint.h>

struct token {
    const char *text;
    int length; /* 0 at the end */
};

struct token token_peek(const char *cursor);
struct token token_next(const char **cursor);
bool token_is(struct token token, const char *text);
bool token_equals(struct token a, struct token b);
bool token_is_number(struct token token);
bool token_accept(const char **cursor, const char *text);
void token_expect(const char **cursor, const char *text);
uint64_t token_number(const char **cursor); /* of a float, its bits */
_Noreturn void token_refuse(struct token token, const char *kind);

#endif
