#include "clients/bench/load/caller.h"

#include "clients/bench/harness/program.h"
#include "protocol/base/clock.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

enum {
    WARM_UP_STEPS = 16,
    JUDGED_TOKENS = 16,
    BUSY_PAUSE_NS = 2000000,
    NOT_TIMED = -1
};

static bool should_stop(const struct caller *caller)
{
    return program_stopping || (caller->is_over && *caller->is_over);
}

/* A refused request changed nothing, so it is sent again after a pause, as an engine would. */
static bool should_retry(struct caller *caller, recurd_status status, const struct error *error)
{
    if ((status != RECURD_BUSY && status != RECURD_EXPIRED) || should_stop(caller))
        return false;
    stats_add_failure(caller->stats, error);
    nanosleep(&(struct timespec){0, BUSY_PAUSE_NS / 2 + clock_now_ns() % BUSY_PAUSE_NS}, NULL);
    return true;
}

/* Tokens */

/* The first input row of a request. Within the shared prefix all conversations have the same. */
static int32_t row_of(const struct caller *caller, const struct conversation *conversation,
                      int64_t position, int32_t layer)
{
    const struct load *load = caller->load;
    const bool is_shared = caller->role == CALLER_CONVERSES && position < load->prefix_tokens;
    const uint64_t index = position * load->options.model.layers + layer;
    return (int32_t)(synth_bits(is_shared ? 0 : conversation->number, index) % INPUTS_STARTS);
}

static int32_t next_chunk(const struct caller *caller, int64_t left)
{
    return left < caller->load->prefill_tokens ? (int32_t)left : caller->load->prefill_tokens;
}

/* Recent outputs are judged by themselves, so that earlier good ones cannot hide a fault. */
static recurd_status verify(struct caller *caller, struct conversation *conversation,
                            int32_t length, struct error *error)
{
    const struct model *model = &caller->load->options.model;
    struct verifier *verifier = &conversation->verifier;
    if (connection_fetch(&caller->connection, 1, 0, caller->fetched, error))
        return error->status;
    verifier_follow(verifier, row_of(caller, conversation, conversation->position, verifier->layer),
                    length, caller->fetched, &caller->recent);
    if (caller->recent.count < (size_t)JUDGED_TOKENS * model->shape.value_dim)
        return RECURD_OK;
    caller->is_wrong = verifier_judge(&caller->recent, model->dtype, error);
    accuracy_merge(&caller->judged, &caller->recent);
    caller->recent = (struct accuracy){0};
    if (!caller->is_wrong)
        return RECURD_OK;
    return error_wrap(error, "sequence %s, layer %d, head %d, position %" PRId64,
                      recurd_sequence_id(caller->connection.sequences[0]), verifier->layer,
                      verifier->head, conversation->position);
}

/*
 * Takes `count` sequences from `first` on through every layer, and says when that was done; 0 if it
 * was cut short. The verifier follows sequence 0, and its layer writes to the second output.
 */
static recurd_status run_layers(struct caller *caller, struct conversation *conversation,
                                int32_t first, int32_t count, int32_t length, int64_t *done_ns,
                                struct error *error)
{
    struct connection *connection = &caller->connection;
    const bool is_followed = first == 0 && conversation->verifier.state;
    *done_ns = 0;
    for (int32_t layer = 0; layer < caller->load->options.model.layers; layer++) {
        if (caller->is_background && should_stop(caller))
            return connection_wait(connection, error);
        const int32_t output = is_followed && layer == conversation->verifier.layer;
        connection_select(connection, first, count, length,
                          row_of(caller, conversation, conversation->position + first, layer));
        recurd_status status;
        do
            status = connection_send(connection, layer, output, error);
        while (should_retry(caller, status, error));
        if (status)
            return status;
    }
    if (connection->attachment && connection_wait(connection, error))
        return error->status;
    *done_ns = clock_now_ns();
    return is_followed ? verify(caller, conversation, length, error) : RECURD_OK;
}

/* A prompt goes a chunk and a sequence at a time. The wait for its end began at `start_ns`. */
static recurd_status run_prompt(struct caller *caller, struct conversation *conversation,
                                int32_t tokens, int64_t start_ns, struct error *error)
{
    const int32_t count = caller->connection.sequence_count;
    for (int32_t length; tokens > 0; tokens -= length) {
        int64_t done_ns = 0;
        length = next_chunk(caller, tokens);
        for (int32_t i = 0; i < count; i++)
            if (run_layers(caller, conversation, i, 1, length, &done_ns, error))
                return error->status;
        conversation->position += length;
        const bool ends_wait = length == tokens && start_ns != NOT_TIMED;
        if (done_ns)
            stats_add_tokens(caller->stats, STATS_FIRST, length * count,
                             ends_wait ? done_ns - start_ns : NOT_TIMED);
        if (should_stop(caller))
            break;
    }
    return RECURD_OK;
}

