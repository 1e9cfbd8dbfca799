/* Ends the cache in each way that a daemon can end, and checks what the next one finds. */
#include "tests/sim/sim.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void sim_forget_work(struct sim *sim)
{
    for (struct sim_row *row = TAILQ_FIRST(&sim->rows), *next; row; row = next) {
        next = TAILQ_NEXT(row, link);
        free(row);
    }
    TAILQ_INIT(&sim->rows);
    for (struct call *call = LIST_FIRST(&sim->calls), *next; call; call = next) {
        next = LIST_NEXT(call, link);
        sim_end_call(call);
    }
}

/* Two tenants have the same names for their models and their sequences. */
static void define_models(struct sim *sim)
{
    for (size_t i = 0; i < SIM_IDS; i++) {
        struct name *name = &sim->names[i];
        const bool second = i >= SIM_IDS - 3;
        struct error error;
        snprintf(name->id, sizeof name->id, "s%zu", i % (SIM_IDS - 3));
        snprintf(name->label, sizeof name->label, "%s%s", second ? "other/" : "", name->id);
        struct model *model =
            plain_create_model(second ? "other" : "", "m", 1 + (second && sim->mixed));
        sim_require(sim, !cache_define(sim->cache, model, &name->model, &error), "%s",
                    error.message);
    }
    struct error error;
    if (sim->cache->config.has_state_dir)
        cache_store_model(sim->cache, sim->names[0].model, NULL, &error);
}

static void check_saves(struct sim *sim, struct life *life, const struct sequence *sequence)
{
    life->exact &= !sim->plan->rots;
    for (int64_t position = PLAIN_MAX_TOKENS; position >= 0; position--) {
        const struct checkpoint *found = sequence ? checkpoint_at(sequence, position) : NULL;
        const bool is_due = sim_save_is_due(sim, life, position);
        const uint8_t cargo = found ? sim_cargo(found->snapshot->attachments.bytes > 0,
                                                found->snapshot->below != NULL)
                                    : 0;
        sim_require(sim, !is_due || (found && (life->attached[position] & ~cargo) == 0),
                    "the save of %s at %" PRId64 " is lost", life->name->label, position);
        sim_require(sim, found || !life->exact || !life->listed[position],
                    "a clean stop lost the checkpoint of %s at %" PRId64, life->name->label,
                    position);
        sim->report.saves_checked += is_due;
        life->saved[position] *= is_due;
        life->attached[position] *= is_due;
        life->listed[position] = false;
    }
    life->held = 0;
    sim_require(sim, sequence || !life->exact, "%s was lost in a clean stop, or at rest",
                life->name->label);
}

static bool is_at(const struct history *history, const struct cache *cache,
                  const struct sequence *sequence)
{
    char *slot = cache->pool.base + sequence->slot.extent.offset;
    for (int32_t layer = 0; layer < PLAIN_LAYERS; layer++)
        plain_fold_layer(sequence->model, layer, slot);
    for (int32_t layer = 0; layer < PLAIN_LAYERS; layer++)
        if (!plain_layer_matches(history, sequence->layers[layer].position, sequence->model, layer,
                                 slot))
            return false;
    return true;
}

/* Finds which of the histories that were allowed to come back has done so. */
static void identify(struct sim *sim, struct name *name, struct sequence *sequence)
{
    struct drive *drive = &sim->machine->drive;
    const struct faults faults = drive->faults;
    struct error error;
    drive->faults = (struct faults){0};
    cache_prefetch(sim->cache, sequence, NULL, &error);
    sim_drain(sim);
    drive->faults = faults;
    if (name->life && is_at(&name->life->history, sim->cache, sequence))
        return;
    for (size_t i = 0; i < name->ghost_count; i++) {
        if (!is_at(&name->ghosts[i], sim->cache, sequence))
            continue;
        for (int64_t position = 0; name->life && position <= PLAIN_MAX_TOKENS; position++)
            sim_require(sim,
                        !name->life->saved[position] ||
                            memcmp(name->life->history.tokens, name->ghosts[i].tokens,
                                   (size_t)position * sizeof(int32_t)) == 0,
                        "an abandoned history of %s hides a save", name->label);
        sim_begin_life(sim, name, sequence)->history = name->ghosts[i];
        return;
    }
    sim_require(sim, false, "%s has come back with a state that it never had", name->label);
}

