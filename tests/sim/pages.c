/*
 * The operations on pages and on whole checkpoints. A page's bytes follow from the history up to
 * its end, so a page that is shared by mistake, or served in another's place, shows.
 */
#include "tests/sim/sim.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static const struct paging paging = {3, 1368, "kv"};

static int64_t page_end(int64_t position, size_t page)
{
    return (int64_t)paging_start(&paging, (size_t)position, page + 1);
}

static size_t page_bytes(int64_t position, size_t page)
{
    return paging_bytes(&paging, (size_t)position, page, 1);
}

static void fill_part(const struct history *history, int64_t position, const struct model *model,
                      const struct cache_part *part)
{
    char *to = part->data + model->slot_bytes;
    memset(part->data, 0xab, model->slot_bytes);
    for (int32_t layer = 0; layer < PLAIN_LAYERS; layer++)
        plain_fill(history, position, layer, part->data + model->layers[layer].state_offset,
                   op_layout(&model->layers[layer].shape).bytes);
    for (size_t page = 0; page < part->count; to += page_bytes(position, page++))
        plain_fill(history, page_end(position, page), SIM_PAGE_USE, to, page_bytes(position, page));
}

static bool part_matches(const struct history *history, int64_t position, const struct model *model,
                         const struct cache_part *part)
{
    const char *from = part->data + (part->state ? model->slot_bytes : 0);
    bool right = true;
    for (int32_t layer = 0; part->state && layer < PLAIN_LAYERS; layer++)
        right = right && plain_layer_matches(history, position, model, layer, part->data);
    for (size_t page = part->first; page < part->first + part->count;
         from += page_bytes(position, page++))
        right = right && plain_matches(history, page_end(position, page), SIM_PAGE_USE, from,
                                       page_bytes(position, page));
    return right;
}

static void give_room(struct call *call, const struct model *model, const struct paging *cut)
{
    struct error error;
    size_t bytes = 0;
    const recurd_status status =
        cache_measure_part(model, cut, (size_t)call->positions[0], &call->part, &bytes, &error);
    call->args.data = call->part.data = malloc(bytes + 1);
    assert(status == RECURD_OK && call->part.data);
}

void sim_drop_offer(struct sim *sim, struct life *life)
{
    hold_release(sim->cache, life->offer);
    life->offer = NULL;
}

/* What was put before a failure may have evicted, so that is no refusal. */
static void on_offer_filled(struct call *call, const struct cache_result *result)
{
    call->life->waiting = false;
    call->sim->failures += result->failure != NULL;
    if (result->failure)
        sim_drop_offer(call->sim, call->life);
}

void sim_offer(struct sim *sim, struct life *life, int64_t position)
{
    struct model *model = life->name->model;
    struct error error;
    if (!sim->paged || position == 0 || position > life->history.count)
        return;
    struct prompt *tokens = plain_prompt(&life->history, position);
    life->offer = hold_offer(sim->cache, model, tokens, &paging,
                             page_names(model, tokens, &paging, &error), &error);
    prompt_release(tokens);
    sim_trace(sim, "offer %s at %" PRId64 "%s", life->name->label, position,
              life->offer ? "" : ", in vain");
    sim->refusals += !life->offer;
    if (!life->offer)
        return;
    struct call *call = sim_call(sim, life, on_offer_filled);
    call->args.hold = life->offer;
    call->positions[0] = position;
    call->part = (struct cache_part){true, 0, life->offer->page_count};
    give_room(call, model, &paging);
    fill_part(&life->history, position, model, &call->part);
    if (rng_one_in(sim->rng, 2)) { /* as for a sequence's own checkpoint */
        call->part.state = false;
        call->part.data += model->slot_bytes;
    }
    life->waiting = true;
    const recurd_status status = cache_put_part(sim->cache, &call->part, &call->args, &error);
    assert(status == RECURD_OK);
}

static void on_put(struct call *call, const struct cache_result *result)
{
    call->sim->failures += result->failure != NULL;
    sim_require(call->sim,
                result->failure || !call->replaces || !result->checkpoint ||
                    result->checkpoint->file,
                "a put that was to reach the disk has no file");
}

void sim_put(struct sim *sim, struct life *life)
{
    struct error error;
    const enum put_durability durability =
        (enum put_durability)rng_below(sim->rng, PUT_ON_DISK + sim->cache->config.has_state_dir);
    struct call *call = sim_call(sim, life, on_put);
    call->args.hold = life->offer;
    call->replaces = durability == PUT_ON_DISK;
    sim_trace(sim, "put the offer of %s in way %d", life->name->label, durability);
    const recurd_status status = cache_put(sim->cache, durability, &call->args, &error);
    assert(status == RECURD_OK);
}

static void on_got(struct call *call, const struct cache_result *result)
{
    if (result->failure)
        return;
    sim_require(
        call->sim,
        part_matches(&call->history, call->positions[0], call->args.hold->model, &call->part),
        "a part that was got for %s is wrong for position %" PRId64, call->life->name->label,
        call->positions[0]);
    call->sim->report.pages_checked += (int64_t)call->part.count;
}

void sim_get(struct sim *sim, struct life *life, struct checkpoint *checkpoint, bool all)
{
    struct error error;
    struct hold *hold = checkpoint && checkpoint->position > 0
                            ? hold_hit(sim->cache, &checkpoint, 1, &error)
                            : NULL;
    if (!hold)
        return;
    struct snapshot *state = checkpoint->snapshot;
    const int64_t pages = (int64_t)paging_count(&state->paging, (size_t)checkpoint->position);
    struct call *call = sim_call(sim, life, on_got);
    call->args.hold = hold;
    call->history = life->history;
    call->positions[0] = checkpoint->position;
    call->part.state = all || rng_one_in(sim->rng, 2);
    call->part.first = all ? 0 : (size_t)rng_below(sim->rng, pages + 1);
    call->part.count = (size_t)pages - call->part.first;
    call->part.count -= all ? 0 : (size_t)rng_below(sim->rng, (int64_t)call->part.count / 2 + 1);
    give_room(call, state->model, &state->paging);
    sim_trace(sim, "get %zu pages from %zu on for %s at %" PRId64, call->part.count,
              call->part.first, life->name->label, checkpoint->position);
    const recurd_status status =
        cache_get_part(sim->cache, state, &call->part, &call->args, &error);
    assert(status == RECURD_OK);
    hold_release(sim->cache, hold);
}

void sim_get_orphan(struct sim *sim, struct checkpoint *orphan)
{
    const struct prompt *tokens = orphan->tokens;
    struct life stranger = {
        .name = sim->names,
        .history = {tokens->salt[0] ? 1 : 2 * (int32_t)tokens->context.count, orphan->position}};
    memcpy(stranger.history.tokens, tokens->ids, tokens->count * sizeof *tokens->ids);
    sim_get(sim, &stranger, orphan, true);
    sim_drain(sim);
}

void sim_fetch(struct sim *sim, struct life *life)
{
    struct prompt *tokens = plain_prompt(&life->history, life->history.count);
    struct checkpoint *found = NULL;
    if (cache_match(sim->cache, &life->name->model, 1, tokens,
                    rng_one_in(sim->rng, 4) ? NULL : &paging, &found) > 0)
        sim_get(sim, life, found, false);
    prompt_release(tokens);
}
