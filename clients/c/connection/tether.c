#include "clients/c/connection/tether.h"

#include "protocol/base/limits.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Returns -1 where there are none. */
static int open_own_pidfd(void)
{
#ifdef SYS_pidfd_open
    return (int)syscall(SYS_pidfd_open, getpid(), 0);
#else
    return -1;
#endif
}

static int await_packet(int socket, int64_t timeout_ms, struct tether_packet *packet)
{
    struct pollfd readable = {.fd = socket, .events = POLLIN};
    int ready;
    do
        ready = poll(&readable, 1, timeout_ms < 0 || timeout_ms > INT32_MAX ? -1 : (int)timeout_ms);
    while (ready < 0 && errno == EINTR);
    return ready == 0 ? ETIMEDOUT : tether_receive(socket, packet);
}

static int greet(struct tether *tether, const struct sockaddr_un *address, int64_t timeout_ms)
{
    tether->socket = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (tether->socket < 0 ||
        connect(tether->socket, (const struct sockaddr *)address, sizeof *address) != 0)
        return errno;
    struct tether_packet packet = {PROTOCOL_VERSION, open_own_pidfd()};
    int failure = tether_send(tether->socket, packet);
    if (packet.descriptor >= 0)
        close(packet.descriptor);
    if (!failure)
        failure = await_packet(tether->socket, timeout_ms, &packet);
    if (failure || packet.descriptor < 0)
        return failure ? failure : EMFILE;

    void *signals =
        mmap(NULL, TETHER_SIGNAL_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, packet.descriptor, 0);
    failure = signals == MAP_FAILED ? errno : 0;
    close(packet.descriptor);
    tether->signals = failure ? NULL : signals;
    tether->token = packet.number;
    return failure;
}

recurd_status tether_connect(const struct address *address, int64_t timeout_ms,
                             struct tether **tether, struct error *error)
{
    struct sockaddr_un socket_address;
    if (tether_address(address, &socket_address, error))
        return error->status;
    struct tether *self = calloc(1, sizeof *self);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a tether");
    self->references = 1;
    const int failure = greet(self, &socket_address, timeout_ms);
    if (!failure) {
        *tether = self;
        return RECURD_OK;
    }
    tether_drop(self);
    return error_set(error, failure == ETIMEDOUT ? RECURD_TIMEOUT : RECURD_UNAVAILABLE,
                     "cannot connect to %s: %s", socket_address.sun_path,
                     failure == EPIPE ? "the daemon closed it at once; it shares memory only with "
                                        "its own user, and with up to --max-connections callers"
                                      : strerror(failure));
}

void tether_drop(struct tether *tether)
{
    if (!tether || --tether->references > 0)
        return;
    if (tether->socket >= 0)
        close(tether->socket);
    /* A stream that writes to pages which are gone would bring its whole context down. */
    if (tether->signals && tether->signals_unseen == 0) {
        if (tether->pinned_by)
            device_unpin(tether->pinned_by, tether->signals);
        munmap(tether->signals, TETHER_SIGNAL_BYTES);
    }
    free(tether);
}

bool tether_is_cut(const struct tether *tether)
{
    struct pollfd closed = {.fd = tether->socket, .events = POLLRDHUP};
    return poll(&closed, 1, 0) > 0;
}

/* The descriptor was sent before its reply. Earlier ones belong to requests that timed out. */
recurd_status tether_take(struct tether *tether, uint64_t number, int *descriptor,
                          struct error *error)
{
    struct tether_packet packet;
    int failure;
    while (!(failure = tether_receive(tether->socket, &packet)) && packet.number != number)
        if (packet.descriptor >= 0)
            close(packet.descriptor);
    *descriptor = packet.descriptor;
    if (failure || packet.descriptor < 0)
        return error_set(error, failure ? RECURD_DISCONNECTED : RECURD_NO_MEMORY,
                         "cannot receive a descriptor from the daemon: %s",
                         strerror(failure ? failure : EMFILE));
    return RECURD_OK;
}

recurd_status tether_pin(struct tether *tether, struct device *device, struct error *error)
{
    if (!tether->pinned_by && device_pin(device, tether->signals, TETHER_SIGNAL_BYTES, error))
        return error->status;
    tether->pinned_by = device;
    return RECURD_OK;
}

/* Each call has a word of its own, since streams finish in any order. */
recurd_status tether_signal(struct tether *tether, struct device *device, void *native_stream,
                            struct ready_signal *signal, struct error *error)
{
    struct device_stream stream;
    if (device_stream_borrow(device, native_stream, &stream, error))
        return error->status;
    if (device_stream_is_recording(&stream))
        return error_set(error, RECURD_INVALID,
                         "the stream is capturing a graph, which only the attached path can join");
    if (tether_pin(tether, device, error))
        return error->status;

    const uint32_t index = tether->signals_queued % TETHER_SIGNALS;
    const uint32_t value = tether->signals_queued++ / TETHER_SIGNALS + 1;
    if (device_flag_write(&stream, &tether->signals[index], value, error))
        return error->status;
    tether->signals_unseen++;
    signal->index = index;
    signal->value = value;
    return RECURD_OK;
}
