#include "server/request/holds.h"

#include <stdlib.h>
#include <string.h>

struct numbered_hold {
    LIST_ENTRY(numbered_hold) link;
    struct table_link number; /* each hash is the key itself */
    struct table_link owner;
    struct hold *hold;
};

recurd_status holds_init(struct holds *holds, struct cache *cache, struct intake *intake,
                         struct error *error)
{
    *holds = (struct holds){cache, intake};
    return table_init(&holds->by_number, error) ? error->status
                                                : table_init(&holds->by_owner, error);
}

static void drop(struct holds *holds, struct numbered_hold *entry)
{
    LIST_REMOVE(entry, link);
    table_remove(&holds->by_number, &entry->number);
    table_remove(&holds->by_owner, &entry->owner);
    hold_release(holds->cache, entry->hold);
    free(entry);
}

static void drop_ownerless(struct holds *holds, bool all)
{
    for (struct numbered_hold *each = LIST_FIRST(&holds->all), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        if (all || !intake_is_connected(holds->intake, (uint32_t)each->owner.hash))
            drop(holds, each);
    }
}

void holds_destroy(struct holds *holds)
{
    drop_ownerless(holds, true);
    table_destroy(&holds->by_number);
    table_destroy(&holds->by_owner);
}

void holds_pump(struct holds *holds)
{
    if (holds->intake->holder_has_gone)
        drop_ownerless(holds, false);
    holds->intake->holder_has_gone = false;
}

static recurd_status check_count(const struct holds *holds, uint32_t owner, struct error *error)
{
    int32_t count = 0;
    for (struct table_link *each = table_first(&holds->by_owner, owner); each;
         each = table_next(each))
        count++;
    if (count >= LIMIT_HOLDS)
        return error_set(error, RECURD_FULL, "this caller has %d holds already; release one",
                         LIMIT_HOLDS);
    return RECURD_OK;
}

recurd_status holds_add(struct request *request, struct hold *hold, uint64_t *number)
{
    struct holds *holds = request->services->holds;
    struct error *error = &request->error;
    struct numbered_hold *entry = NULL;
    if (!check_count(holds, request->caller, error) && !cache_draw_bits(number, error) &&
        !(entry = malloc(sizeof *entry)))
        error_set(error, RECURD_NO_MEMORY, "no memory for a hold");
    if (!entry) {
        hold_release(holds->cache, hold);
        return error->status;
    }
    entry->hold = hold;
    LIST_INSERT_HEAD(&holds->all, entry, link);
    table_add(&holds->by_number, &entry->number, *number);
    table_add(&holds->by_owner, &entry->owner, request->caller);
    request->place.caller->owns_holds = true;
    return RECURD_OK;
}

static struct numbered_hold *find(const struct request *request, uint64_t number)
{
    struct table_link *link = table_first(&request->services->holds->by_number, number);
    struct numbered_hold *entry = link ? TABLE_ENTRY(link, struct numbered_hold, number) : NULL;
    return entry && strcmp(entry->hold->model->tenant, request->tenant) == 0 ? entry : NULL;
}

struct hold *holds_find(struct request *request, uint64_t number, bool offer)
{
    const struct numbered_hold *entry = find(request, number);
    if (entry && offer == (entry->hold->tokens != NULL))
        return entry->hold;
    if (entry)
        error_set(&request->error, RECURD_INVALID, "the hold is %s",
                  offer ? "on a hit, and takes no parts" : "an offer, and has nothing to get");
    else
        error_set(&request->error, RECURD_NOT_FOUND,
                  "there is no such hold; it was released, or its connection has closed");
    return NULL;
}

void holds_release(struct request *request, uint64_t number)
{
    struct numbered_hold *entry = find(request, number);
    if (entry)
        drop(request->services->holds, entry);
}
