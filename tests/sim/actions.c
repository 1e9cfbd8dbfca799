/* The random operations, and what their replies mean for the plain model. */
#include "tests/sim/sim.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef void action_fn(struct sim *sim, struct life *life);

static struct error refusal;

/* Returns whether the call was accepted. */
static bool accepted(struct call *call, recurd_status status)
{
    if (status == RECURD_OK)
        return true;
    sim_trace(call->sim, "  refused: %s", refusal.message);
    call->sim->refusals++;
    sim_end_call(call);
    return false;
}

static int64_t promised(const struct life *life, int32_t layer)
{
    return life->sequence->layers[layer].promised.position;
}

static int64_t furthest(const struct life *life)
{
    int64_t position = 0;
    for (int32_t layer = 0; layer < PLAIN_LAYERS; layer++)
        position = promised(life, layer) > position ? promised(life, layer) : position;
    return position;
}

/* Usually every layer, to one position; sometimes not all of them. */
static void advance(struct sim *sim, struct life *life)
{
    const int64_t target = furthest(life) + 1 + rng_below(sim->rng, 6);
    const int32_t layers = rng_one_in(sim->rng, 8) ? 1 : PLAIN_LAYERS;
    if (target > PLAIN_MAX_TOKENS || life->sequence->faulty_layers > 0 ||
        cache_check_reach(sim->cache, life->sequence, &refusal))
        return;
    sim_trace(sim, "advance %d layers of %s to %" PRId64, layers, life->name->label, target);
    sequence_drop_drafts(sim->cache, life->sequence);
    life->drafted = false;
    for (int32_t layer = 0; layer < layers; layer++)
        sim_add_row(sim, life, layer, (int32_t)(target - promised(life, layer)),
                    rng_one_in(sim->rng, 200));
}

static void draft(struct sim *sim, struct life *life)
{
    if (life->sequence->tickets_out > 0 || life->sequence->faulty_layers > 0)
        return;
    sim_trace(sim, "draft on %s", life->name->label);
    for (int32_t layer = 0; layer < PLAIN_LAYERS; layer++) {
        void *data = malloc(SIM_DRAFT_BYTES);
        assert(data);
        plain_fill(&life->history, life->positions[layer], SIM_DRAFT_USE + layer, data,
                   SIM_DRAFT_BYTES);
        sequence_set_draft(sim->cache, life->sequence, layer,
                           (struct state_draft){2, data, SIM_DRAFT_BYTES});
    }
    life->drafted = true;
}

/* Often that of a checkpoint. */
static int64_t some_position(struct sim *sim, const struct life *life)
{
    const int64_t position = rng_below(sim->rng, life->history.count + 2);
    const struct checkpoint *near = checkpoint_before(life->sequence, position);
    return near && !rng_one_in(sim->rng, 3) ? near->position : position;
}

/* The attachment's bytes follow `offset` others in the order's data. */
static char *give_cargo(struct call *call, const struct history *history, int64_t position,
                        size_t offset)
{
    struct rng *rng = call->sim->rng;
    const size_t bytes = call->sim->mixed && rng_one_in(rng, 4)
                             ? 8 << (rng_one_in(rng, 3) ? 10 : rng_below(rng, 15))
                             : 0;
    char *data = calloc(1, offset + bytes + 1);
    assert(data);
    call->args.data = data;
    plain_fill(history, sim_attachment_position(position), SIM_ATTACHMENT_USE, data + offset,
               bytes);
    call->attachment = (struct safetensors_entry){"kv", "U8", 1, {(int64_t)bytes}, NULL, bytes};
    call->args.attachments = (struct attachments){&call->attachment, bytes > 0, bytes};
    if (position > 0 && rng_one_in(rng, 2))
        call->args.tokens = plain_prompt(history, position);
    call->args.share = call->args.tokens && rng_one_in(rng, 2);
    return data;
}

static void on_saved(struct call *call, const struct cache_result *result)
{
    struct life *life = call->life;
    if (result->failure)
        return;
    sim_trace(call->sim, "  %s is saved at %" PRId64, life->name->label, result->position);
    if (life == life->name->life && life->keeps_up_to == INT64_MAX && call->replaces)
        life->name->ghost_count = 0;
    if (life->saves - life->saved[result->position] > call->sim->cache->config.keep_saves)
        life->attached[result->position] = 0; /* that save may have been pushed out */
    if (call->save > life->saved[result->position])
        life->saved[result->position] = call->save;
    life->attached[result->position] |=
        sim_cargo(call->attachment.bytes > 0, call->args.hold != NULL);
}

