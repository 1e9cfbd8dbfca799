#include "clients/bench/load/caller.h"

#include "clients/bench/load/feed.h"
#include "protocol/base/clock.h"

#include <stdlib.h>

enum {
    WARMUP_STEPS = 16
};

static void count(struct caller *caller, const char *group, const char *name)
{
    if (caller->stats)
        stats_count(caller->stats, group, name);
}

/* Sequences */

static recurd_status open_member(struct caller *caller, struct conversation *conversation,
                                 int32_t member, bool is_new, struct error *error)
{
    const struct inputs *inputs = caller->connection.inputs;
    const struct caller_id id = feed_id(inputs->load, conversation, member);
    recurd_sequence **handle = &caller->handles[member];
    const recurd_prefix prefix = RECURD_INIT(recurd_prefix, .tokens = inputs->prefix,
                                             .token_count = inputs->load->prefix_tokens);
    const bool looks_up = is_new && caller->role == CALLER_CONVERSES && prefix.token_count > 0;
    recurd_status status;
    do
        status = visit_check(looks_up ? recurd_lookup(caller->connection.model, id.text, &prefix, 0,
                                                      handle, &conversation->position)
                                      : recurd_open(caller->connection.model, id.text,
                                                    is_new ? RECURD_OPEN_NEW : RECURD_OPEN_EXISTING,
                                                    handle),
                             error);
    while (feed_try_again(caller, status, error));
    if (status) {
        *handle = NULL;
        return status;
    }
    if (looks_up)
        count(caller, "prefixes", conversation->position ? "hits" : "misses");
    if (caller->role == CALLER_CONVERSES) {
        const char *tier = recurd_sequence_tier(*handle);
        count(caller, "tiers", is_new && !conversation->position ? "new" : tier);
    }
    do
        status = connection_lease(&caller->connection, *handle, &caller->slots[member], error);
    while (feed_try_again(caller, status, error));
    return status;
}

/* Computes the shared prefix and leaves it for the others, or has the verifier catch up with it. */
static recurd_status pass_prefix(struct caller *caller, struct conversation *conversation,
                                 struct error *error)
{
    const struct inputs *inputs = caller->connection.inputs;
    const int32_t tokens = inputs->load->prefix_tokens;
    if (feed_catch_up(caller, conversation, error))
        return error->status;
    if (conversation->position == tokens)
        return RECURD_OK;
    if (feed_prompt(caller, conversation, tokens, FEED_NOT_TIMED, error))
        return error->status;
    if (conversation->position < tokens)
        return RECURD_OK;
    const recurd_checkpoint_options options = RECURD_INIT(
        recurd_checkpoint_options, .tokens = inputs->prefix, .token_count = tokens,
        .stream = caller->connection.attachment ? caller->connection.stream->native : NULL);
    return visit_check(recurd_checkpoint(caller->handles[0], &options, NULL), error);
}

static recurd_status open_sequences(struct caller *caller, struct conversation *conversation,
                                    struct error *error)
{
    const struct load *load = caller_load(caller);
    const bool is_new = !conversation->exists;
    conversation->exists = true;
    if (is_new && load->verify &&
        verifier_begin(&conversation->verifier, load, conversation->number, error))
        return error->status;
    for (int32_t member = 0; member < caller->count; member++)
        if (open_member(caller, conversation, member, is_new, error))
            return error->status;
    return is_new && caller->role == CALLER_CONVERSES ? pass_prefix(caller, conversation, error)
                                                      : RECURD_OK;
}

static void release_handles(struct caller *caller, bool end_leases)
{
    struct error not_leased;
    for (int32_t member = 0; member < caller->count && caller->handles[member]; member++) {
        if (end_leases)
            connection_end_lease(&caller->connection, caller->handles[member], &not_leased);
        recurd_sequence_release(caller->handles[member]);
        caller->handles[member] = NULL;
    }
}

bool caller_delete(recurd_client *client, const struct load *load,
                   struct conversation *conversation, int32_t members)
{
    recurd_status status = RECURD_OK;
    for (int32_t i = 0; conversation->exists && i < members && status != RECURD_TIMEOUT;) {
        status = recurd_delete(client, feed_id(load, conversation, i).text);
        if (status == RECURD_BUSY)
            nanosleep(&(struct timespec){0, FEED_BUSY_PAUSE_NS}, NULL);
        else
            i++;
    }
    verifier_end(&conversation->verifier);
    conversation->exists = false;
    conversation->position = 0;
    return status != RECURD_TIMEOUT;
}

