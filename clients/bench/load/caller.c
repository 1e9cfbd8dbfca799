#include "clients/bench/load/caller.h"

#include "kernels/reference/synth.h"
#include "protocol/clock.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum {
    WARMUP_STEPS = 16,
    BUSY_PAUSE_NS = 2000000,
    NOT_TIMED = -1
};

static const struct load *load_of(const struct caller *caller)
{
    return caller->conduit.inputs->load;
}

static struct caller_id id_of(const struct load *load, const struct conversation *conversation,
                              int32_t member)
{
    struct caller_id id;
    snprintf(id.text, sizeof id.text, "%s/%" PRIu64 "/%d", load->model, conversation->number,
             member);
    return id;
}

static bool should_stop(const struct caller *caller)
{
    return visit_stopping || (caller->is_over && *caller->is_over);
}

static void count(struct caller *caller, const char *group, const char *name)
{
    if (caller->tally)
        tally_count(caller->tally, group, name);
}

/* A refused request changed nothing, so it is sent again after a pause, as an engine would. */
static bool try_again(struct caller *caller, recurd_status status, const struct error *error)
{
    if ((status != RECURD_BUSY && status != RECURD_EXPIRED) || should_stop(caller))
        return false;
    if (caller->tally)
        tally_failure(caller->tally, error);
    nanosleep(&(struct timespec){0, BUSY_PAUSE_NS / 2 + clock_now_ns() % BUSY_PAUSE_NS}, NULL);
    return true;
}

/* Tokens */

/* Within the shared prefix every conversation has the same inputs. */
static int32_t row_of(const struct caller *caller, const struct conversation *conversation,
                      int64_t position, int32_t layer)
{
    const struct load *load = load_of(caller);
    const bool is_shared = caller->role == CALLER_CONVERSES && position < load->prefix_tokens;
    return (int32_t)(synth_bits(is_shared ? 0 : conversation->number,
                                (uint64_t)(position * load->layers + layer)) %
                     INPUTS_STARTS);
}

static int32_t next_chunk(const struct caller *caller, int64_t left)
{
    const int32_t most = load_of(caller)->prefill_tokens;
    return left < most ? (int32_t)left : most;
}

static recurd_status check(struct caller *caller, struct conversation *conversation, int32_t length,
                           struct error *error)
{
    const struct inputs *inputs = caller->conduit.inputs;
    struct witness *witness = &conversation->witness;
    if (conduit_fetch(&caller->conduit, caller->fetched, length * inputs_output_row_bytes(inputs),
                      error))
        return error->status;
    if (!witness_follow(witness, inputs,
                        row_of(caller, conversation, conversation->position, witness->layer),
                        length, caller->fetched, &caller->verdict, error))
        return RECURD_OK;
    caller->is_wrong = true;
    return error_wrap(error, "sequence %s, layer %d, head %d, position %" PRId64,
                      id_of(inputs->load, conversation, 0).text, witness->layer, witness->head,
                      conversation->position);
}

/* Takes members from `first` on through every layer. The witness follows member 0. */
static recurd_status pass(struct caller *caller, struct conversation *conversation, int32_t first,
                          int32_t members, int32_t length, int64_t *done_ns, struct error *error)
{
    const struct conduit_pass sent = {caller->handles + first, caller->slots + first, members,
                                      length};
    const bool is_followed = first == 0 && conversation->witness.state;
    *done_ns = 0;
    for (int32_t layer = 0; layer < load_of(caller)->layers; layer++) {
        if (caller->is_background && should_stop(caller))
            return conduit_wait(&caller->conduit, error);
        const int32_t row = row_of(caller, conversation, conversation->position + first, layer);
        recurd_status status;
        do
            status = conduit_send(&caller->conduit, &sent, layer, row,
                                  is_followed && layer == conversation->witness.layer, error);
        while (try_again(caller, status, error));
        if (status)
            return status;
    }
    if (caller->conduit.attachment && conduit_wait(&caller->conduit, error))
        return error->status;
    *done_ns = clock_now_ns();
    return is_followed ? check(caller, conversation, length, error) : RECURD_OK;
}

