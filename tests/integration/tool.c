#include "tests/integration/tool.h"

#include "tests/support/daemon.h"

#include <fcntl.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static struct daemon shared;
static char folder[] = "/tmp/recurd-tool-XXXXXX";
static json_t *parsed;

/* Paths in the environment must outlast the change of folder. */
static void make_absolute(const char *variable)
{
    char path[PATH_MAX];
    const char *value = getenv(variable);
    if (value && realpath(value, path))
        setenv(variable, path, 1);
}

int tool_set_up(void **state)
{
    (void)state;
    make_absolute("RECURD_BIN_DIR");
    make_absolute("RECURD_VECTORS");
    assert_non_null(mkdtemp(folder));
    assert_int_equal(chdir(folder), 0);
    daemon_start(&shared, NULL);
    return setenv("RECURD_URL", shared.url, 1);
}

int tool_tear_down(void **state)
{
    (void)state;
    json_decref(parsed);
    daemon_stop(&shared);
    return chdir("/") || remove_tree(folder);
}

static void read_and_close(int descriptor, char text[TOOL_TEXT_BYTES])
{
    size_t length = 0;
    for (ssize_t got; (got = read(descriptor, text + length, TOOL_TEXT_BYTES - 1 - length)) > 0;)
        length += (size_t)got;
    text[length] = '\0';
    close(descriptor);
}

/* Like pipe(), but the end for writing is a terminal. */
static int open_terminal(int ends[2])
{
    ends[0] = posix_openpt(O_RDWR | O_NOCTTY);
    if (ends[0] < 0 || grantpt(ends[0]) != 0 || unlockpt(ends[0]) != 0)
        return -1;
    ends[1] = open(ptsname(ends[0]), O_WRONLY | O_NOCTTY);
    return ends[1] < 0 ? -1 : 0;
}

const struct tool_result *tool_run(bool on_terminal, const char *const *words)
{
    static struct tool_result result;
    char program[PATH_MAX];
    int out[2] = {-1, -1};
    int err[2] = {-1, -1};
    process_find_program(words[0], program);
    if (on_terminal && open_terminal(out) != 0)
        skip_because("needs a pseudo-terminal");
    assert_true((on_terminal || pipe(out) == 0) && pipe(err) == 0);

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, out[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, err[1], STDERR_FILENO);
    pid_t child;
    assert_int_equal(posix_spawn(&child, program, &actions, NULL, (char *const *)words, environ),
                     0);
    posix_spawn_file_actions_destroy(&actions);
    close(out[1]);
    close(err[1]);
    read_and_close(out[0], result.out);
    read_and_close(err[0], result.err);
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    result.exit_status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    return &result;
}

const char *tool_output(const struct tool_result *result)
{
    if (result->exit_status != 0)
        fail_msg("exit status %d: %s", result->exit_status, result->err);
    return result->out;
}

json_t *tool_json(const struct tool_result *result)
{
    json_decref(parsed);
    parsed = NULL;
    parsed = json_loads(tool_output(result), 0, NULL);
    if (!parsed)
        fail_msg("not JSON: %s", result->out);
    return parsed;
}

void tool_assert_failed(const struct tool_result *result, int exit_status, const char *cause)
{
    assert_contains(result->err, cause);
    assert_int_equal(result->exit_status, exit_status);
}

int64_t tool_daemon_figure(const char *name)
{
    json_t *info = json_loads(tool_output(CLI("--json", "info")), 0, NULL);
    assert_true(json_is_integer(json_object_get(info, name)));
    const int64_t figure = json_integer_value(json_object_get(info, name));
    json_decref(info);
    return figure;
}
