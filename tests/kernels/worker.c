#include "tests/kernels/worker.h"

#include <limits.h>
#include <malloc.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* A last resort: the child has its own, shorter limits on the device. */
static const struct timeval answer_timeout = {.tv_sec = 300};

static bool start(struct worker *worker)
{
    char program[PATH_MAX] = "";
    int ends[2];
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0 ||
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return false;
    setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &answer_timeout, sizeof answer_timeout);

    char argument[] = WORKER_ARGUMENT;
    char *const arguments[] = {program, argument, NULL};
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    pid_t pid = 0;
    const bool started = posix_spawn(&pid, program, &actions, NULL, arguments, environ) == 0;
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (started)
        *worker = (struct worker){pid, ends[0]};
    else
        close(ends[0]);
    return started;
}

static bool send_all(int socket, const void *data, size_t bytes)
{
    return send(socket, data, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}

static bool receive_all(int socket, void *data, size_t bytes)
{
    return recv(socket, data, bytes, MSG_WAITALL) == (ssize_t)bytes;
}

bool worker_stop(struct worker *worker)
{
    if (worker->pid == 0)
        return true;
    char byte = 0;
    shutdown(worker->socket, SHUT_WR);
    if (recv(worker->socket, &byte, 1, 0) != 0)
        kill(worker->pid, SIGKILL);
    close(worker->socket);

    int status = -1;
    waitpid(worker->pid, &status, 0);
    worker->pid = 0;
    return status == 0;
}

bool worker_ask(struct worker *worker, struct worker_request request, struct trial_verdict *verdict)
{
    if (worker->pid == 0 && !start(worker))
        return false;
    if (send_all(worker->socket, &request, sizeof request) &&
        receive_all(worker->socket, verdict, sizeof *verdict))
        return true;
    kill(worker->pid, SIGKILL);
    worker_stop(worker);
    return false;
}

/*
 * On the CPU all types share their arithmetic, and all operators their loads and stores. So most
 * operators take a case in one type and layout alone. Forcing the only kernel adds nothing either.
 */
static bool is_redundant(const struct kernel_case *source, struct worker_request request)
{
    const bool has_earlier_type = source->types & ((1U << request.dtype) - 1);
    const bool is_forced = variants[request.variant].choice.kernel != ADVANCE_KERNEL_AUTO;
    if (source->flags & BRIEF || request.every_type)
        return false;
    return is_forced ||
           ((has_earlier_type || request.v_first) && request.kind != OP_GATED_DELTA_RULE);
}

/* A trial stays in place from one request to the next, so its reference serves every kernel. */
static struct trial_verdict answer(struct rig *rig, struct trial *trial,
                                   struct worker_request request)
{
    const struct kernel_case *source = &case_families[request.family]->cases[request.index];
    const struct device_info *device = device_describe(rig->device);
    const bool large_gpu = device->kind == DEVICE_CUDA && device->free_bytes > (48ULL << 30);
    if (((source->flags & FAR_OFFSETS) && !large_gpu) ||
        (device->kind == DEVICE_CPU && is_redundant(source, request)))
        return (struct trial_verdict){.outcome = TRIAL_SKIPPED};

    if (trial->problem.source != source || trial->problem.dtype != request.dtype ||
        trial->advance.shape.kind != request.kind) {
        trial_destroy(trial);
        trial_create(trial, rig, source, request.kind, request.dtype);
    }
    trial_set_layout(trial, request.v_first);
    return trial_run(trial, variants[request.variant].choice);
}

int worker_serve(const char *device, bool guards)
{
    /* Keep freed memory: faulting it in again would take most of the run. */
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, INT_MAX);

    struct rig rig = {0};
    rig_open(&rig, device, guards);
    const struct device_info *info = device_describe(rig.device);
    fprintf(stderr, "on %s (%s)\n", info->id, info->name);

    struct trial trial = {0};
    struct worker_request request;
    while (receive_all(STDIN_FILENO, &request, sizeof request)) {
        const struct trial_verdict verdict = answer(&rig, &trial, request);
        if (!send_all(STDIN_FILENO, &verdict, sizeof verdict))
            break;
    }
    trial_destroy(&trial);
    rig_close(&rig);
    return EXIT_SUCCESS;
}