/* Takes in a prompt, a chunk and a member at a time. Its wait began at `start_ns`. */
static recurd_status prefill(struct caller *caller, struct conversation *conversation,
                             int32_t tokens, int64_t start_ns, struct error *error)
{
    for (int32_t length; tokens > 0; tokens -= length) {
        int64_t done_ns = 0;
        length = next_chunk(caller, tokens);
        for (int32_t member = 0; member < caller->count; member++)
            if (pass(caller, conversation, member, 1, length, &done_ns, error))
                return error->status;
        conversation->position += length;
        const bool ends_wait = length == tokens && start_ns != NOT_TIMED;
        if (caller->tally && done_ns)
            tally_pass(caller->tally, TALLY_FIRST, length * caller->count,
                       ends_wait ? done_ns - start_ns : NOT_TIMED);
        if (should_stop(caller))
            break;
    }
    return RECURD_OK;
}

static recurd_status step(struct caller *caller, struct conversation *conversation,
                          int64_t start_ns, struct error *error)
{
    int64_t done_ns;
    if (pass(caller, conversation, 0, caller->count, 1, &done_ns, error))
        return error->status;
    conversation->position++;
    if (caller->tally)
        tally_pass(caller->tally, TALLY_STEP, caller->count, done_ns - start_ns);
    return RECURD_OK;
}

/* Sequences */

static recurd_status open_member(struct caller *caller, struct conversation *conversation,
                                 int32_t member, bool is_new, struct error *error)
{
    const struct inputs *inputs = caller->conduit.inputs;
    const struct caller_id id = id_of(inputs->load, conversation, member);
    recurd_sequence **handle = &caller->handles[member];
    const recurd_prefix prefix = RECURD_INIT(recurd_prefix, .tokens = inputs->prefix,
                                             .token_count = inputs->load->prefix_tokens);
    const bool looks_up = is_new && caller->role == CALLER_CONVERSES && prefix.token_count > 0;
    recurd_status status;
    do
        status = visit_check(looks_up ? recurd_lookup(caller->conduit.model, id.text, &prefix, 0,
                                                      handle, &conversation->position)
                                      : recurd_open(caller->conduit.model, id.text,
                                                    is_new ? RECURD_OPEN_NEW : RECURD_OPEN_EXISTING,
                                                    handle),
                             error);
    while (try_again(caller, status, error));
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
        status = conduit_lease(&caller->conduit, *handle, &caller->slots[member], error);
    while (try_again(caller, status, error));
    return status;
}

/* Computes the shared prefix and leaves it for the others, or has the witness catch up with it. */
static recurd_status pass_prefix(struct caller *caller, struct conversation *conversation,
                                 struct error *error)
{
    const struct inputs *inputs = caller->conduit.inputs;
    const int32_t tokens = inputs->load->prefix_tokens;
    struct witness *witness = &conversation->witness;
    for (int64_t at = 0; witness->state && at < conversation->position;
         at += next_chunk(caller, tokens - at))
        if (witness_follow(witness, inputs, row_of(caller, conversation, at, witness->layer),
                           next_chunk(caller, tokens - at), NULL, &caller->verdict, error))
            return error->status;
    if (conversation->position == tokens)
        return RECURD_OK;
    if (prefill(caller, conversation, tokens, NOT_TIMED, error))
        return error->status;
    if (conversation->position < tokens)
        return RECURD_OK;
    const recurd_checkpoint_options options =
        RECURD_INIT(recurd_checkpoint_options, .tokens = inputs->prefix, .token_count = tokens,
                    .stream = caller->conduit.attachment ? caller->conduit.stream->native : NULL);
    return visit_check(recurd_checkpoint(caller->handles[0], &options, NULL), error);
}

