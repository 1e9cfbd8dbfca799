#include "server/commands/comparison.h"

#include "protocol/base/limits.h"
#include "protocol/base/size.h"
#include "server/sched/worker.h"

#include <stdlib.h>

struct comparison {
    uv_work_t work;
    struct request *request;
    bool (*rest)(struct request *request);
    size_t most; /* tokens that the look-up can find */
    size_t count;
    struct prompt *guesses[LIMIT_RANKS]; /* each has a reference */
    bool same[LIMIT_RANKS];
};

static void compare(uv_work_t *work)
{
    struct comparison *self = work->data;
    for (size_t i = 0; i < self->count; i++)
        self->same[i] = prompt_ids_begin(self->request->tokens, self->guesses[i]);
}

static void on_compared(uv_work_t *work, int cancelled)
{
    (void)cancelled;
    struct comparison *self = work->data;
    for (size_t i = 0; i < self->count; i++) {
        if (self->same[i])
            prompt_note_same_ids(self->request->tokens, self->guesses[i]);
        prompt_release(self->guesses[i]);
    }
    prompt_shorten(self->request->tokens, self->most);
    if (!self->rest(self->request))
        request_resume(self->request);
    free(self);
}

static bool is_worth_a_thread(size_t tokens)
{
    return tokens * sizeof(int32_t) > LOOP_MAX_BYTES;
}

bool comparison_fetch(struct request *request, struct comparison_args args)
{
    const struct cache *cache = request->services->cache;
    struct comparison *self =
        is_worth_a_thread(args.count * request->tokens->count) ? malloc(sizeof *self) : NULL;
    if (!self)
        return args.rest(request);
    *self = (struct comparison){{.data = self}, request, args.rest};
    size_t shortest = request->tokens->count;
    size_t all = 0;
    for (size_t i = 0; i < args.count; i++) {
        const struct prefix_entry *guess =
            prefixes_guess(&cache->prefixes, args.models[i], request->tokens);
        shortest = size_min(shortest, guess ? guess->tokens->count : 0);
        all += guess ? guess->tokens->count : 0;
        if (guess)
            self->guesses[self->count++] = TABLE_ENTRY(guess, struct checkpoint, prefix)->tokens;
    }
    /* No hit is longer than a guess, so the look-up need not search that far again. */
    self->most = args.only_looks && !cache->io.remote.store ? shortest : request->tokens->count;
    if (!is_worth_a_thread(all)) {
        prompt_shorten(request->tokens, self->most);
        free(self);
        return args.rest(request);
    }
    for (size_t i = 0; i < self->count; i++)
        prompt_retain(self->guesses[i]);
    uv_queue_work(request->services->loop, &self->work, compare, on_compared);
    return true;
}
