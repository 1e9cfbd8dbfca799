#include "server/request/holds.h"

#include <stdlib.h>
#include <string.h>

struct numbered_hold {
    LIST_ENTRY(numbered_hold) link; /* among its owner's */
    struct table_link number;       /* the hash is the key itself */
    struct caller *owner;
    struct hold *hold;
};

static void drop(struct holds *holds, struct numbered_hold *entry)
{
    LIST_REMOVE(entry, link);
    entry->owner->hold_count--;
    table_remove(&holds->by_number, &entry->number);
    hold_release(holds->cache, entry->hold);
    free(entry);
}

void holds_release_all(struct holds *holds, const struct caller *owner)
{
    for (struct numbered_hold *each = LIST_FIRST(&owner->holds), *next; each; each = next) {
        next = LIST_NEXT(each, link);
        drop(holds, each);
    }
}

recurd_status holds_add(struct request *request, struct hold *hold, uint64_t *number)
{
    struct holds *holds = request->services->holds;
    struct caller *owner = request->place.caller;
    struct error *error = &request->error;
    struct numbered_hold *entry = NULL;
    if (owner->hold_count >= LIMIT_HOLDS)
        error_set(error, RECURD_FULL, "this caller has %d holds already; release one", LIMIT_HOLDS);
    else if (!cache_draw_bits(number, error) && !(entry = malloc(sizeof *entry)))
        error_set(error, RECURD_NO_MEMORY, "no memory for a hold");
    if (!entry) {
        hold_release(holds->cache, hold);
        return error->status;
    }
    *entry = (struct numbered_hold){.owner = owner, .hold = hold};
    LIST_INSERT_HEAD(&owner->holds, entry, link);
    owner->hold_count++;
    table_add(&holds->by_number, &entry->number, *number);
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