static recurd_status run_step(struct caller *caller, struct conversation *conversation,
                              int64_t start_ns, struct error *error)
{
    const int32_t count = caller->connection.sequence_count;
    int64_t done_ns;
    if (run_layers(caller, conversation, 0, count, 1, &done_ns, error))
        return error->status;
    conversation->position++;
    stats_add_tokens(caller->stats, STATS_STEP, count, done_ns - start_ns);
    return RECURD_OK;
}

/* Sequences */

/* A new conversation begins with a look-up of the shared prefix. */
static recurd_status open_sequence(struct caller *caller, struct conversation *conversation,
                                   int32_t index, bool is_new, struct error *error)
{
    struct connection *connection = &caller->connection;
    const struct sequence_id id =
        session_sequence_id(connection->session, conversation->number, index);
    const recurd_prefix prefix = RECURD_INIT(recurd_prefix, .tokens = caller->load->prefix,
                                             .token_count = caller->load->prefix_tokens);
    const bool looks_up = is_new && caller->role == CALLER_CONVERSES && prefix.token_count > 0;
    const uint32_t flags = is_new ? RECURD_OPEN_NEW : RECURD_OPEN_EXISTING;
    recurd_sequence *sequence = NULL;
    recurd_status status;
    do
        status = looks_up ? recurd_lookup(connection->model, id.text, &prefix, 0, &sequence,
                                          &conversation->position)
                          : recurd_open(connection->model, id.text, flags, &sequence);
    while (should_retry(caller, check_call(status, error), error));
    if (status)
        return status;
    connection->sequences[index] = sequence;
    if (looks_up)
        stats_count(caller->stats, "prefixes", conversation->position ? "hits" : "misses", 1);
    if (caller->role == CALLER_CONVERSES && conversation->position > 0)
        stats_count(caller->stats, "saved_tokens", is_new ? "prefix" : "history",
                    conversation->position);
    if (caller->role == CALLER_CONVERSES)
        stats_count(caller->stats, "tiers",
                    is_new && !conversation->position ? "new" : recurd_sequence_tier(sequence), 1);
    do
        status = connection_lease(connection, index, error);
    while (should_retry(caller, status, error));
    return status;
}

/* After a hit only the verifier takes in the prefix. After a miss it is run, and left for others.
 */
static recurd_status run_prefix(struct caller *caller, struct conversation *conversation,
                                struct error *error)
{
    const struct connection *connection = &caller->connection;
    const int32_t tokens = caller->load->prefix_tokens;
    const int64_t found = conversation->position;
    struct verifier *verifier = &conversation->verifier;
    for (int64_t at = 0; verifier->state && at < found; at += next_chunk(caller, found - at))
        verifier_follow(verifier, row_of(caller, conversation, at, verifier->layer),
                        next_chunk(caller, found - at), NULL, NULL);
    if (found == tokens)
        return RECURD_OK;
    if (run_prompt(caller, conversation, tokens, NOT_TIMED, error))
        return error->status;
    if (conversation->position < tokens)
        return RECURD_OK;
    recurd_checkpoint_options options = RECURD_INIT(
        recurd_checkpoint_options, .tokens = caller->load->prefix, .token_count = tokens,
        .share = true, .stream = connection->attachment ? connection->queue.stream->native : NULL);
    kv_describe(&caller->kv, caller->load, conversation, &options);
    return check_call(recurd_checkpoint(connection->sequences[0], &options, NULL), error);
}

static recurd_status open_sequences(struct caller *caller, struct conversation *conversation,
                                    struct error *error)
{
    const struct session *session = caller->connection.session;
    const bool is_new = !conversation->exists;
    conversation->exists = true;
    if (is_new && caller->load->verify) {
        /* Between them, the conversations cover every layer and head. */
        const uint64_t number = conversation->number;
        const uint64_t layers = session->model.layers;
        const uint64_t head = (number + number / layers) % session->model.shape.value_heads;
        conversation->verifier =
            verifier_begin(&session->inputs, (int32_t)(number % layers), (int32_t)head);
    }
    for (int32_t i = 0; i < caller->connection.sequence_count; i++)
        if (open_sequence(caller, conversation, i, is_new, error))
            return error->status;
    return is_new && caller->role == CALLER_CONVERSES ? run_prefix(caller, conversation, error)
                                                      : RECURD_OK;
}

static void delete_sequences(struct caller *caller, recurd_client *client,
                             struct conversation *conversation)
{
    const struct connection *connection = &caller->connection;
    if (conversation->exists)
        session_delete(connection->session, client, conversation->number,
                       connection->sequence_count);
    verifier_end(&conversation->verifier);
    conversation->exists = false;
    conversation->position = 0;
}

