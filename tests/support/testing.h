/* cmocka, with the headers that it expects first, and assertions about statuses and messages. */
#ifndef TESTS_SUPPORT_TESTING_H
#define TESTS_SUPPORT_TESTING_H

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline void check_contains(const char *text, const char *part, const char *file, int line)
{
    if (!strstr(text, part))
        fail_msg("%s:%d: \"%s\" is not in \"%s\"", file, line, part, text);
}

#define assert_contains(text, part) check_contains(text, part, __FILE__, __LINE__)

/* Use this in place of skip(). CI fails on a reason that is not in .ci/skips. */
#define skip_because(reason) (print_message("[  REASON  ] %s\n", reason), skip())

#endif