/* Turns */

static recurd_status converse(struct caller *caller, const struct turn *turn, struct error *error)
{
    struct conversation *conversation = turn->conversation;
    const recurd_checkpoint_options saving =
        RECURD_INIT(recurd_checkpoint_options, .durability = caller_load(caller)->durability);
    if (open_sequences(caller, conversation, error) ||
        (!feed_should_stop(caller) &&
         feed_prompt(caller, conversation, turn->input_tokens, turn->start_ns, error)))
        return error->status;
    for (int32_t i = 0; i < turn->output_tokens && !feed_should_stop(caller); i++)
        if (feed_step(caller, conversation,
                      i == 0 && turn->input_tokens == 0 ? turn->start_ns : clock_now_ns(), error))
            return error->status;
    if (connection_end_lease(&caller->connection, caller->handles[0], error))
        return error->status;
    recurd_status status = RECURD_OK;
    while (saving.durability &&
           feed_try_again(
               caller, status = visit_check(recurd_save(caller->handles[0], &saving, NULL), error),
               error))
        continue;
    return status;
}

static recurd_status stream(struct caller *caller, int64_t start_ns, struct error *error)
{
    if (!caller->own.exists && open_sequences(caller, &caller->own, error))
        return error->status;
    return caller->role == CALLER_DECODES
               ? feed_step(caller, &caller->own, start_ns, error)
               : feed_prompt(caller, &caller->own, caller_load(caller)->prefill_tokens, start_ns,
                             error);
}

recurd_status caller_take_turn(struct caller *caller, const struct turn *turn, struct error *error)
{
    struct conversation *conversation = turn->conversation ? turn->conversation : &caller->own;
    const recurd_status status =
        turn->conversation ? converse(caller, turn, error) : stream(caller, turn->start_ns, error);
    if (status || turn->conversation)
        release_handles(caller, status != RECURD_OK);
    if ((status && status != RECURD_TIMEOUT) || (!status && turn->is_last))
        caller_delete(caller->connection.client, caller_load(caller), conversation, caller->count);
    return status;
}

recurd_status caller_warm_up(struct caller *caller, struct error *error)
{
    if (caller->role == CALLER_CONVERSES)
        return RECURD_OK;
    const bool decodes = caller->role == CALLER_DECODES;
    if (open_sequences(caller, &caller->own, error) ||
        (decodes && feed_prompt(caller, &caller->own, caller_load(caller)->prompt_tokens,
                                FEED_NOT_TIMED, error)))
        return error->status;
    for (int i = 0; i < (decodes ? WARMUP_STEPS : 1) && !feed_should_stop(caller); i++)
        if (stream(caller, 0, error))
            return error->status;
    return RECURD_OK;
}

recurd_status caller_open(struct caller *caller, struct inputs *inputs, const char *url,
                          enum caller_role role, struct error *error)
{
    const struct load *load = inputs->load;
    const int32_t members = role == CALLER_DECODES ? load->batch : 1;
    int32_t chunk = load->prefill_tokens;
    if (role == CALLER_DECODES && load->prompt_tokens < chunk)
        chunk = load->prompt_tokens > 1 ? load->prompt_tokens : 1;
    caller->role = role;
    caller->own.number = conversation_new_number();
    caller->handles = calloc((size_t)members, sizeof(recurd_sequence *));
    caller->slots = calloc((size_t)members, sizeof *caller->slots);
    caller->fetched = malloc((load->verify ? chunk : 1) * inputs_output_row_bytes(inputs));
    if (!caller->handles || !caller->slots || !caller->fetched)
        return error_set(error, RECURD_NO_MEMORY, "no memory for a caller");
    caller->count = members;
    return connection_open(&caller->connection, inputs, url, members,
                           chunk > members ? chunk : members, error);
}

void caller_close(struct caller *caller, recurd_client *client)
{
    release_handles(caller, client != NULL);
    if (client && caller->own.exists)
        caller_delete(client, caller_load(caller), &caller->own, caller->count);
    verifier_end(&caller->own.verifier);
    connection_close(&caller->connection);
    free(caller->handles);
    free(caller->slots);
    free(caller->fetched);
}
