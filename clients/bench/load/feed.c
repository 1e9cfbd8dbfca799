#include "clients/bench/load/feed.h"

#include "kernels/reference/synth.h"
#include "protocol/base/clock.h"

#include <inttypes.h>

struct caller_id feed_id(const struct load *load, const struct conversation *conversation,
                         int32_t member)
{
    struct caller_id id;
    snprintf(id.text, sizeof id.text, "%s/%" PRIu64 "/%d", load->model, conversation->number,
             member);
    return id;
}

bool feed_should_stop(const struct caller *caller)
{
    return visit_stopping || (caller->is_over && *caller->is_over);
}

bool feed_try_again(struct caller *caller, recurd_status status, const struct error *error)
{
    if ((status != RECURD_BUSY && status != RECURD_EXPIRED) || feed_should_stop(caller))
        return false;
    if (caller->stats)
        stats_failure(caller->stats, error);
    nanosleep(&(struct timespec){0, FEED_BUSY_PAUSE_NS / 2 + clock_now_ns() % FEED_BUSY_PAUSE_NS},
              NULL);
    return true;
}

/* Within the shared prefix every conversation has the same inputs. */
static int32_t row_of(const struct caller *caller, const struct conversation *conversation,
                      int64_t position, int32_t layer)
{
    const struct load *load = caller_load(caller);
    const bool is_shared = caller->role == CALLER_CONVERSES && position < load->prefix_tokens;
    return (int32_t)(synth_bits(is_shared ? 0 : conversation->number,
                                (uint64_t)(position * load->layers + layer)) %
                     INPUTS_STARTS);
}

static int32_t next_chunk(const struct caller *caller, int64_t left)
{
    const int32_t most = caller_load(caller)->prefill_tokens;
    return left < most ? (int32_t)left : most;
}

static recurd_status check(struct caller *caller, struct conversation *conversation, int32_t length,
                           struct error *error)
{
    const struct inputs *inputs = caller->connection.inputs;
    struct verifier *verifier = &conversation->verifier;
    if (connection_fetch(&caller->connection, caller->fetched,
                         length * inputs_output_row_bytes(inputs), error))
        return error->status;
    if (!verifier_follow(verifier, inputs,
                         row_of(caller, conversation, conversation->position, verifier->layer),
                         length, caller->fetched, &caller->verdict, error))
        return RECURD_OK;
    caller->is_wrong = true;
    return error_wrap(error, "sequence %s, layer %d, head %d, position %" PRId64,
                      feed_id(inputs->load, conversation, 0).text, verifier->layer, verifier->head,
                      conversation->position);
}

/* Takes members from `first` on through every layer. The verifier follows member 0. */
static recurd_status pass(struct caller *caller, struct conversation *conversation, int32_t first,
                          int32_t members, int32_t length, int64_t *done_ns, struct error *error)
{
    const struct connection_pass sent = {caller->handles + first, caller->slots + first, members,
                                         length};
    const bool is_followed = first == 0 && conversation->verifier.state;
    *done_ns = 0;
    for (int32_t layer = 0; layer < caller_load(caller)->layers; layer++) {
        if (caller->is_background && feed_should_stop(caller))
            return connection_wait(&caller->connection, error);
        const int32_t row = row_of(caller, conversation, conversation->position + first, layer);
        recurd_status status;
        do
            status = connection_send(&caller->connection, &sent, layer, row,
                                     is_followed && layer == conversation->verifier.layer, error);
        while (feed_try_again(caller, status, error));
        if (status)
            return status;
    }
    if (caller->connection.attachment && connection_wait(&caller->connection, error))
        return error->status;
    *done_ns = clock_now_ns();
    return is_followed ? check(caller, conversation, length, error) : RECURD_OK;
}

recurd_status feed_prompt(struct caller *caller, struct conversation *conversation, int32_t tokens,
                          int64_t start_ns, struct error *error)
{
    for (int32_t length; tokens > 0; tokens -= length) {
        int64_t done_ns = 0;
        length = next_chunk(caller, tokens);
        for (int32_t member = 0; member < caller->count; member++)
            if (pass(caller, conversation, member, 1, length, &done_ns, error))
                return error->status;
        conversation->position += length;
        const bool ends_wait = length == tokens && start_ns != FEED_NOT_TIMED;
        if (caller->stats && done_ns)
            stats_pass(caller->stats, STATS_FIRST, length * caller->count,
                       ends_wait ? done_ns - start_ns : FEED_NOT_TIMED);
        if (feed_should_stop(caller))
            break;
    }
    return RECURD_OK;
}

recurd_status feed_step(struct caller *caller, struct conversation *conversation, int64_t start_ns,
                        struct error *error)
{
    int64_t done_ns;
    if (pass(caller, conversation, 0, caller->count, 1, &done_ns, error))
        return error->status;
    conversation->position++;
    if (caller->stats)
        stats_pass(caller->stats, STATS_STEP, caller->count, done_ns - start_ns);
    return RECURD_OK;
}

recurd_status feed_catch_up(struct caller *caller, struct conversation *conversation,
                            struct error *error)
{
    const struct inputs *inputs = caller->connection.inputs;
    const int64_t tokens = conversation->position;
    struct verifier *verifier = &conversation->verifier;
    for (int64_t at = 0; verifier->state && at < tokens; at += next_chunk(caller, tokens - at))
        if (verifier_follow(verifier, inputs, row_of(caller, conversation, at, verifier->layer),
                            next_chunk(caller, tokens - at), NULL, &caller->verdict, error))
            return error->status;
    return RECURD_OK;
}