static void on_checkpointed(struct call *call, const struct cache_result *result)
{
    struct life *life = call->life;
    if (!result->failure && call->save == life->asks && result->position > life->held)
        life->held = result->position;
}

static void checkpoint_or_save(struct sim *sim, struct life *life, bool saves)
{
    struct call *call = sim_call(sim, life, saves ? on_saved : on_checkpointed);
    call->replaces = life->name->ghost_count > 0 && life->sequence->checkpoint_count == 0 &&
                     life->sequence->ops == 0;
    const bool leased = life->sequence->lease.phase == LEASE_HELD;
    int64_t position = leased ? life->positions[0] : promised(life, 0);
    const int32_t choice = life->offer ? 0 : rng_below(sim->rng, 6);
    if (choice == 0)
        position = life->offer ? (int64_t)life->offer->tokens->count : some_position(sim, life);
    if (choice == 1 && !saves)
        position = furthest(life) + 1 + rng_below(sim->rng, 8);
    position = position < PLAIN_MAX_TOKENS ? position : PLAIN_MAX_TOKENS;
    plain_extend(&life->history, position, sim->rng);
    give_cargo(call, &life->history, position, 0);
    if (life->offer && !call->args.tokens)
        call->args.tokens = prompt_retain(life->offer->tokens);
    call->args.hold = life->offer;
    call->args.at = (struct wire_optional){choice < 2 || call->args.attachments.count, position};
    life->saves += saves || call->args.tokens || call->attachment.bytes; /* may replace a save */
    life->held = 0;
    call->save = saves ? life->saves : ++life->asks;
    life->asks += saves || choice < 2 || !TAILQ_EMPTY(&life->sequence->scheduled_checkpoints) ||
                  life->sequence->ops > 0; /* then its hold may be another's */
    sim_trace(sim, "%s %s at %" PRId64 ", with %zu bytes%s", saves ? "save" : "checkpoint",
              life->name->label, position, call->attachment.bytes,
              call->args.tokens ? " and tokens" : "");
    accepted(call, saves ? cache_save(sim->cache, life->sequence, &call->args, &refusal)
                         : cache_checkpoint(sim->cache, life->sequence, &call->args, &refusal));
}

static void checkpoint(struct sim *sim, struct life *life)
{
    checkpoint_or_save(sim, life, false);
}

static void save(struct sim *sim, struct life *life)
{
    checkpoint_or_save(sim, life, true);
}

static void offer(struct sim *sim, struct life *life)
{
    sim_offer(sim, life, rng_one_in(sim->rng, 4) ? some_position(sim, life) : promised(life, 0));
}

static void get_own(struct sim *sim, struct life *life)
{
    sim_get(sim, life, checkpoint_before(life->sequence, some_position(sim, life)), false);
}

static void use_offer(struct sim *sim, struct life *life)
{
    if (life->offer->held[life->offer->page_count] && !rng_one_in(sim->rng, 4))
        sim_put(sim, life);
    else if (!rng_one_in(sim->rng, 8))
        checkpoint_or_save(sim, life, !rng_one_in(sim->rng, 3));
    sim_drop_offer(sim, life);
}

static void read_state(struct sim *sim, struct life *life)
{
    sim_read(sim, life, (struct wire_optional){rng_one_in(sim->rng, 2), some_position(sim, life)});
}

/* What the sweep did not make final may still come back in a crash. */
static void on_moved(struct call *call, const struct cache_result *result)
{
    struct life *life = call->life;
    const struct sequence *sequence = result->sequence;
    life->waiting = false;
    if (sequence->deleted) {
        life->name->life = NULL;
        return;
    }
    if (result->failure && sequence->stored)
        sim_add_ghost(life->name, &life->history);
    for (int64_t position = life->keeps_up_to + (life->keeps_up_to < INT64_MAX);
         position <= PLAIN_MAX_TOKENS; position++)
        life->saved[position] = life->attached[position] = 0;
    life->held = 0;
    if (call->replaces && result->position >= 0)
        life->history = call->history;
    if (call->args.at.present && !result->failure && !call->replaces)
        sim_require(call->sim, result->position <= call->args.at.value, "a rewind went ahead");
    for (int64_t position = result->position + 1;
         !result->failure && !call->sim->plan->rots && position <= PLAIN_MAX_TOKENS; position++)
        sim_require(call->sim, !sim_save_is_due(call->sim, life, position),
                    "a rewind passed the save at %" PRId64, position);
    sim_learn(call->sim, life);
}

