/* Listing and erasing. A listing asks for a page at a time, and calls back without the lock. */
#include "clients/c/client.h"

#include <stdio.h>

static recurd_status read_filter(const recurd_filter *given, struct list_request *request)
{
    struct error error;
    recurd_filter filter = {0};
    if (given && sized_read(&filter, sizeof filter, given, "recurd_filter", &error))
        return client_fail(&error);
    *request = (struct list_request){filter.model, 0, filter.salt, filter.id_prefix};
    return RECURD_OK;
}

static recurd_sequence_info describe(const struct list_entry *entry)
{
    recurd_sequence_info info = RECURD_INIT(
        recurd_sequence_info, .id = entry->id, .model = entry->model, .position = entry->position,
        .bytes = entry->bytes, .whole = entry->whole, .poisoned = entry->poisoned,
        .leased = entry->leased, .lost = entry->lost, .pinned = entry->pinned,
        .drafted = entry->drafted, .checkpoints = entry->checkpoints,
        .saved = entry->saved.present ? entry->saved.value : -1, .held_bytes = entry->held_bytes,
        .idle_ms = entry->idle_ms);
    snprintf(info.tier, sizeof info.tier, "%s", entry->tier ? entry->tier : "");
    return info;
}

recurd_status recurd_list_matching(recurd_client *client, const recurd_filter *filter,
                                   recurd_list_fn *visit, void *context)
{
    struct list_request request;
    struct reply reply;
    bool more = true;
    recurd_status status = read_filter(filter, &request);
    while (more && !status && !(status = client_run(client, COMMAND_LIST, &request, &reply))) {
        const struct list_reply *page = reply.body;
        const struct list_entry *entries = page->sequences.items;
        for (size_t i = 0; more && i < page->sequences.count; i++) {
            const recurd_sequence_info info = describe(&entries[i]);
            more = visit(context, &info);
        }
        more = more && page->cursor.present;
        request.cursor = page->cursor.value;
        reply_free(reply);
    }
    return status;
}

recurd_status recurd_list(recurd_client *client, const char *model, recurd_list_fn *visit,
                          void *context)
{
    return recurd_list_matching(client, &RECURD_INIT(recurd_filter, .model = model), visit,
                                context);
}

recurd_status recurd_list_prefixes(recurd_client *client, const recurd_filter *filter,
                                   recurd_prefix_fn *visit, void *context)
{
    struct list_request request;
    struct reply reply;
    bool more = true;
    recurd_status status = read_filter(filter, &request);
    while (more && !status && !(status = client_run(client, COMMAND_PREFIXES, &request, &reply))) {
        const struct prefixes_reply *page = reply.body;
        for (size_t i = 0; more && i < page->prefixes.count; i++) {
            const struct shared_prefix *each =
                (const struct shared_prefix *)page->prefixes.items + i;
            more = visit(context,
                         &RECURD_INIT(recurd_prefix_info, .model = each->model, .salt = each->salt,
                                      .position = each->position, .bytes = each->bytes,
                                      .tier = each->tier, .idle_ms = each->idle_ms));
        }
        more = more && page->cursor.present;
        request.cursor = page->cursor.value;
        reply_free(reply);
    }
    return status;
}

recurd_status recurd_list_models(recurd_client *client, recurd_model_fn *visit, void *context)
{
    struct reply reply;
    const recurd_status status = client_run(client, COMMAND_MODELS, NULL, &reply);
    if (status)
        return status;
    const struct wire_list models = ((const struct models_reply *)reply.body)->models;
    bool more = true;
    for (size_t i = 0; more && i < models.count; i++) {
        const struct model_entry *each = (const struct model_entry *)models.items + i;
        more = visit(context,
                     &RECURD_INIT(recurd_model_info, .name = each->name, .revision = each->revision,
                                  .layers = each->layers, .deterministic = each->deterministic,
                                  .state_bytes = each->state_bytes, .sequences = each->sequences));
    }
    reply_free(reply);
    return RECURD_OK;
}

recurd_status recurd_erase(recurd_client *client, const recurd_filter *filter,
                           recurd_erase_report *report)
{
    struct error error;
    struct list_request read = {0};
    struct reply reply;
    recurd_erase_report own = {0};
    if (report && sized_write(report, &own, sizeof own, "recurd_erase_report", &error))
        return client_fail(&error);
    recurd_status status = read_filter(filter, &read);
    const struct erase_request request = {read.model, read.salt, read.id_prefix};
    if (status || (status = client_run(client, COMMAND_ERASE, &request, &reply)))
        return status;
    const struct erase_reply *erased = reply.body;
    own =
        RECURD_INIT(recurd_erase_report, .sequences = erased->sequences,
                    .prefixes = erased->prefixes, .published_prefixes = erased->published_prefixes);
    reply_free(reply);
    return report ? sized_write(report, &own, sizeof own, "recurd_erase_report", &error)
                  : RECURD_OK;
}
