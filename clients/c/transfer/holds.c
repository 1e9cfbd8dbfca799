#include "clients/c/transfer/holds.h"

#include "clients/c/transfer/parts.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

void holds_release(recurd_client *client, uint64_t hold)
{
    struct error ignored;
    if (hold)
        client_ask(client, COMMAND_RELEASE, &(struct release_request){hold}, &ignored);
}

/*
 * A daemon that was restarted on another device may lay out its slots differently, so each transfer
 * asks. The question travels with the offer or the match, which saves a round trip.
 */
struct layout_query {
    struct pending pending;
    struct reply reply;
};

static recurd_status ask_layout(recurd_client *client, const char *model,
                                struct layout_query *query, struct error *error)
{
    *query = (struct layout_query){{.command = COMMAND_LAYOUT, .reply = &query->reply}};
    if (client_ensure_link(client, error))
        return error->status;
    if (model && client_send(client, &query->pending, &(struct model_request){model}))
        *error = query->pending.error;
    return query->pending.error.status;
}

/* Returns the first failure: `status`, or the query's. Its reply must be freed either way. */
static recurd_status await_layout(recurd_client *client, struct layout_query *query,
                                  recurd_status status, struct error *error)
{
    if (!client_settle(client, &query->pending) || status)
        return status;
    *error = query->pending.error;
    return error->status;
}

static recurd_status offer(recurd_client *client, struct model_choice model,
                           const struct prefix *prefix, const recurd_tensor_set *tensors,
                           struct offer_reply *offered, struct error *error)
{
    const struct offer_request request = {.model = model.model,
                                          .revision = model.revision,
                                          .tokens = prefix->tokens,
                                          .salt = prefix->salt,
                                          .context = prefix->context,
                                          .paging = tensors->paging};
    const struct offer_reply *reply = client_ask(client, COMMAND_OFFER, &request, error);
    *offered = reply ? *reply : (struct offer_reply){0};
    return reply ? RECURD_OK : error->status;
}

recurd_status holds_put(recurd_client *client, const struct checkpoint_key *key,
                        struct selection *selection, struct put_request options,
                        recurd_transfer_report *report, struct error *error)
{
    const struct model_choice *model = key->models.items;
    struct offer_reply offered = {0};
    struct layout_query layout;
    if (ask_layout(client, model->model, &layout, error))
        return error->status;
    const recurd_status status = await_layout(
        client, &layout, offer(client, *model, &key->prefix, selection->tensors, &offered, error),
        error);
    const struct parts_args parts = {.layout = offered.stored ? NULL : layout.reply.body,
                                     .hold = offered.hold,
                                     .first_page = offered.present,
                                     .end_page =
                                         tensor_set_pages(selection->tensors, selection->position)};
    options.hold = offered.hold;
    report->position = selection->position;
    const bool failed = status || parts_move(client, selection, parts, report, error) ||
                        !client_ask(client, COMMAND_PUT, &options, error);
    holds_release(client, offered.hold);
    reply_free(layout.reply);
    return failed ? error->status : RECURD_OK;
}

static recurd_status match(recurd_client *client, const struct checkpoint_key *key,
                           struct paging paging, uint64_t *hold, recurd_transfer_report *report,
                           struct error *error)
{
    const struct match_request request = {.models = key->models,
                                          .tokens = key->prefix.tokens,
                                          .salt = key->prefix.salt,
                                          .context = key->prefix.context,
                                          .paging = paging,
                                          .hold = hold != NULL};
    const struct match_reply *reply = client_ask(client, COMMAND_MATCH, &request, error);
    if (!reply)
        return error->status;
    report->position = reply->position;
    snprintf(report->tier, sizeof report->tier, "%s", reply->tier ? reply->tier : "");
    if (hold)
        *hold = reply->hold;
    return RECURD_OK;
}

recurd_status holds_find(recurd_client *client, const struct checkpoint_key *key, uint64_t *hold,
                         recurd_transfer_report *report, struct error *error)
{
    return match(client, key, (struct paging){0}, hold, report, error);
}

recurd_status holds_read(recurd_client *client, const struct layout_reply *layout, uint64_t hold,
                         struct selection *selection, recurd_transfer_report *report,
                         struct error *error)
{
    const recurd_tensor_set *tensors = selection->tensors;
    struct parts_args parts = {.layout = layout, .hold = hold};
    if (tensors->page_count > 0 && selection->start < selection->end) {
        parts.first_page = selection->start / tensors->paging.page_tokens;
        parts.end_page = tensor_set_pages(tensors, selection->end);
    }
    return parts_move(client, selection, parts, report, error);
}