void sim_boot(struct sim *sim)
{
    struct drive *drive = &sim->machine->drive;
    struct error error;
    for (int64_t failures = drive->failures; machine_boot(sim->machine, &error);
         failures = drive->failures) {
        if (drive->failures == failures)
            abort();
        if (drive->dead)
            drive_lose_power(drive);
        drive->dead = false;
        drive->faults.failure_odds = 0;
    }
    drive->faults.failure_odds =
        sim->plan->operations >= sim->operation ? sim->plan->faults.failure_odds : 0;
    sim_require(sim,
                sim->cache->counters.damaged_files == 0 || sim->plan->rots || drive->failures > 0,
                "%s", sim->machine->warning);
    sim->found_bytes = sim->cache->state_dir.used_bytes;
    define_models(sim);
    for (struct name *name = sim->names; name < sim->names + SIM_IDS; name++) {
        struct sequence *sequence = NULL;
        cache_find(sim->cache, name->model->tenant, name->id, &sequence, &error);
        if (name->life) {
            check_saves(sim, name->life, sequence);
            name->life->sequence = sequence;
            name->life->known = name->life->waiting = false;
        }
        if (sequence && name->ghost_count > 0)
            identify(sim, name, sequence);
        sim_require(sim, !sequence || name->life, "%s has come back from its deletion",
                    name->label);
        name->life = sequence ? name->life : NULL;
        name->ghost_count = 0;
    }
}

static void on_stopped(struct call *call, const struct cache_result *result)
{
    struct sim *sim = call->sim;
    sim_require(sim,
                !result->failure || sim->machine->drive.failures > 0 || sim->plan->rots ||
                    sim->squeezed,
                "the stop failed: %s", result->failure ? result->failure->message : "");
    sim->stopped = !result->failure;
}

static void stop(struct sim *sim)
{
    struct error error;
    sim_drain(sim);
    if (sim->machine->drive.dead)
        return;
    bool exact[SIM_IDS] = {0};
    for (size_t i = 0; i < SIM_IDS; i++) {
        const struct life *life = sim->names[i].life;
        exact[i] = life && life->known && life->sequence->faulty_layers == 0 &&
                   life->sequence->lease.phase == LEASE_NONE && sim->cache->config.has_state_dir;
    }
    for (size_t i = 0; i < SIM_IDS; i++)
        for (int64_t at = 0; exact[i] && sim->roomy && at <= PLAIN_MAX_TOKENS; at++) {
            const struct checkpoint *found = checkpoint_at(sim->names[i].life->sequence, at);
            sim->names[i].life->listed[at] = found && found->kind == CHECKPOINT_ASKED;
        }

    /* What others have taken is no excuse, if evicting would leave room for all that is promised.
     */
    const struct room promised = sim->cache->ledger.promised;
    sim->squeezed &= promised.file_bytes + promised.disk_bytes + SIM_MODEL_BYTES +
                         (size_t)promised.slots * 3 * IO_ALIGNMENT >
                     sim->machine->drive.capacity_bytes;
    sim->stopped = false;
    cache_stop(sim->cache, &sim_call(sim, NULL, on_stopped)->args, &error);
    sim_drain(sim);
    for (size_t i = 0; i < SIM_IDS; i++)
        if (exact[i] && sim->stopped)
            sim->names[i].life->exact = true;
}

static void rest(struct sim *sim)
{
    for (int second = 0; second < 10; second++) {
        sim_drain(sim);
        sim->machine->now_ms += 1000;
        cache_tick(sim->cache);
    }
    sim_drain(sim);
    for (size_t i = 0; sim->roomy && sim->cache->config.auto_save && i < SIM_IDS; i++) {
        struct life *life = sim->names[i].life;
        if (!life || !life->known || life->positions[0] == 0 || life->sequence->faulty_layers > 0 ||
            life->sequence->lease.phase != LEASE_NONE || sim->machine->drive.dead)
            continue;
        life->exact = life->rested = true;
        sim->report.rests_checked++;
    }
}

void sim_restart(struct sim *sim, enum sim_ending ending)
{
    struct drive *drive = &sim->machine->drive;
    sim_trace(sim, "restart in way %d", ending);
    if (ending == SIM_STOP)
        stop(sim);
    if (ending == SIM_REST)
        rest(sim);
    const struct cache_counters *counters = &sim->cache->counters;
    struct cache_counters *sum = &sim->report.counters;
    sum->saves += counters->saves;
    sum->spills += counters->spills;
    sum->restores += counters->restores;
    sum->evictions += counters->evictions;
    sum->prefix_hits += counters->prefix_hits;
    sum->damaged_files += counters->damaged_files;

    for (struct life *life = sim->lives; life; life = life->next)
        sim_drop_offer(sim, life);
    machine_kill(sim->machine);
    sim_forget_work(sim);
    if (ending != SIM_KILL || drive->dead)
        drive_lose_power(drive);
    drive->dead = false;
    sim_boot(sim);
}
