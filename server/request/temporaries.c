#include "server/request/temporaries.h"

#include "cache/cache.h"

enum {
    RETRY_MS = 1000
};

void temporaries_add(const struct request *request, struct sequence *sequence)
{
    sequence_make_temporary(request->services->cache, sequence, request->caller);
    request->place.caller->owns_temporaries = true;
}

void temporaries_pump(struct temporaries *temporaries, uint64_t now_ms)
{
    if (temporaries->due_at_ms == 0 || now_ms < temporaries->due_at_ms)
        return;
    temporaries->due_at_ms = 0;
    struct sequence *next = NULL;
    for (struct sequence *each = TAILQ_FIRST(&temporaries->cache->temporaries); each; each = next) {
        struct error leased;
        next = TAILQ_NEXT(each, links[LINK_TEMPORARY]);
        if (!intake_is_connected(temporaries->intake, each->owner) &&
            cache_remove(temporaries->cache, each, &(struct cache_args){0}, &leased))
            temporaries->due_at_ms = now_ms + RETRY_MS;
    }
}
