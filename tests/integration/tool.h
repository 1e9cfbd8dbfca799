/* Runs recurd-cli and recurd-bench against one daemon, in a folder of the test's own. */
#ifndef TESTS_INTEGRATION_TOOL_H
#define TESTS_INTEGRATION_TOOL_H

#include "tests/support/testing.h"

#include <jansson.h>

enum {
    TOOL_TEXT_BYTES = 1 << 17
};

struct tool_result {
    int exit_status;
    char out[TOOL_TEXT_BYTES];
    char err[TOOL_TEXT_BYTES];
};

/* A group's set-up and tear-down. They make the folder current, and set RECURD_URL. */
int tool_set_up(void **state);
int tool_tear_down(void **state);

/* `words` is a program's name and its arguments, ending in NULL. The next run reuses the result. */
const struct tool_result *tool_run(bool on_terminal, const char *const *words);

#define CLI(...) tool_run(false, (const char *const[]){"recurd-cli", __VA_ARGS__, NULL})
#define LOAD(...) tool_run(false, (const char *const[]){"recurd-bench", "load", __VA_ARGS__, NULL})

/* Asserts success, and returns standard output. */
const char *tool_output(const struct tool_result *result);

/* Asserts success, and parses standard output. The next call frees the value. */
json_t *tool_json(const struct tool_result *result);

/* Asserts the exit status, and that standard error says `cause`. */
void tool_assert_failed(const struct tool_result *result, int exit_status, const char *cause);

/* One of the numbers of `recurd-cli info`. */
int64_t tool_daemon_figure(const char *name);

#endif
