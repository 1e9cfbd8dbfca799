#include "server/commands/cache_request.h"

#include "protocol/base/limits.h"
#include "server/net/tethers.h"
#include "server/request/work.h"

#include <stdlib.h>

recurd_status cache_request_find(struct request *request, const char *id, uint64_t epoch,
                                 struct sequence **sequence)
{
    if (!id)
        error_set(&request->error, RECURD_INVALID, "sequence: id is missing");
    else if (cache_find(request->services->cache, request->tenant, id, sequence, &request->error) ==
             RECURD_OK)
        return sequence_check_epoch(*sequence, epoch, &request->error);
    return request->error.status;
}

recurd_status cache_request_find_claimed(struct request *request, const struct claim *claim,
                                         uint64_t tether, struct sequence **sequence)
{
    if (cache_request_find(request, claim->id, claim->epoch, sequence))
        return request->error.status;
    const struct lease *lease = &(*sequence)->lease;
    if (lease->phase == LEASE_HELD && lease->holder == tether)
        return RECURD_OK;
    if (sequence_check_unleased(*sequence, &request->error))
        return request->error.status;
    return sequence_check_whole_claim(*sequence, claim, &request->error);
}

recurd_status cache_request_find_model(struct request *request, const char *name,
                                       const char *revision, struct model **model)
{
    if (cache_find_model(request->services->cache, request->tenant, name, model, &request->error))
        return request->error.status;
    return model_check_revision(*model, revision, &request->error);
}

recurd_status cache_request_enter_model(struct request *request, const char *name,
                                        const char *revision)
{
    struct model *model = NULL;
    if (cache_request_find_model(request, name, revision, &model))
        return request->error.status;
    request->model = model;
    model_enter_request(model);
    return RECURD_OK;
}

struct prompt *cache_request_read_prompt(struct request *request, struct wire_bytes tokens,
                                         const char *salt, const struct wire_list *context)
{
    struct error *error = &request->error;
    struct context spans = {0};
    struct prompt *prompt = NULL;
    if (!cargo_check_tokens(tokens, -1, error) && !cargo_read_context(context, &spans, error))
        prompt = prompt_create_in(spans, tokens.data, tokens.length / sizeof(int32_t), salt, error);
    free((void *)spans.spans);
    return prompt;
}

struct buffer *cache_request_take_buffer(struct request *request, uint64_t tether, int64_t number)
{
    struct error *error = &request->error;
    const struct tether *found = tethers_find(request->services->tethers, tether, error);
    struct buffer *buffer = found ? tether_find_buffer(found, number, error) : NULL;
    if (buffer)
        buffer->references++;
    return buffer;
}

struct request *cache_request_note(void *context, const struct cache_result *result)
{
    struct request *request = context;
    if (result->failure && request->error.status == RECURD_OK)
        request->error = *result->failure;
    return request;
}

void cache_request_answer(void *context, const struct cache_result *result)
{
    request_conclude(cache_request_note(context, result), NULL);
}

static void on_consulted(void *context, const struct cache_result *result)
{
    struct request *request = cache_request_note(context, result);
    request->found_in_store = result->found_in_store;
    request_resume(request);
}

bool cache_request_consult_store(struct request *request, struct store_query query,
                                 struct prompt *prompt)
{
    query.tenant = request->tenant;
    return cache_consult_store(request->services->cache, &query,
                               &(struct cache_args){on_consulted, request, .tokens = prompt},
                               &request->error);
}

struct sequence *cache_request_repeated(const struct request *request, const char *id)
{
    struct sequence *sequence = NULL;
    struct error absent;
    if (!id || cache_find(request->services->cache, request->tenant, id, &sequence, &absent))
        return NULL;
    return sequence->receipt && sequence->receipt->digest == request->digest ? sequence : NULL;
}

recurd_status cache_request_answer_again(struct request *request, const struct sequence *repeated)
{
    return work_repeat(request, repeated->receipt, repeated, 0);
}

recurd_status cache_request_find_replaced(struct request *request, const struct model *model,
                                          const char *id, uint64_t replaces,
                                          struct sequence **sequence)
{
    struct error *error = &request->error;
    struct error absent;
    if (cache_find(request->services->cache, request->tenant, id, sequence, &absent))
        return replaces == 0
                   ? RECURD_OK
                   : error_set(error, RECURD_STALE,
                               "sequence \"%.128s\" has been deleted since the caller opened it",
                               id);
    if (replaces == 0)
        return error_set(error, RECURD_CONFLICT, "sequence \"%.128s\" exists already", id);
    if (sequence_check_epoch(*sequence, replaces, error) ||
        sequence_check_model(*sequence, model, error))
        return error->status;
    return sequence_check_unleased(*sequence, error);
}

recurd_status cache_request_keep_receipt(struct request *request, struct sequence *sequence)
{
    sequence_keep_epoch_receipt(sequence, request->receipt);
    return RECURD_OK;
}

/* A failure is answered rather than refused, so that a repeat gets it too. */
void cache_request_answer_epoch(void *context, const struct cache_result *result)
{
    struct request *request = cache_request_note(context, result);
    const struct sequence *sequence = result->sequence;
    struct standing layers[LIMIT_LAYERS];
    for (int32_t layer = 0; layer < sequence->model->layer_count; layer++)
        layers[layer] = sequence_standing(sequence, layer);
    const char *tier = result->tier == TIER_NONE ? NULL : tier_name(result->tier);
    const struct epoch_reply reply = {sequence->epoch,
                                      result->position,
                                      {layers, (size_t)sequence->model->layer_count, NULL},
                                      request->found_in_store ? "store" : tier};
    request_answer(request, result->failure ? NULL : &reply);
}
