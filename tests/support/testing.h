/* cmocka, with the headers that it expects first, and assertions about statuses and messages. */
#ifndef TESTS_SUPPORT_TESTING_H
#define TESTS_SUPPORT_TESTING_H

#include <ftw.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <cmocka.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

static inline void check_contains(const char *text, const char *part, const char *file, int line)
{
    if (!strstr(text, part))
        fail_msg("%s:%d: \"%s\" is not in \"%s\"", file, line, part, text);
}

#define assert_contains(text, part) check_contains(text, part, __FILE__, __LINE__)

static inline int remove_entry(const char *path, const struct stat *status, int kind,
                               struct FTW *place)
{
    (void)status, (void)kind, (void)place;
    return remove(path);
}

/* Returns 0 once the folder is gone. */
static inline int remove_tree(const char *folder)
{
    return nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

/* Use this in place of skip(). CI fails on a reason that is not in .ci/skips. */
#define skip_because(reason) (print_message("[  REASON  ] %s\n", reason), skip())

#endif
