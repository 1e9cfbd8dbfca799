/*
 * A tether is a caller's connection to a second Unix socket, beside nng's, which carries what nng
 * cannot: descriptors, and the news that a process has ended. Each packet is a 64-bit number and at
 * most one descriptor.
 *
 *   caller   the protocol's version   a pidfd of itself, if the system has them
 *   daemon   the tether's token       its signals: a memfd of TETHER_SIGNALS 32-bit words
 *   daemon   1, 2, 3 and so on        whatever a reply then refers to by that number
 */
#ifndef PROTOCOL_WIRE_TETHER_H
#define PROTOCOL_WIRE_TETHER_H

#include "protocol/wire/address.h"

#include <stdint.h>
#include <sys/un.h>

enum {
    TETHER_SIGNALS = 16384,
    TETHER_SIGNAL_BYTES = TETHER_SIGNALS * sizeof(uint32_t)
};

struct tether_packet {
    uint64_t number;
    int descriptor; /* -1 for none */
};

/* RECURD_UNSUPPORTED, with the cause, if a daemon at this address can have no such socket. */
recurd_status tether_address(const struct address *address, struct sockaddr_un *socket_address,
                             struct error *error);

/* Neither waits. Both return 0 or an errno: EPIPE if the peer has gone. */
int tether_send(int socket, struct tether_packet packet);
int tether_receive(int socket, struct tether_packet *packet);

#endif