static void rewind_life(struct sim *sim, struct life *life)
{
    struct call *call = sim_call(sim, life, on_moved);
    call->args.at = (struct wire_optional){true, some_position(sim, life)};
    sim_trace(sim, "rewind %s to %" PRId64, life->name->label, call->args.at.value);
    life->keeps_up_to = call->args.at.value;
    life->waiting = accepted(call, cache_rewind(sim->cache, life->sequence, &call->args, &refusal));
    life->keeps_up_to = life->waiting ? life->keeps_up_to : INT64_MAX;
}

/* Another name of the same model that is free, with its sequence created; or NULL. */
static struct life *create_beside(struct sim *sim, const struct life *life)
{
    struct name *name = &sim->names[rng_below(sim->rng, SIM_IDS)];
    struct sequence *sequence = NULL;
    if (name->life || name->model != life->name->model ||
        cache_create(sim->cache, name->model, name->id, &sequence, &refusal))
        return NULL;
    return sim_begin_life(sim, name, sequence);
}

static void fork_life(struct sim *sim, struct life *life)
{
    struct life *branch = create_beside(sim, life);
    if (!branch)
        return;
    struct call *call = sim_call(sim, branch, on_moved);
    call->args.at = (struct wire_optional){rng_one_in(sim->rng, 3), some_position(sim, life)};
    call->history = life->history;
    call->replaces = branch->waiting = true;
    sim_trace(sim, "fork %s from %s", branch->name->label, life->name->label);
    accepted(call, cache_fork(sim->cache, life->sequence, branch->sequence, &call->args, &refusal));
}

/* By a look-up of this life's history, or an import of it; as a new sequence, or over itself. */
static void replace(struct sim *sim, struct life *life)
{
    struct life *target = create_beside(sim, life);
    const bool created = target != NULL;
    const bool imports = rng_one_in(sim->rng, 3);
    target = created ? target : life;
    struct call *call = sim_call(sim, target, on_moved);
    struct history *history = &call->history;
    *history = life->history;
    history->count =
        rng_one_in(sim->rng, 2) ? history->count : rng_below(sim->rng, history->count + 1);
    history->salt = (history->salt + rng_one_in(sim->rng, 8)) % 3;
    call->replaces = target->waiting = true;
    target->keeps_up_to = -1;
    sim_trace(sim, "%s into %s", imports ? "import" : "look up", target->name->label);
    if (!imports) {
        call->args.tokens = plain_prompt(history, history->count);
        accepted(call, cache_look_up(sim->cache, target->sequence, created, &call->args, &refusal));
        return;
    }
    const struct model *model = life->name->model;
    char *slot = give_cargo(call, history, history->count, model->slot_bytes);
    for (int32_t layer = 0; layer < PLAIN_LAYERS; layer++) {
        call->positions[layer] = history->count;
        plain_fill_layer(history, history->count, model, layer, slot);
    }
    call->args.positions = call->positions;
    if (accepted(call, cache_import(sim->cache, target->sequence, created, &call->args, &refusal)))
        return;
    target->waiting = false;
    target->keeps_up_to = INT64_MAX;
    if (created)
        target->name->life = NULL;
}

static bool is_same(const struct history *a, const struct history *b)
{
    return a->salt == b->salt && a->count == b->count &&
           memcmp(a->tokens, b->tokens, sizeof a->tokens) == 0;
}

static void on_removed(struct call *call, const struct cache_result *result)
{
    struct name *name = call->life->name;
    for (size_t i = name->ghost_count; !result->failure && i-- > 0;)
        if (is_same(&name->ghosts[i], &call->history)) {
            name->ghosts[i] = name->ghosts[--name->ghost_count];
            return;
        }
}

/* Its id can be used again at once. */
static void remove_life(struct sim *sim, struct life *life)
{
    struct call *call = sim_call(sim, life, on_removed);
    sim_trace(sim, "delete %s", life->name->label);
    call->history = life->history;
    sim_add_ghost(life->name, &life->history);
    life->name->life = NULL;
    accepted(call, cache_remove(sim->cache, life->sequence, &call->args, &refusal));
}