static recurd_status open_sequences(struct caller *caller, struct conversation *conversation,
                                    struct error *error)
{
    const struct load *load = load_of(caller);
    const bool is_new = !conversation->exists;
    conversation->exists = true;
    if (is_new && load->verify &&
        witness_begin(&conversation->witness, load, conversation->number, error))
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
            conduit_end_lease(&caller->conduit, caller->handles[member], &not_leased);
        recurd_sequence_release(caller->handles[member]);
        caller->handles[member] = NULL;
    }
}

bool caller_delete(recurd_client *client, const struct load *load,
                   struct conversation *conversation, int32_t members)
{
    recurd_status status = RECURD_OK;
    for (int32_t i = 0; conversation->exists && i < members && status != RECURD_TIMEOUT;) {
        status = recurd_delete(client, id_of(load, conversation, i).text);
        if (status == RECURD_BUSY)
            nanosleep(&(struct timespec){0, BUSY_PAUSE_NS}, NULL);
        else
            i++;
    }
    witness_end(&conversation->witness);
    conversation->exists = false;
    conversation->position = 0;
    return status != RECURD_TIMEOUT;
}

/* Turns */

static recurd_status converse(struct caller *caller, const struct turn *turn, struct error *error)
{
    struct conversation *conversation = turn->conversation;
    const recurd_checkpoint_options saving =
        RECURD_INIT(recurd_checkpoint_options, .durability = load_of(caller)->durability);
    if (open_sequences(caller, conversation, error) ||
        (!should_stop(caller) &&
         prefill(caller, conversation, turn->input_tokens, turn->start_ns, error)))
        return error->status;
    for (int32_t i = 0; i < turn->output_tokens && !should_stop(caller); i++)
        if (step(caller, conversation,
                 i == 0 && turn->input_tokens == 0 ? turn->start_ns : clock_now_ns(), error))
            return error->status;
    if (conduit_end_lease(&caller->conduit, caller->handles[0], error))
        return error->status;
    recurd_status status = RECURD_OK;
    while (saving.durability &&
           try_again(caller,
                     status = visit_check(recurd_save(caller->handles[0], &saving, NULL), error),
                     error))
        continue;
    return status;
}

static recurd_status stream(struct caller *caller, int64_t start_ns, struct error *error)
{
    if (!caller->own.exists && open_sequences(caller, &caller->own, error))
        return error->status;
    return caller->role == CALLER_DECODES
               ? step(caller, &caller->own, start_ns, error)
               : prefill(caller, &caller->own, load_of(caller)->prefill_tokens, start_ns, error);
}

recurd_status caller_take_turn(struct caller *caller, const struct turn *turn, struct error *error)
{
    struct conversation *conversation = turn->conversation ? turn->conversation : &caller->own;
    const recurd_status status =
        turn->conversation ? converse(caller, turn, error) : stream(caller, turn->start_ns, error);
    if (status || turn->conversation)
        release_handles(caller, status != RECURD_OK);
    if ((status && status != RECURD_TIMEOUT) || (!status && turn->is_last))
        caller_delete(caller->conduit.client, load_of(caller), conversation, caller->count);
    return status;
}

recurd_status caller_warm_up(struct caller *caller, struct error *error)
{
    if (caller->role == CALLER_CONVERSES)
        return RECURD_OK;
    const bool decodes = caller->role == CALLER_DECODES;
    if (open_sequences(caller, &caller->own, error) ||
        (decodes &&
         prefill(caller, &caller->own, load_of(caller)->prompt_tokens, NOT_TIMED, error)))
        return error->status;
    for (int i = 0; i < (decodes ? WARMUP_STEPS : 1) && !should_stop(caller); i++)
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
    return conduit_open(&caller->conduit, inputs, url, members, chunk > members ? chunk : members,
                        error);
}

void caller_close(struct caller *caller, recurd_client *client)
{
    release_handles(caller, client != NULL);
    if (client && caller->own.exists)
        caller_delete(client, load_of(caller), &caller->own, caller->count);
    witness_end(&caller->own.witness);
    conduit_close(&caller->conduit);
    free(caller->handles);
    free(caller->slots);
    free(caller->fetched);
}
