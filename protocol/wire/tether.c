#include "protocol/wire/tether.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static const char suffix[] = ".fds";

union control {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

recurd_status tether_address(const struct address *address, struct sockaddr_un *socket_address,
                             struct error *error)
{
    const char *path = address_path(address);
    *socket_address = (struct sockaddr_un){.sun_family = AF_UNIX};
    if (!path)
        return error_set(error, RECURD_UNSUPPORTED,
                         "the shared and attached paths need an ipc:// address, not %s",
                         address->url);
    if (strlen(path) + sizeof suffix > sizeof socket_address->sun_path)
        return error_set(error, RECURD_UNSUPPORTED,
                         "the shared and attached paths need a socket's path of at most %zu bytes",
                         sizeof socket_address->sun_path - sizeof suffix);
    stpcpy(stpcpy(socket_address->sun_path, path), suffix);
    return RECURD_OK;
}

int tether_send(int socket, struct tether_packet packet)
{
    union control control = {.bytes = {0}};
    struct iovec number = {&packet.number, sizeof packet.number};
    struct msghdr message = {.msg_iov = &number, .msg_iovlen = 1};
    if (packet.descriptor >= 0) {
        control.header.cmsg_len = CMSG_LEN(sizeof(int));
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(control.bytes + CMSG_LEN(0), &packet.descriptor, sizeof(int));
        message.msg_control = &control;
        message.msg_controllen = sizeof control;
    }
    return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) < 0 ? errno : 0;
}

int tether_receive(int socket, struct tether_packet *packet)
{
    union control control = {.bytes = {0}};
    *packet = (struct tether_packet){.descriptor = -1};
    struct iovec number = {&packet->number, sizeof packet->number};
    /* With room for exactly one descriptor, the system closes any others. */
    struct msghdr message = {.msg_iov = &number,
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(sizeof(int))};
    const ssize_t got = recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (got < 0)
        return errno == ECONNRESET ? EPIPE : errno;
    if (control.header.cmsg_len == CMSG_LEN(sizeof(int)) && control.header.cmsg_type == SCM_RIGHTS)
        memcpy(&packet->descriptor, control.bytes + CMSG_LEN(0), sizeof(int));
    if (got == sizeof packet->number)
        return 0;
    if (packet->descriptor >= 0)
        close(packet->descriptor);
    packet->descriptor = -1;
    return got == 0 ? EPIPE : EPROTO;
}
