#include "tests/support/peer.h"

#include "tests/support/testing.h"

#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <unistd.h>

enum {
    REQUEST_ID_BYTES = 4,
    SILENCE_S = 120
};

int peer_dial(const char *url)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", url + strlen("ipc://"));
    const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    const struct timeval silence = {.tv_sec = SILENCE_S};
    setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &silence, sizeof silence);
    setsockopt(fd, SOL_SOCKET, SO_SNDTIMEO, &silence, sizeof silence);
    assert_int_equal(connect(fd, (const struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

static bool moved(ssize_t bytes)
{
    if (bytes < 0 && errno == EAGAIN)
        fail_msg("the daemon has been silent for %d s", SILENCE_S);
    return bytes > 0;
}

static bool write_all(int fd, const char *data, size_t length)
{
    for (ssize_t sent = 0; length > 0; data += sent, length -= (size_t)sent) {
        sent = send(fd, data, length, MSG_NOSIGNAL);
        if (!moved(sent))
            return false;
    }
    return true;
}

static bool read_all(int fd, char *data, size_t length)
{
    for (ssize_t got = 0; length > 0; data += got, length -= (size_t)got) {
        got = recv(fd, data, length, 0);
        if (!moved(got))
            return false;
    }
    return true;
}

struct peer peer_connect(const char *url)
{
    static const char as_req[8] = {0, 'S', 'P', 0, 0, 0x30, 0, 0};
    static const char as_rep[8] = {0, 'S', 'P', 0, 0, 0x31, 0, 0};
    const struct peer peer = {.fd = peer_dial(url)};
    char greeting[sizeof as_rep];
    assert_true(write_all(peer.fd, as_req, sizeof as_req));
    assert_true(read_all(peer.fd, greeting, sizeof greeting));
    assert_memory_equal(greeting, as_rep, sizeof as_rep);
    return peer;
}

static void forget_reply(struct peer *peer)
{
    wire_free(peer->document);
    free(peer->reply.data);
    *peer = (struct peer){.fd = peer->fd};
}

void peer_close(struct peer *peer)
{
    forget_reply(peer);
    close(peer->fd);
}

struct bytes peer_encode(enum command command, const void *body)
{
    struct wire_writer writer = {0};
    command_write_request(&writer, command, body);
    writer = (struct wire_writer){malloc(writer.length), .capacity = writer.length};
    command_write_request(&writer, command, body);
    return (struct bytes){writer.buffer, writer.length};
}

struct bytes peer_encode_advance(const struct advance_entry *entries, size_t count)
{
    return peer_encode(COMMAND_ADVANCE,
                       &(struct advance_request){.advances = {entries, count, NULL}});
}

bool peer_send_part(const struct peer *peer, struct bytes request, size_t length)
{
    unsigned char header[PEER_HEADER_BYTES] = {1, [9] = 0x80};
    const uint64_t announced = htobe64(REQUEST_ID_BYTES + request.length);
    memcpy(header + 1, &announced, sizeof announced);
    return write_all(peer->fd, (const char *)header, sizeof header) &&
           write_all(peer->fd, request.data, length);
}

bool peer_send(const struct peer *peer, struct bytes request)
{
    return peer_send_part(peer, request, request.length);
}

recurd_status peer_receive(struct peer *peer, enum command command)
{
    forget_reply(peer);
    char header[PEER_HEADER_BYTES];
    if (!read_all(peer->fd, header, sizeof header))
        return RECURD_DISCONNECTED;
    uint64_t announced = 0;
    memcpy(&announced, header + 1, sizeof announced);
    peer->reply.length = be64toh(announced) - REQUEST_ID_BYTES;
    peer->reply.data = malloc(peer->reply.length);
    if (!read_all(peer->fd, peer->reply.data, peer->reply.length))
        return RECURD_DISCONNECTED;

    assert_int_equal(
        wire_parse(peer->reply.data, peer->reply.length, &peer->document, &peer->error), RECURD_OK);
    return command_read_reply(peer->document, command, &peer->body, &peer->error);
}

recurd_status peer_ask(struct peer *peer, enum command command, const void *body)
{
    const struct bytes request = peer_encode(command, body);
    const bool sent = peer_send(peer, request);
    free(request.data);
    return sent ? peer_receive(peer, command) : RECURD_DISCONNECTED;
}

recurd_status peer_ask_advance(struct peer *peer, const struct advance_entry *entries, size_t count)
{
    return peer_ask(peer, COMMAND_ADVANCE,
                    &(struct advance_request){.advances = {entries, count, NULL}});
}

void peer_prepare(struct peer_advance *advance, struct peer *peer, const recurd_model *model,
                  const char *id, const struct chunk *chunk, struct span span)
{
    const struct open_request open = {.model = recurd_model_name(model), .id = id};
    assert_int_equal(peer_ask(peer, COMMAND_OPEN, &open), RECURD_OK);
    const struct open_reply *opened = peer->body;
    const struct standing *layer = opened->layers.items;
    advance->claim = (struct claim){id, opened->epoch, .changes = {true, layer->changes}};
    advance->entry = (struct advance_entry){.model = open.model,
                                            .sequences = {&advance->claim, 1, NULL},
                                            .inputs = {advance->inputs, 0, advance->names}};

    const struct op_descriptor *op = op_describe(chunk->call.shape.kind);
    for (size_t i = 0; i < op->tensor_count && !op_is_parameter(&op->tensors[i]); i++) {
        advance->names[i] = op->tensors[i].name;
        advance->inputs[i] =
            tensor_rows(&chunk->call.inputs[op->tensors[i].input], span.first, span.count);
        advance->entry.inputs.count++;
    }
}
