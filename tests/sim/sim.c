#include "tests/sim/sim.h"

#include "cache/engine/maintenance.h"
#include "protocol/base/size.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MOST_STEPS = 20000,                           /* to finish all that is under way */
    MODEL_BYTES = 2 * MODEL_FILES * IO_ALIGNMENT, /* which are written whatever the budget */
    RESTART_ODDS = 150,
    FOLD_BYTES = 64 << 10
};

void sim_require(struct sim *sim, bool holds, const char *format, ...)
{
    char *text = sim->report.violation;
    if (holds || text[0])
        return;
    const int length = snprintf(text, 64, "seed %" PRIu64 ", operation %" PRId64 ": ",
                                sim->plan->seed, sim->operation);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text + length, sizeof sim->report.violation - (size_t)length, format, arguments);
    va_end(arguments);
}

void sim_trace(const struct sim *sim, const char *format, ...)
{
    if (!sim->plan->traces)
        return;
    va_list arguments;
    va_start(arguments, format);
    printf("%6" PRId64 " ", sim->operation);
    vprintf(format, arguments);
    putchar('\n');
    va_end(arguments);
}

void sim_judge_failure(struct sim *sim, const struct error *failure)
{
    const recurd_status status = failure->status;
    sim_trace(sim, "  failed: %s", failure->message);
    sim_require(sim, status != RECURD_DAMAGED || sim->plan->rots, "%s", failure->message);
    sim_require(sim,
                (status != RECURD_STORAGE && status != RECURD_DEVICE) ||
                    sim->machine->drive.failures > 0,
                "%s", failure->message);
}

static bool goes_on(const struct sim *sim)
{
    return !sim->report.violation[0] && !sim->machine->drive.dead;
}

static bool step(struct sim *sim)
{
    bool moved = sim_step_rows(sim);
    for (int pumps = 0; goes_on(sim) && cache_pump(sim->cache); pumps++) {
        sim_require(sim, pumps < MOST_STEPS, "the cache spins");
        moved = true;
    }
    return machine_step(sim->machine) || moved;
}

void sim_drain(struct sim *sim)
{
    for (int steps = 0; goes_on(sim) && step(sim); steps++)
        sim_require(sim, steps < MOST_STEPS, "the work never ends");
    if (goes_on(sim))
        sim_require(sim, TAILQ_EMPTY(&sim->rows) && cache_is_idle(sim->cache), "the cache hangs");
}

static size_t bytes_in(const struct cache *cache, enum tier tier)
{
    size_t bytes = 0;
    const struct snapshot *snapshot = NULL;
    TAILQ_FOREACH (snapshot, &cache->snapshots[tier], tier_links[tier])
        bytes +=
            size_round_up(tier == TIER_DEVICE ? snapshot_device_bytes(snapshot) : snapshot->bytes,
                          POOL_ALIGNMENT);
    const struct sequence *sequence = NULL;
    TAILQ_FOREACH (sequence, &cache->residents, resident_link)
        bytes += tier == TIER_DEVICE ? model_device_bytes(sequence->model) : 0;
    return bytes;
}

/* For a cache at rest. */
static void check_accounts(struct sim *sim)
{
    const struct cache *cache = sim->cache;
    const struct drive *drive = &sim->machine->drive;
    if (!goes_on(sim))
        return;
    sim_require(sim,
                bytes_in(cache, TIER_DEVICE) + cache->pool.extents.free_bytes ==
                        cache->pool.capacity_bytes &&
                    bytes_in(cache, TIER_HOST) + cache->host.extents.free_bytes ==
                        cache->host.bytes,
                "memory is taken that nothing holds");
    sim_require(sim,
                drive_used_bytes(drive) == cache->state_dir.used_bytes || sim->plan->rots ||
                    !STAILQ_EMPTY(&cache->state_dir.stale),
                "the files take %zu bytes, not %zu", drive_used_bytes(drive),
                cache->state_dir.used_bytes);
}

