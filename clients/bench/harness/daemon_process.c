#include "clients/bench/harness/daemon_process.h"

#include "protocol/wire/address.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    START_TIMEOUT_MS = 600000,
    MAX_ARGUMENTS = 32
};

/* Prefers the recurd beside this program, which is of the same build, to the one on PATH. */
static void exec_daemon(const char *url, const char *const *flags, int output)
{
    const char *arguments[MAX_ARGUMENTS] = {"recurd", "--listen", url};
    for (size_t count = 3; *flags && count + 1 < MAX_ARGUMENTS;)
        arguments[count++] = *flags++;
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

recurd_status daemon_process_start(struct daemon_process *daemon, const char *const *flags,
                                   struct error *error)
{
    if (folder_create(&daemon->folder, FOLDER_FOR_SOCKETS, error))
        return error->status;
    snprintf(daemon->url, sizeof daemon->url, "ipc://%s/socket", daemon->folder.path);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return error_set(error, RECURD_NO_MEMORY, "cannot make a pipe: %s", strerror(errno));
    daemon->pid = fork();
    if (daemon->pid == 0)
        exec_daemon(daemon->url, flags, ends[1]);
    close(ends[1]);

    /* The daemon writes one line to its standard output, once it listens. */
    struct pollfd readable = {.fd = ends[0], .events = POLLIN};
    char letter = 0;
    while (letter != '\n' && poll(&readable, 1, START_TIMEOUT_MS) == 1 &&
           read(ends[0], &letter, 1) == 1)
        continue;
    close(ends[0]);
    return letter == '\n' ? RECURD_OK
                          : error_set(error, RECURD_UNAVAILABLE, "the daemon did not start");
}

/* Returns the status that waitpid() gives. */
static int end_with(struct daemon_process *daemon, int signal)
{
    int status = 0;
    if (daemon->pid > 0) {
        kill(daemon->pid, signal);
        waitpid(daemon->pid, &status, 0);
    }
    daemon->pid = 0;
    folder_remove(&daemon->folder);
    return status;
}

recurd_status daemon_process_stop(struct daemon_process *daemon, struct error *error)
{
    if (end_with(daemon, SIGTERM) != 0)
        return error_set(error, RECURD_UNAVAILABLE, "the daemon did not stop cleanly");
    return RECURD_OK;
}

void daemon_process_kill(struct daemon_process *daemon)
{
    end_with(daemon, SIGKILL);
}

pid_t daemon_process_find(const char *url)
{
    struct address address;
    struct error ignored;
    if (address_parse(url, &address, &ignored) || !address_path(&address))
        return 0;
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path, sizeof name.sun_path, "%s", address_path(&address));
    struct ucred peer = {0};
    socklen_t size = sizeof peer;
    const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return 0;
    if (connect(probe, (const struct sockaddr *)&name, sizeof name) == 0)
        getsockopt(probe, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    close(probe);
    return peer.pid;
}

int64_t daemon_process_resident_bytes(pid_t pid)
{
    char text[128];
    snprintf(text, sizeof text, "/proc/%d/statm", (int)pid);
    FILE *file = fopen(text, "re");
    if (!file)
        return 0;
    const char *pages = fgets(text, sizeof text, file) ? strchr(text, ' ') : NULL;
    fclose(file);
    return pages ? strtoll(pages, NULL, 10) * sysconf(_SC_PAGESIZE) : 0;
}

int64_t daemon_process_descriptors(pid_t pid)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/fd", (int)pid);
    DIR *descriptors = opendir(path);
    if (!descriptors)
        return 0;
    int64_t count = 0;
    for (const struct dirent *entry; (entry = readdir(descriptors));)
        count += entry->d_name[0] != '.';
    closedir(descriptors);
    return count;
}
