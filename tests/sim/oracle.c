/* What a caller knows of its sequences, and the calls through which it learns more. */
#include "tests/sim/sim.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct life *sim_begin_life(struct sim *sim, struct name *name, struct sequence *sequence)
{
    struct life *life = malloc(sizeof *life);
    assert(life);
    *life = (struct life){sim->lives, name, sequence,
                          .history.salt = rng_one_in(sim->rng, 3) ? 1 + rng_below(sim->rng, 2) : 0,
                          .keeps_up_to = INT64_MAX};
    sim->lives = name->life = life;
    return life;
}

void sim_add_ghost(struct name *name, const struct history *history)
{
    assert(name->ghost_count < SIM_MAX_GHOSTS);
    name->ghosts[name->ghost_count++] = *history;
}

void sim_learn(struct sim *sim, struct life *life)
{
    const struct sequence *sequence = life->sequence;
    int64_t furthest = 0;
    for (int32_t layer = 0; layer < PLAIN_LAYERS; layer++) {
        const struct sequence_layer *track = &sequence->layers[layer];
        const struct state_draft *draft = &track->draft;
        sim_require(sim,
                    !life->exact || (track->position == life->positions[layer] && !track->fault &&
                                     ((draft->tokens > 0) == life->drafted || life->rested)),
                    "%s has changed in a clean stop, or at rest", life->name->label);
        sim_require(sim,
                    plain_matches(&life->history, track->position, SIM_DRAFT_USE + layer,
                                  draft->data, draft->bytes),
                    "%s is at %" PRId64 ", where it never was, or has a wrong draft",
                    life->name->label, track->position);
        life->positions[layer] = track->position;
        furthest = track->position > furthest ? track->position : furthest;
    }
    if (sequence->faulty_layers == 0)
        life->history.count = furthest;
    life->drafted = sequence->drafted_layers > 0;
    life->epoch = sequence->epoch;
    life->known = true;
    life->exact = life->rested = false;
    life->keeps_up_to = INT64_MAX;
    sim_trace(sim, "  %s is at %" PRId64, life->name->label, furthest);
}

bool sim_save_is_due(const struct sim *sim, const struct life *life, int64_t position)
{
    return life->saved[position] > 0 && position <= life->keeps_up_to && !sim->plan->rots &&
           life->saves - life->saved[position] < sim->cache->config.keep_saves;
}

void sim_end_call(struct call *call)
{
    LIST_REMOVE(call, link);
    prompt_release(call->args.tokens);
    free((void *)call->args.data);
    free(call);
}

static void on_done(void *context, const struct cache_result *result)
{
    struct call *call = context;
    if (result->failure)
        sim_judge_failure(call->sim, result->failure);
    if (call->done)
        call->done(call, result);
    free(result->data);
    sim_end_call(call);
}

struct call *sim_call(struct sim *sim, struct life *life,
                      void (*done)(struct call *call, const struct cache_result *result))
{
    struct call *call = malloc(sizeof *call);
    assert(call);
    *call = (struct call){.sim = sim, .life = life, .args = {on_done, call}, .done = done};
    LIST_INSERT_HEAD(&sim->calls, call, link);
    return call;
}

static void on_opened(struct call *call, const struct cache_result *result)
{
    struct life *life = call->life;
    life->waiting = false;
    if (result->sequence->deleted)
        life->name->life = NULL;
    else if (!result->failure)
        sim_learn(call->sim, life);
}

void sim_open(struct sim *sim, struct life *life, bool created)
{
    struct error error;
    life->waiting = true;
    sim_trace(sim, "open %s", life->name->label);
    const recurd_status status = cache_open(sim->cache, life->sequence, created,
                                            &sim_call(sim, life, on_opened)->args, &error);
    assert(status == RECURD_OK);
}

static void on_read(struct call *call, const struct cache_result *result)
{
    if (result->failure)
        return;
    const struct history *history = &call->life->history;
    const struct model *model = result->sequence->model;
    const char *data = result->data;
    const size_t attached =
        result->checkpoint ? result->checkpoint->snapshot->attachments.bytes : 0;
    bool right = plain_matches(history, sim_attachment_position(result->position),
                               SIM_ATTACHMENT_USE, data + model->slot_bytes, attached);
    for (int32_t layer = 0; layer < PLAIN_LAYERS; layer++)
        right = right && plain_layer_matches(history, result->position, model, layer, data);
    const struct prompt *tokens = result->checkpoint ? result->checkpoint->tokens : NULL;
    if (tokens)
        right = right && (int64_t)tokens->count == result->position &&
                memcmp(tokens->ids, history->tokens, tokens->count * sizeof(int32_t)) == 0;
    sim_require(call->sim, right, "what was read of %s is wrong for position %" PRId64,
                call->life->name->label, result->position);
    call->sim->report.states_checked++;
}

void sim_read(struct sim *sim, struct life *life, struct wire_optional at)
{
    struct error error;
    struct call *call = sim_call(sim, life, on_read);
    call->args.at = at;
    sim_trace(sim, "read %s at %" PRId64, life->name->label, at.present ? at.value : -1);
    const recurd_status status = cache_read_state(sim->cache, life->sequence, &call->args, &error);
    assert(status == RECURD_OK);
}