static void choose_machine(struct sim *sim)
{
    struct machine *machine = sim->machine;
    struct cache_config *config = &machine->config;
    struct rng *rng = sim->rng;
    sim->mixed = rng_one_in(rng, 2);
    config->max_slots = 1 + rng_below(rng, 6);
    config->host_bytes = rng_one_in(rng, 3) ? 0 : (size_t)rng_below(rng, 64) << 10;
    config->has_state_dir = !rng_one_in(rng, 5) || sim->plan->has_state_dir;
    config->keep_saves = 1 + rng_below(rng, 3);
    config->save_tokens = config->has_state_dir && rng_one_in(rng, 4) ? 8 : 0;
    config->save_interval_ms = config->has_state_dir && rng_one_in(rng, 4) ? 300 : 0;
    config->fold_bytes = sim->plan->seed % 2 ? FOLD_BYTES : 0;
    machine->disk_bytes = (size_t)(rng_one_in(rng, 2) ? 2048 : 48 + rng_below(rng, 256)) << 10;
    machine->drive.faults = sim->plan->faults;
    sim_trace(sim, "slots %d, host %zu, disk %zu, mixed %d", config->max_slots, config->host_bytes,
              config->has_state_dir ? machine->disk_bytes : 0, sim->mixed);
}

static void operate(struct sim *sim)
{
    const size_t used_bytes = sim->cache->state_dir.used_bytes;
    sim->machine->now_ms += rng_below(sim->rng, 20);
    maintenance_tick(sim->cache);
    sim_act(sim);
    for (int32_t steps = rng_below(sim->rng, 8); steps > 0 && goes_on(sim); steps--)
        step(sim);
    if (rng_one_in(sim->rng, 12)) {
        sim_drain(sim);
        check_accounts(sim);
    }
    const struct state_dir *folder = &sim->cache->state_dir;
    sim_require(sim,
                folder->used_bytes <= folder->budget_bytes ||
                    folder->used_bytes <= used_bytes + MODEL_BYTES,
                "the disk's budget is exceeded");
    if (sim->machine->drive.dead)
        sim_restart(sim, SIM_POWER_CUT);
    else if (rng_one_in(sim->rng, RESTART_ODDS))
        sim_restart(sim, (enum sim_ending)rng_below(sim->rng, SIM_STOP + 1));
}

/* Reads every checkpoint, deletes everything, and looks for what is left. */
static void audit(struct sim *sim)
{
    struct cache *cache = sim->cache;
    struct error error;
    for (struct name *name = sim->names; name < sim->names + SIM_IDS && goes_on(sim); name++) {
        struct life *life = name->life;
        if (!life)
            continue;
        sim_open(sim, life, false);
        sim_drain(sim);
        for (int64_t position = 0; position <= life->history.count; position++) {
            if (checkpoint_at(life->sequence, position))
                sim_read(sim, life, (struct wire_optional){true, position});
            sim_drain(sim);
        }
        cache_remove(cache, life->sequence, NULL, &error);
        sim_drain(sim);
    }
    for (struct model *model = LIST_FIRST(&cache->models), *next; model; model = next) {
        next = LIST_NEXT(model, link);
        sim_require(sim, !cache_undefine(cache, model, NULL, &error), "%s", error.message);
    }
    sim_drain(sim);
    check_accounts(sim);
    sim_require(sim,
                bytes_in(cache, TIER_DEVICE) + bytes_in(cache, TIER_HOST) +
                        drive_used_bytes(&sim->machine->drive) + cache->state_dir.saved_bytes +
                        cache->budget.promised.bytes + cache->budget.fixed.bytes +
                        cache->budget.promised.device_bytes + cache->budget.fixed.device_bytes +
                        cache->draft_bytes + cache->token_bytes ==
                    0,
                "an empty cache still takes room");
}

struct sim_report sim_run(const struct sim_plan *plan)
{
    struct sim sim = {plan, .machine = machine_create(plan->seed)};
    struct drive *drive = &sim.machine->drive;
    sim.cache = &sim.machine->cache;
    sim.rng = &sim.machine->rng;
    TAILQ_INIT(&sim.rows);
    choose_machine(&sim);
    sim_boot(&sim);
    while (!sim.report.violation[0] && sim.operation++ < plan->operations)
        operate(&sim);

    sim.report.calls = drive->calls;
    sim.report.writes = drive->writes;
    drive->faults = (struct faults){.ignores_file_syncs = plan->faults.ignores_file_syncs,
                                    .ignores_folder_syncs = plan->faults.ignores_folder_syncs};
    if (!sim.report.violation[0])
        sim_restart(&sim, SIM_POWER_CUT);
    if (!sim.report.violation[0])
        audit(&sim);

    machine_destroy(sim.machine);
    sim_forget_work(&sim);
    for (struct life *life = sim.lives, *next; life; life = next) {
        next = life->next;
        free(life);
    }
    return sim.report;
}
