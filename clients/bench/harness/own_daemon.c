#include "clients/bench/harness/own_daemon.h"

#include <errno.h>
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
    START_TIMEOUT_MS = 600000,
    MAX_ARGUMENTS = 32
};

/* The daemon beside this program is of the same build; failing that, PATH has the say. */
static void become_daemon(const char *url, const char *device, const char *const *options,
                          int output)
{
    const char *arguments[MAX_ARGUMENTS] = {"recurd", "--listen", url, "--device", device};
    for (size_t count = 5; options && *options && count + 1 < MAX_ARGUMENTS;)
        arguments[count++] = *options++;
    char own[PATH_MAX] = {0};
    char beside[PATH_MAX + sizeof "/recurd"];
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    setpgid(0, 0); /* after a Ctrl-C the parent has yet to delete its sequences */
    dup2(output, STDOUT_FILENO);
    if (readlink("/proc/self/exe", own, sizeof own - 1) > 0) {
        snprintf(beside, sizeof beside, "%.*s/recurd", (int)(strrchr(own, '/') - own), own);
        execv(beside, (char *const *)arguments);
    }
    execvp(arguments[0], (char *const *)arguments);
    perror("recurd-bench: cannot run recurd");
    _exit(EXIT_FAILURE);
}

/* All that the daemon writes to its standard output is one line, once it listens. */
static recurd_status await_line(int input, struct error *error)
{
    struct pollfd readable = {.fd = input, .events = POLLIN};
    for (char letter = 0; letter != '\n';)
        if (poll(&readable, 1, START_TIMEOUT_MS) != 1 || read(input, &letter, 1) != 1)
            return error_set(error, RECURD_UNAVAILABLE, "the daemon did not start");
    return RECURD_OK;
}

recurd_status own_daemon_start(struct own_daemon *daemon, const char *device,
                               const char *const *options, struct error *error)
{
    if (socket_folder_create(&daemon->folder, error))
        return error->status;
    snprintf(daemon->url, sizeof daemon->url, "ipc://%s/socket", daemon->folder.path);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return error_set(error, RECURD_NO_MEMORY, "cannot make a pipe: %s", strerror(errno));
    daemon->pid = fork();
    if (daemon->pid == 0)
        become_daemon(daemon->url, device, options, ends[1]);
    close(ends[1]);
    const recurd_status status = await_line(ends[0], error);
    close(ends[0]);
    return status;
}

recurd_status own_daemon_finish(struct own_daemon *daemon, struct error *error)
{
    int status = 0;
    kill(daemon->pid, SIGTERM);
    waitpid(daemon->pid, &status, 0);
    daemon->pid = 0;
    socket_folder_remove(&daemon->folder);
    return status ? error_set(error, RECURD_UNAVAILABLE, "the daemon did not stop cleanly")
                  : RECURD_OK;
}

void own_daemon_stop(struct own_daemon *daemon)
{
    /* It holds nothing worth a clean stop, which a hung GPU would also put off. */
    if (daemon->pid > 0) {
        kill(daemon->pid, SIGKILL);
        waitpid(daemon->pid, NULL, 0);
    }
    socket_folder_remove(&daemon->folder);
}
