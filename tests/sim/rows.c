/* Stands in for the lanes and for attached callers: all that writes a slot, by the same rules. */
#include "tests/sim/sim.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static struct sim_row *add(struct sim *sim, struct life *life, int32_t layer)
{
    struct sim_row *row = malloc(sizeof *row);
    assert(row);
    *row = (struct sim_row){.life = life, .sequence = life->sequence, .layer = layer};
    row->tickets[layer] = sequence_take_ticket(life->sequence, layer);
    TAILQ_INSERT_TAIL(&sim->rows, row, link);
    return row;
}

void sim_add_row(struct sim *sim, struct life *life, int32_t layer, int32_t tokens, bool poisons)
{
    const int64_t position = life->sequence->layers[layer].promised.position + tokens;
    plain_extend(&life->history, position, sim->rng);
    sequence_promise(life->sequence, layer, position, 0);
    struct sim_row *row = add(sim, life, layer);
    row->tokens = tokens;
    row->poisons = poisons;
}

void sim_ask_lease(struct sim *sim, struct life *life)
{
    sim_trace(sim, "lease %s", life->name->label);
    struct sim_row *row = add(sim, life, 0);
    row->leases = true;
    for (int32_t layer = 1; layer < PLAIN_LAYERS; layer++)
        row->tickets[layer] = sequence_take_ticket(life->sequence, layer);
    lease_ask(sim->cache, life->sequence, (uint64_t)(uintptr_t)life);
    life->waiting = true;
}

/* As a kernel finds it: through the table on the device. */
static char *slot_of(const struct sim *sim, const struct sequence *sequence)
{
    return sim->cache->pool.base + *pool_entry(&sim->cache->pool, &sequence->slot);
}

static void advance(struct sim *sim, struct life *life, const struct sequence *sequence,
                    int32_t layer, int32_t tokens)
{
    char *slot = slot_of(sim, sequence);
    int64_t *position = &life->positions[layer];
    plain_fold_layer(sequence->model, layer, slot);
    sim_require(sim, plain_layer_matches(&life->history, *position, sequence->model, layer, slot),
                "layer %d of %s is wrong for position %" PRId64, layer, life->name->label,
                *position);
    sim->report.states_checked++;
    *position += tokens;
    plain_extend(&life->history, *position, sim->rng);
    plain_fill_layer(&life->history, *position, sequence->model, layer, slot);
    plain_defer_layer(sequence->model, layer, slot, *position);
}

static void spoil(const struct sim *sim, const struct sequence *sequence, int32_t layer)
{
    memset(slot_of(sim, sequence) + sequence->model->layers[layer].state_offset, 0xff, 64);
}

void sim_use_lease(struct sim *sim, struct life *life)
{
    struct sequence *sequence = life->sequence;
    const int32_t choice = rng_below(sim->rng, 6);
    sim_trace(sim, "the holder of %s does %d", life->name->label, choice);
    if (choice == 0) {
        spoil(sim, sequence, 0);
        lease_forfeit_all(sim->cache, sequence->lease.holder);
        life->known = false;
        life->held = 0;
    } else if (choice < 3) {
        lease_end(sim->cache, sequence, (const void *)slot_of(sim, sequence));
    } else {
        for (int32_t layer = 0; layer < PLAIN_LAYERS; layer++)
            advance(sim, life, sequence, layer, life->history.count < PLAIN_MAX_TOKENS - 1);
    }
}

/* Whether a slot lies where it cannot move: under a lease, or as a declared checkpoint. */
static bool has_obstacle(const struct cache *cache)
{
    int64_t pinned = 0;
    int64_t cursor = 0;
    for (const struct sequence *each; (each = cache_next(cache, &cursor));)
        pinned += each->pinned && each->lease.phase == LEASE_NONE;
    return cache->ledger.fixed.slots > pinned;
}

/* Room was promised, so neither sizes, pins nor a full disk may keep a sequence from its slot. */
static void judge_refusal(struct sim *sim, const struct error *failure)
{
    sim_judge_failure(sim, failure);
    sim_require(sim, failure->status != RECURD_FULL || sim->had_obstacle, "an advance failed: %s",
                failure->message);
}

static bool has_turn(const struct sim_row *row)
{
    bool due = sequence_is_serving(row->sequence, row->layer, row->tickets[row->layer]);
    for (int32_t layer = 1; row->leases && layer < PLAIN_LAYERS; layer++) {
        const struct sequence_layer *track = &row->sequence->layers[layer];
        due = due && track->serving == row->tickets[layer] && !track->owes;
    }
    return due;
}

static void end(struct sim *sim, struct sim_row *row, recurd_status status)
{
    struct sequence *sequence = row->sequence;
    if (row->leases && status)
        lease_cancel(sim->cache, sequence);
    else if (row->leases)
        lease_grant(sim->cache, sequence);
    else
        sequence_count_change(sequence, row->layer);
    row->life->waiting &= !row->leases;
    for (int32_t layer = 1; row->leases && layer < PLAIN_LAYERS; layer++)
        cache_return_ticket(sim->cache, sequence, layer);
    cache_return_ticket(sim->cache, sequence, row->layer);
    TAILQ_REMOVE(&sim->rows, row, link);
    free(row);
}

/* The slot is written as late as can be, to show any move that did not wait for the ticket. */
static void land(struct sim *sim, struct sim_row *row)
{
    struct sequence *sequence = row->sequence;
    sim_require(sim, sequence->layers[row->layer].position == row->life->positions[row->layer],
                "%s reports a wrong position", row->life->name->label);
    advance(sim, row->life, sequence, row->layer, row->launched);
    cache_note_advance(sim->cache, sequence, row->layer, row->launched);
    row->tokens -= row->launched;
    row->launched = 0;
    if (row->poisons) {
        spoil(sim, sequence, row->layer);
        sequence_set_fault(sequence, row->layer, RECURD_POISONED);
    }
    if (row->tokens == 0 || row->poisons)
        end(sim, row, RECURD_OK);
}

static bool launch(struct sim *sim, struct sim_row *row)
{
    struct error failure;
    recurd_status status = sequence_check_sound(row->sequence, &failure);
    if (status == RECURD_OK)
        status = cache_ready_slot(sim->cache, row->sequence, row->layer, &failure);
    if (status == CACHE_WAIT)
        return false;
    if (status)
        judge_refusal(sim, &failure);
    if (status || row->leases)
        end(sim, row, status);
    else
        row->launched = cache_cut(row->sequence, row->layer, row->tokens);
    return true;
}

bool sim_step_rows(struct sim *sim)
{
    bool moved = false;
    sim->had_obstacle = has_obstacle(sim->cache) || (sim->had_obstacle && !TAILQ_EMPTY(&sim->rows));
    for (struct sim_row *row = TAILQ_FIRST(&sim->rows), *next; row; row = next) {
        next = TAILQ_NEXT(row, link);
        moved |= row->launched > 0;
        if (row->launched > 0 && rng_one_in(sim->rng, 2))
            land(sim, row);
        else if (row->launched == 0 && has_turn(row))
            moved |= launch(sim, row);
    }
    return moved;
}