/* Turns */

static recurd_status store_turn(struct caller *caller, const struct conversation *conversation,
                                struct error *error)
{
    static const char *const durabilities[] = {[SAVE_DISK] = "disk", [SAVE_STORE] = "store"};
    const struct load *load = caller->load;
    recurd_sequence *sequence = caller->connection.sequences[0];
    recurd_checkpoint_options options =
        RECURD_INIT(recurd_checkpoint_options, .durability = durabilities[load->save]);
    if (load->save == SAVE_NONE && load->kv_bytes == 0)
        return RECURD_OK;
    kv_describe(&caller->kv, load, conversation, &options);
    recurd_status status;
    do
        status = load->save ? recurd_save(sequence, &options, NULL)
                            : recurd_checkpoint(sequence, &options, NULL);
    while (should_retry(caller, check_call(status, error), error));
    return status;
}

static recurd_status conversation_turn(struct caller *caller, const struct turn *turn,
                                       struct error *error)
{
    struct conversation *conversation = turn->conversation;
    if (open_sequences(caller, conversation, error) ||
        (!should_stop(caller) &&
         run_prompt(caller, conversation, turn->input_tokens, turn->start_ns, error)))
        return error->status;
    for (int32_t i = 0; i < turn->output_tokens && !should_stop(caller); i++)
        if (run_step(caller, conversation,
                     i == 0 && turn->input_tokens == 0 ? turn->start_ns : clock_now_ns(), error))
            return error->status;

    if (connection_end_leases(&caller->connection, error))
        return error->status;
    return store_turn(caller, conversation, error);
}

static recurd_status stream_turn(struct caller *caller, int64_t start_ns, struct error *error)
{
    if (!caller->own.exists && open_sequences(caller, &caller->own, error))
        return error->status;
    return caller->role == CALLER_DECODES
               ? run_step(caller, &caller->own, start_ns, error)
               : run_prompt(caller, &caller->own, caller->load->prefill_tokens, start_ns, error);
}

recurd_status caller_take_turn(struct caller *caller, const struct turn *turn, struct error *error)
{
    struct error consequence;
    const recurd_status status = turn->conversation ? conversation_turn(caller, turn, error)
                                                    : stream_turn(caller, turn->start_ns, error);
    if (status)
        connection_end_leases(&caller->connection, &consequence);
    if (status || turn->conversation)
        connection_release(&caller->connection);
    if (status ? status != RECURD_TIMEOUT : turn->is_last)
        delete_sequences(caller, caller->connection.client,
                         turn->conversation ? turn->conversation : &caller->own);
    return status;
}

recurd_status caller_warm_up(struct caller *caller, struct error *error)
{
    if (caller->role == CALLER_CONVERSES)
        return RECURD_OK;
    const bool decodes = caller->role == CALLER_DECODES;
    if (open_sequences(caller, &caller->own, error) ||
        (decodes &&
         run_prompt(caller, &caller->own, caller->load->prompt_tokens, NOT_TIMED, error)))
        return error->status;
    for (int i = 0; i < (decodes ? WARM_UP_STEPS : 1) && !should_stop(caller); i++)
        if (stream_turn(caller, 0, error))
            return error->status;
    return RECURD_OK;
}

recurd_status caller_open(struct caller *caller, struct session *session, const char *url,
                          struct error *error)
{
    const struct load *load = caller->load;
    const int32_t count = caller->role == CALLER_DECODES ? load->batch : 1;
    int32_t chunk = load->prefill_tokens;
    if (caller->role == CALLER_DECODES && load->prompt_tokens < chunk)
        chunk = load->prompt_tokens > 1 ? load->prompt_tokens : 1;
    caller->own.number = conversation_new_number();
    caller->fetched = program_alloc(load->verify ? chunk : 1, session->inputs.output_row_bytes);
    caller->connection = (struct connection){session,
                                             load->path,
                                             .sequence_count = count,
                                             .max_tokens = chunk > count ? chunk : count,
                                             .output_count = load->verify ? 2 : 1,
                                             .deadline_ms = (int64_t)ceil(load->deadline_s * 1e3)};
    if (connection_open(&caller->connection, url, error))
        return error->status;
    return kv_open(&caller->kv, load, caller->connection.model, error);
}

void caller_close(struct caller *caller, bool clean_up)
{
    struct error ignored;
    if (clean_up && caller->own.exists) {
        connection_end_leases(&caller->connection, &ignored);
        delete_sequences(caller, caller->connection.session->client, &caller->own);
    }
    verifier_end(&caller->own.verifier);
    kv_close(&caller->kv);
    connection_close(&caller->connection);
    free(caller->fetched);
}
