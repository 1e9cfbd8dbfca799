#include "tests/support/daemon.h"

#include "tests/support/testing.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    MAX_ARGUMENTS = 32
};

static const char ready[] = "listening on ";

void daemon_restart(struct daemon *daemon, const char *const *options)
{
    char url[sizeof daemon->url];
    snprintf(url, sizeof url, "ipc://%s/socket", daemon->folder);
    const char *device = getenv("RECURD_TEST_DEVICE");
    const char *program = daemon->program ? daemon->program : "recurd";
    const char *arguments[MAX_ARGUMENTS] = {
        program, "--listen", url, "--device", device ? device : "auto", "--device-memory", "256M"};
    size_t count = 0;
    while (arguments[count])
        count++;
    for (; options && *options && count + 1 < MAX_ARGUMENTS; options++)
        arguments[count++] = *options;

    process_start(&daemon->process, arguments);
    const char *line = process_await_line(&daemon->process, ready);
    if (!line) {
        fail_msg("the daemon did not start:\n%s", daemon->process.output);
        return;
    }
    line += strlen(ready);
    snprintf(daemon->url, sizeof daemon->url, "%.*s", (int)strcspn(line, "\n"), line);
}

void daemon_start(struct daemon *daemon, const char *const *options)
{
    /* Not under TMPDIR, which may be too long for a socket's path. */
    snprintf(daemon->folder, sizeof daemon->folder, "/tmp/recurd-test-XXXXXX");
    assert_non_null(mkdtemp(daemon->folder));
    daemon_restart(daemon, options);
}

static void remove_file(const struct daemon *daemon, const char *name)
{
    char path[sizeof daemon->folder + 16];
    snprintf(path, sizeof path, "%s/%s", daemon->folder, name);
    unlink(path);
}

void daemon_stop(struct daemon *daemon)
{
    int status = 0;
    if (daemon->process.pid > 0) {
        kill(daemon->process.pid, SIGTERM);
        kill(daemon->process.pid, SIGCONT);
        status = process_wait(&daemon->process);
    }
    remove_file(daemon, "socket");
    remove_file(daemon, "socket.fds");
    remove_file(daemon, "socket.lock");
    rmdir(daemon->folder);
    if (status != 0)
        fail_msg("the daemon ended with status %d:\n%s", status, daemon->process.output);
}

void daemon_kill(struct daemon *daemon)
{
    assert_true(daemon->process.pid > 0);
    kill(daemon->process.pid, SIGKILL);
    assert_int_equal(process_wait(&daemon->process), 128 + SIGKILL);
}

void daemon_freeze(struct daemon *daemon)
{
    int status = 0;
    assert_true(daemon->process.pid > 0);
    kill(daemon->process.pid, SIGSTOP);
    assert_int_equal(waitpid(daemon->process.pid, &status, WUNTRACED), daemon->process.pid);
}

void daemon_thaw(struct daemon *daemon)
{
    assert_true(daemon->process.pid > 0);
    kill(daemon->process.pid, SIGCONT);
}
