/* The connection of client.h, and the requests in flight on it. */
#include "clients/c/client.h"

#include "protocol/base/limits.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    /* To sleep and wake would add much to a decode step, or to a restore from host memory. */
    STEP_AWAKE_NS = 300000,
    RESTORE_AWAKE_NS = 3000000,
    DEFAULT_TIMEOUT_MS = 30000
};

static _Thread_local struct error last_error;

const char *recurd_version(void)
{
    return RECURD_VERSION;
}

const char *recurd_status_name(recurd_status status)
{
    return error_status_name(status);
}

const char *recurd_last_error(void)
{
    return last_error.message;
}

recurd_status client_fail(const struct error *error)
{
    last_error = *error;
    return error->status;
}

recurd_status client_refuse_null(void)
{
    error_set(&last_error, RECURD_INVALID, "the client, handle or call is NULL");
    return RECURD_INVALID;
}

recurd_status client_check_flags(uint32_t flags, uint32_t known, struct error *error)
{
    if (flags & ~known)
        return error_set(error, RECURD_INVALID, "the flags are %u, but this call knows only %u",
                         flags, known);
    return RECURD_OK;
}

recurd_status client_enter(recurd_client *client)
{
    if (!client)
        return client_refuse_null();
    if (link_check_process(&last_error))
        return RECURD_FORKED;
    pthread_mutex_lock(&client->lock);
    return RECURD_OK;
}

recurd_status client_leave(recurd_client *client, recurd_status status, const struct error *error)
{
    reply_free(client_keep_reply(client));
    const bool unused = client->references == 0;
    pthread_mutex_unlock(&client->lock);
    if (unused) {
        /* Nothing more is asked of the daemon, which frees a buffer when its tether closes. */
        client_disconnect(client);
        if (client->staging)
            client->staging->destroy(client->staging);
        if (client->host_tier)
            client->host_tier->destroy(client->host_tier);
        if (client->workers)
            client->workers->destroy(client->workers);
        tether_drop(client->tether);
        pthread_mutex_destroy(&client->lock);
        free(client);
    }
    return status ? client_fail(error) : RECURD_OK;
}

struct reply client_keep_reply(recurd_client *client)
{
    const struct reply reply = client->reply;
    client->reply = (struct reply){0};
    return reply;
}

void reply_free(struct reply reply)
{
    wire_free(reply.document);
    link_free_message(reply.message);
}

static recurd_status take_reply(struct pending *pending)
{
    struct reply reply = {0};
    struct error *error = &pending->error;
    link_stay_awake(pending->exchange,
                    pending->command == COMMAND_PREFETCH ? RESTORE_AWAKE_NS : STEP_AWAKE_NS);
    if (!link_receive(pending->exchange, &reply.message, error) &&
        !wire_parse(reply.message.data, reply.message.bytes, &reply.document, error))
        error->status = command_read_reply(reply.document, pending->command, &reply.body, error);
    if (reply.body && pending->on_reply)
        pending->on_reply(pending->context, reply.body, error);
    if (pending->reply)
        *pending->reply = reply;
    else
        reply_free(reply);
    return error->status;
}

recurd_status client_settle(recurd_client *client, struct pending *pending)
{
    if (!pending->exchange)
        return pending->error.status;
    TAILQ_REMOVE(&client->in_flight, pending, link);
    client->in_flight_count--;
    client->in_flight_bytes -= pending->bytes;
    pending->error.status = take_reply(pending);
    link_end(pending->exchange);
    pending->exchange = NULL;
    return pending->error.status;
}

void client_settle_all(recurd_client *client)
{
    while (!TAILQ_EMPTY(&client->in_flight))
        client_settle(client, TAILQ_FIRST(&client->in_flight));
}

/* Settles requests until the daemon's limits allow another, answered ones first. */
static void make_room(recurd_client *client, size_t bytes)
{
    while (!TAILQ_EMPTY(&client->in_flight) &&
           (client->in_flight_count >= client->limits.max_in_flight ||
            client->in_flight_bytes + bytes > (size_t)client->limits.max_in_flight_bytes)) {
        struct pending *answered = TAILQ_FIRST(&client->in_flight);
        while (answered && !link_is_answered(answered->exchange))
            answered = TAILQ_NEXT(answered, link);
        client_settle(client, answered ? answered : TAILQ_FIRST(&client->in_flight));
    }
}

recurd_status client_send(recurd_client *client, struct pending *pending, const void *body)
{
    const int64_t deadline_ms = pending->command == COMMAND_ADVANCE ? client->deadline_ms : 0;
    struct wire_writer writer = {0};
    command_write_timed_request(&writer, pending->command, body, deadline_ms);
    pending->bytes = writer.length;
    if (pending->bytes > (size_t)client->limits.max_message_bytes)
        return error_set(&pending->error, RECURD_TOO_LARGE,
                         "the %s request has %zu bytes, but the daemon takes at most %" PRId64
                         "; raise its --max-message-size",
                         command_name(pending->command), pending->bytes,
                         client->limits.max_message_bytes);
    make_room(client, pending->bytes);

    struct link_exchange *exchange = NULL;
    writer = (struct wire_writer){.capacity = pending->bytes};
    if (link_begin(client->link, pending->bytes, &exchange, &writer.buffer, &pending->error))
        return pending->error.status;
    command_write_timed_request(&writer, pending->command, body, deadline_ms);
    if (link_send(exchange, client->timeout_ms, &pending->error)) {
        link_end(exchange);
        return pending->error.status;
    }
    pending->exchange = exchange;
    TAILQ_INSERT_TAIL(&client->in_flight, pending, link);
    client->in_flight_count++;
    client->in_flight_bytes += pending->bytes;
    return RECURD_OK;
}