static void move(struct sim *sim, struct life *life)
{
    struct call *call = sim_call(sim, life, NULL);
    struct sequence *sequence = life->sequence;
    const int32_t choice = rng_below(sim->rng, 8);
    sim_trace(sim, "move %s in way %d", life->name->label, choice);
    accepted(call, choice < 3 ? cache_pin(sim->cache, sequence, choice == 0, &call->args, &refusal)
                   : choice < 5
                       ? cache_prefetch(sim->cache, sequence, &call->args, &refusal)
                       : cache_offload(sim->cache, sequence, choice == 5 ? TIER_HOST : TIER_DISK,
                                       &call->args, &refusal));
}

static void lease(struct sim *sim, struct life *life)
{
    if (life->drafted || cache_check_fixing(sim->cache, life->sequence, &refusal))
        return;
    sim_ask_lease(sim, life);
}

static void rot(struct sim *sim, struct life *life)
{
    (void)life;
    const struct drive_folder *folder = &sim->machine->drive.now;
    if (!sim->plan->rots || folder->count == 0)
        return;
    const struct drive_entry *entry = &folder->entries[rng_below(sim->rng, (int64_t)folder->count)];
    sim_trace(sim, "damage %s", entry->name);
    if (entry->inode->bytes > 0)
        entry->inode->data[rng_below(sim->rng, (int64_t)entry->inode->bytes)] ^= 4;
}

/* Others take all of the disk's free space, or give it back. */
static void share_disk(struct sim *sim, struct life *life)
{
    (void)life;
    struct drive *drive = &sim->machine->drive;
    if (!sim->shares_disk || !rng_one_in(sim->rng, 4))
        return;
    const bool fills = rng_one_in(sim->rng, 3);
    sim_trace(sim, "others %s the disk", fills ? "fill" : "empty");
    drive->capacity_bytes = fills ? drive_used_bytes(drive) : 2 * sim->cache->config.disk_bytes;
    sim->squeezed |= fills;
}

static action_fn *const actions[] = {
    advance,     advance,     advance,     advance,   advance,   advance,   advance,
    advance,     checkpoint,  checkpoint,  save,      save,      save,      read_state,
    draft,       rewind_life, rewind_life, fork_life, fork_life, replace,   replace,
    remove_life, move,        move,        lease,     rot,       share_disk};

static action_fn *const actions_on_pages[] = {advance, advance, offer, offer, sim_fetch, get_own};

/* A holder waits for its call before it touches the slot again. */
static action_fn *const actions_under_lease[] = {
    sim_use_lease, sim_use_lease, sim_use_lease, checkpoint, save, fork_life, read_state};

#define ONE_OF(sim, list) (list)[rng_below((sim)->rng, sizeof(list) / sizeof((list)[0]))]

void sim_act(struct sim *sim)
{
    struct name *name = &sim->names[rng_below(sim->rng, SIM_IDS)];
    struct life *life = name->life;
    struct sequence *sequence = NULL;
    if (!life && rng_one_in(sim->rng, 3) &&
        !cache_create(sim->cache, name->model, name->id, &sequence, &refusal))
        sim_open(sim, sim_begin_life(sim, name, sequence), true);
    if (!life || life->waiting || name->ghost_count == SIM_MAX_GHOSTS)
        return;
    if (life->known && life->sequence->epoch != life->epoch) {
        sim_require(sim, sim->plan->rots, "%s has a new epoch for no reason", name->label);
        life->known = false;
    }
    sim_require(sim,
                life->held == 0 || !life->known || sim->plan->rots ||
                    life->keeps_up_to < INT64_MAX || checkpoint_at(life->sequence, life->held) ||
                    life->saved[life->held],
                "%s has lost its latest checkpoint, at %" PRId64, name->label, life->held);
    if (!life->known)
        sim_drop_offer(sim, life);
    if (!life->known)
        sim_open(sim, life, false);
    else if (life->offer)
        use_offer(sim, life);
    else if (life->sequence->lease.phase == LEASE_NONE && sim->paged && rng_one_in(sim->rng, 3))
        ONE_OF(sim, actions_on_pages)(sim, life);
    else if (life->sequence->lease.phase == LEASE_NONE)
        ONE_OF(sim, actions)(sim, life);
    else if (life->sequence->tickets_out == 0)
        ONE_OF(sim, actions_under_lease)(sim, life);
}
