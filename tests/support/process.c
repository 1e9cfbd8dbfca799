#include "tests/support/process.h"

#include "tests/support/testing.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    SILENCE_MS = 120000
};

void process_find_program(const char *name, char path[PATH_MAX])
{
    char own[PATH_MAX] = {0};
    const char *folder = getenv("RECURD_BIN_DIR");
    if (!folder) {
        assert_true(readlink("/proc/self/exe", own, sizeof own - 1) > 0);
        *strrchr(own, '/') = '\0';
        folder = own;
    }
    snprintf(path, PATH_MAX, "%s/%s", folder, name);
    if (access(path, X_OK) != 0)
        fail_msg("there is no program %s", path);
}

void process_start(struct process *process, const char *const *arguments)
{
    char path[PATH_MAX];
    int ends[2];
    process_find_program(arguments[0], path);
    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    process->pid = fork();
    if (process->pid == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dup2(ends[1], STDOUT_FILENO);
        dup2(ends[1], STDERR_FILENO);
        execv(path, (char *const *)arguments);
        _exit(127);
    }
    assert_true(process->pid > 0);
    close(ends[1]);
    process->output_fd = ends[0];
    process->output_bytes = 0;
    process->output[0] = '\0';
}

static bool read_more(struct process *process)
{
    struct pollfd readable = {.fd = process->output_fd, .events = POLLIN};
    if (poll(&readable, 1, SILENCE_MS) != 1)
        fail_msg("the process hangs, having written:\n%s", process->output);
    const ssize_t got = read(process->output_fd, process->output + process->output_bytes,
                             sizeof process->output - 1 - process->output_bytes);
    process->output_bytes += got > 0 ? (size_t)got : 0;
    process->output[process->output_bytes] = '\0';
    return got > 0;
}

const char *process_await_line(struct process *process, const char *text)
{
    do {
        const char *found = strstr(process->output, text);
        if (found && strchr(found, '\n'))
            return found;
    } while (read_more(process));
    return NULL;
}

int process_wait(struct process *process)
{
    while (read_more(process))
        continue;
    close(process->output_fd);
    int status = 0;
    assert_int_equal(waitpid(process->pid, &status, 0), process->pid);
    process->pid = 0;
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}