static const void *round_trip(recurd_client *client, enum command command, const void *body,
                              struct error *error)
{
    struct pending pending = {.command = command, .reply = &client->reply};
    reply_free(client_keep_reply(client));
    const bool failed = client_send(client, &pending, body) || client_settle(client, &pending);
    *error = pending.error;
    return failed ? NULL : client->reply.body;
}

static recurd_status greet(recurd_client *client, struct error *error)
{
    const char *token = client->credentials.token;
    const struct hello_request hello = {PROTOCOL_VERSION, token[0] ? token : NULL};
    client->limits = (struct hello_reply){.max_message_bytes = LIMIT_GREETING_BYTES};
    const struct hello_reply *reply = round_trip(client, COMMAND_HELLO, &hello, error);
    if (!reply)
        return error->status;
    if (reply->version != PROTOCOL_VERSION)
        return error_set(error, RECURD_UNSUPPORTED,
                         "the daemon speaks protocol version %d, but this library speaks %d",
                         reply->version, PROTOCOL_VERSION);
    client->limits = *reply;
    client->limits.tenant = NULL; /* it belongs to the reply */
    return RECURD_OK;
}

void client_disconnect(recurd_client *client)
{
    client_settle_all(client);
    if (client->link)
        link_close(client->link);
    client->link = NULL;
}

recurd_status client_ensure_link(recurd_client *client, struct error *error)
{
    if (client->link && !link_is_broken(client->link))
        return RECURD_OK;
    client_disconnect(client);
    if (link_open(&client->address, client->credentials.ca_file, client->timeout_ms, &client->link,
                  error))
        return error->status;
    if (greet(client, error) == RECURD_OK)
        return RECURD_OK;
    if (link_is_broken(client->link))
        error_set(error, RECURD_UNAVAILABLE,
                  "%s closed the connection at once; the daemon is stopping, has reached its "
                  "--max-connections, or lacks this user in its --allow-users",
                  client->address.url);
    client_disconnect(client);
    return error->status;
}

const void *client_ask(recurd_client *client, enum command command, const void *body,
                       struct error *error)
{
    if (client_ensure_link(client, error) == RECURD_OK)
        return round_trip(client, command, body, error);
    reply_free(client_keep_reply(client));
    return NULL;
}

recurd_client *client_create(const struct address *address, const struct credentials *credentials)
{
    recurd_client *self = calloc(1, sizeof *self);
    if (!self)
        return NULL;
    pthread_mutex_init(&self->lock, NULL);
    TAILQ_INIT(&self->in_flight);
    self->references = 1;
    self->address = *address;
    self->credentials = *credentials;
    return self;
}

static recurd_status create(const char *url, const recurd_connect_options *given,
                            recurd_client **client, struct error *error)
{
    const char *from_environment = getenv("RECURD_URL");
    if (!url && from_environment && from_environment[0])
        url = from_environment;
    recurd_connect_options options = {0};
    struct address address;
    struct credentials credentials;
    if (link_check_process(error) || address_parse(url, &address, error) ||
        (given && sized_read(&options, sizeof options, given, "recurd_connect_options", error)) ||
        credentials_find(&options, &address, &credentials, error))
        return error->status;

    recurd_client *self = client_create(&address, &credentials);
    if (!self)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a client");
    self->deadline_ms = options.deadline_ms > 0 ? options.deadline_ms : 0;
    self->timeout_ms = options.timeout_ms ? options.timeout_ms : DEFAULT_TIMEOUT_MS;
    *client = self;
    return RECURD_OK;
}

recurd_status recurd_connect(const char *url, const recurd_connect_options *options,
                             recurd_client **client)
{
    struct error error;
    recurd_client *self = NULL;
    *client = NULL;
    create(url, options, &self, &error);
    if (!self)
        return client_fail(&error);

    pthread_mutex_lock(&self->lock);
    const recurd_status status = client_ensure_link(self, &error);
    if (status == RECURD_OK)
        *client = self;
    else
        self->references--;
    return client_leave(self, status, &error);
}

void recurd_close(recurd_client *client)
{
    if (!client || client_enter(client))
        return;
    client->references--;
    client_leave(client, RECURD_OK, NULL);
}

void recurd_set_timeout(recurd_client *client, int64_t timeout_ms)
{
    if (client_enter(client))
        return;
    client->timeout_ms = timeout_ms ? timeout_ms : DEFAULT_TIMEOUT_MS;
    client_leave(client, RECURD_OK, NULL);
}

void recurd_set_deadline(recurd_client *client, int64_t deadline_ms)
{
    if (client_enter(client))
        return;
    client->deadline_ms = deadline_ms > 0 ? deadline_ms : 0;
    client_leave(client, RECURD_OK, NULL);
}

const char *recurd_url(const recurd_client *client)
{
    return client->address.url;
}

recurd_status client_run(recurd_client *client, enum command command, const void *body,
                         struct reply *kept)
{
    struct error error;
    const recurd_status status = client_enter(client);
    if (status)
        return status;
    const bool answered = client_ask(client, command, body, &error);
    if (answered && kept)
        *kept = client_keep_reply(client);
    return client_leave(client, answered ? RECURD_OK : error.status, &error);
}