recurd_status holds_fetch(recurd_client *client, const struct checkpoint_key *key,
                          struct selection *selection, recurd_transfer_report *report,
                          struct error *error)
{
    const char *model = ((const struct model_choice *)key->models.items)->model;
    uint64_t hold = 0;
    struct layout_query layout;
    if (ask_layout(client, selection->tensors->layer_count > 0 ? model : NULL, &layout, error))
        return error->status;
    recurd_status status =
        await_layout(client, &layout,
                     match(client, key, selection->tensors->paging, &hold, report, error), error);
    if (!status && report->position != selection->position)
        status = error_set(error, RECURD_NOT_FOUND,
                           "model \"%s\" has no checkpoint of these %" PRId64
                           " tokens, with this salt, context and layout of pages",
                           model, selection->position);
    if (status)
        holds_release(client, hold);
    else
        status = holds_read(client, layout.reply.body, hold, selection, report, error);
    reply_free(layout.reply);
    return status;
}

/* Pages of a sequence */

static recurd_status check_has_pages(const recurd_tensor_set *tensors, struct error *error)
{
    if (tensors->page_count == 0)
        return error_set(error, RECURD_INVALID, "the tensor set has no pages");
    return RECURD_OK;
}

recurd_status holds_send_pages(recurd_model *model, const struct prefix *prefix,
                               const recurd_selection *given, uint64_t *hold, struct error *error)
{
    struct selection selection;
    struct offer_reply offered = {0};
    const int64_t position = prefix_length(prefix);
    const bool failed =
        selection_read(&selection, given, model, STRIDED_GATHER, position, error) ||
        check_has_pages(selection.tensors, error) ||
        offer(model->client, (struct model_choice){model->name, model->revision}, prefix,
              selection.tensors, &offered, error) ||
        parts_move(model->client, &selection,
                   (struct parts_args){.hold = offered.hold,
                                       .first_page = offered.present,
                                       .end_page = tensor_set_pages(selection.tensors, position)},
                   &(recurd_transfer_report){0}, error);
    *hold = offered.hold;
    selection_free(&selection);
    return failed ? error->status : RECURD_OK;
}

static recurd_status check_paging(const struct cargo_reply *found, const struct paging *wanted,
                                  struct error *error)
{
    const struct paging *stored = &found->cargo.paging;
    const char *layout = stored->layout ? stored->layout : "";
    if (stored->page_tokens == 0)
        return error_set(error, RECURD_NOT_FOUND, "the checkpoint at %" PRId64 " has no pages",
                         found->position);
    if (stored->page_tokens != wanted->page_tokens || stored->token_bytes != wanted->token_bytes ||
        strcmp(layout, wanted->layout) != 0)
        return error_set(error, RECURD_CONFLICT,
                         "the checkpoint's pages have %d tokens of %" PRId64
                         " bytes, as \"%.150s\", but the tensors' have %d of %" PRId64
                         ", as \"%.150s\"",
                         stored->page_tokens, stored->token_bytes, layout, wanted->page_tokens,
                         wanted->token_bytes, wanted->layout);
    return RECURD_OK;
}

recurd_status holds_select_pages(recurd_sequence *sequence, int64_t position,
                                 const recurd_selection *given, struct selection *selection,
                                 uint64_t *hold, struct error *error)
{
    recurd_client *client = sequence->model->client;
    const struct cargo_request request = {.id = sequence->id,
                                          .epoch = sequence->epoch,
                                          .at = {position >= 0, position},
                                          .tokens_only = true,
                                          .hold = true};
    client_settle_all(client);
    const struct cargo_reply *found = client_ask(client, COMMAND_GET_CARGO, &request, error);
    if (!found)
        return error->status;
    *hold = found->cargo.hold;
    if (selection_read(selection, given, sequence->model, STRIDED_SCATTER, found->position,
                       error) ||
        check_has_pages(selection->tensors, error))
        return error->status;
    return check_paging(found, &selection->tensors->paging, error);
}

recurd_status recurd_missing_pages(recurd_model *model, const recurd_prefix *prefix,
                                   const recurd_tensor_set *tensors, int64_t *first, int64_t *count)
{
    struct error error;
    struct prefix own;
    struct offer_reply offered = {0};
    if (!model || !tensors)
        return client_refuse_null();
    recurd_status status = client_enter(model->client);
    if (status)
        return status;
    if (prefix_read(prefix, &own, &error) || check_has_pages(tensors, &error) ||
        offer(model->client, (struct model_choice){model->name, model->revision}, &own, tensors,
              &offered, &error))
        status = error.status;
    holds_release(model->client, offered.hold);
    *first = offered.present;
    *count = tensor_set_pages(tensors, prefix_length(&own)) - offered.present;
    prefix_free(&own);
    return client_leave(model->client, status, &error);
}
