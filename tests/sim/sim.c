#include "tests/sim/sim.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    MOST_STEPS = 20000, /* to finish all that is under way */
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
    const bool is_refusal = status == RECURD_FULL || status == RECURD_NOT_WHOLE ||
                            status == RECURD_NOT_FOUND || status == RECURD_INVALID;
    ++*(is_refusal ? &sim->refusals : &sim->failures);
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
    moved |= machine_step(sim->machine);
    sim_recount(sim);
    return moved;
}

void sim_drain(struct sim *sim)
{
    for (int steps = 0; goes_on(sim) && step(sim); steps++)
        sim_require(sim, steps < MOST_STEPS, "the work never ends");
    if (goes_on(sim))
        sim_require(sim, TAILQ_EMPTY(&sim->rows) && cache_is_idle(sim->cache), "the cache hangs");
}

/* For a cache at rest. */
static void check_accounts(struct sim *sim)
{
    const struct cache *cache = sim->cache;
    const struct drive *drive = &sim->machine->drive;
    if (!goes_on(sim))
        return;
    sim_require(sim,
                drive_used_bytes(drive) == cache->state_dir.used_bytes || sim->plan->rots ||
                    !STAILQ_EMPTY(&cache->state_dir.stale),
                "the files take %zu bytes, not %zu", drive_used_bytes(drive),
                cache->state_dir.used_bytes);

    sim_recount_pages(sim);

    /* A clean stop may have left more than the budget, but nothing adds to that. */
    const size_t used_bytes = cache->state_dir.used_bytes - cache->state_dir.discarded_bytes;
    const size_t most =
        cache->config.disk_bytes > sim->found_bytes ? cache->config.disk_bytes : sim->found_bytes;
    sim_require(sim, used_bytes <= most + SIM_MODEL_BYTES,
                "the disk's budget is exceeded: the files take %zu bytes", used_bytes);
}

static void choose_machine(struct sim *sim)
{
    struct machine *machine = sim->machine;
    struct cache_config *config = &machine->config;
    struct rng *rng = sim->rng;
    sim->mixed = rng_one_in(rng, 2);
    sim->paged = !rng_one_in(rng, 3);
    config->paged_bytes = sim->paged ? 512 : 0;
    config->max_slots = 1 + rng_below(rng, 6);
    config->host_bytes = rng_one_in(rng, 3) ? 0 : (size_t)rng_below(rng, 64) << 10;
    config->has_state_dir = !rng_one_in(rng, 5) || sim->plan->has_state_dir;
    config->keep_saves = 1 + rng_below(rng, 3);
    config->save_tokens = config->has_state_dir && rng_one_in(rng, 4) ? 8 : 0;
    config->save_interval_ms = config->has_state_dir && rng_one_in(rng, 4) ? 300 : 0;
    config->fold_bytes = sim->plan->seed % 2 ? FOLD_BYTES : 0;
    config->auto_save = !rng_one_in(rng, 3);
    config->disk_bytes = (size_t)(rng_one_in(rng, 2) ? 1 << 16 : 48 + rng_below(rng, 400)) << 10;
    machine->pool_bytes = rng_one_in(rng, 3) ? 0 : (size_t)(25 + rng_below(rng, 64)) << 10;
    if (sim->paged && rng_one_in(rng, 2)) {
        config->host_bytes *= 4;
        config->disk_bytes *= config->disk_bytes < 1 << 20 ? 2 : 1;
    }
    machine->hashes_collide = sim->plan->seed % 5 == 0;
    machine->drive.faults = sim->plan->faults;
    sim->shares_disk = config->has_state_dir && rng_one_in(rng, 4);
    if (rng_one_in(rng, 2)) /* the file system has little more than the budget, or no more */
        machine->drive.capacity_bytes = config->disk_bytes + ((size_t)rng_below(rng, 3) << 16);
    sim->roomy = config->has_state_dir && config->disk_bytes > 1 << 20 && !sim->shares_disk &&
                 !sim->plan->rots && !sim->plan->faults.failure_odds &&
                 !sim->plan->faults.failing_call;
    sim_trace(sim, "slots %d, pool %zu, host %zu, disk %zu of %zu, mixed %d", config->max_slots,
              machine->pool_bytes, config->host_bytes,
              config->has_state_dir ? config->disk_bytes : 0, machine->drive.capacity_bytes,
              sim->mixed);
}

/* With nothing else under way, whatever changes is the doing of this one action. */
static void act_alone(struct sim *sim)
{
    sim_drain(sim);
    const uint64_t before = sim_fingerprint(sim);
    const int64_t drive_failures = sim->machine->drive.failures;
    sim->refusals = sim->failures = 0;
    sim_act(sim);
    const bool advances = !TAILQ_EMPTY(&sim->rows);
    sim_drain(sim);
    if (sim->refusals == 0 || sim->failures > 0 || advances || sim->plan->rots ||
        sim->machine->drive.failures > drive_failures)
        return;
    sim_require(sim, sim_fingerprint(sim) == before, "a refusal has changed something");
    sim->report.refusals_checked++;
}

static void operate(struct sim *sim)
{
    sim->machine->now_ms += rng_below(sim->rng, rng_one_in(sim->rng, 30) ? 4000 : 20);
    cache_tick(sim->cache);
    if (rng_one_in(sim->rng, 8))
        act_alone(sim);
    else
        sim_act(sim);
    for (int32_t steps = rng_below(sim->rng, 8); steps > 0 && goes_on(sim); steps--)
        step(sim);
    if (rng_one_in(sim->rng, 12)) {
        sim_drain(sim);
        check_accounts(sim);
    }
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
            sim_get(sim, life, checkpoint_at(life->sequence, position), true);
            sim_drain(sim);
        }
        cache_remove(cache, life->sequence, NULL, &error);
        sim_drain(sim);
    }
    for (int64_t place = 0; place < cache->checkpoint_count && goes_on(sim); place++) {
        struct checkpoint *each = TAILQ_FIRST(&cache->orphans);
        for (int64_t i = 0; each && i < place; i++)
            each = TAILQ_NEXT(each, link);
        if (each)
            sim_get_orphan(sim, each);
    }
    int64_t shared = 0;
    const struct checkpoint *orphan = NULL;
    TAILQ_FOREACH (orphan, &cache->orphans, link)
        shared += orphan->shared;
    sim_require(sim, shared == cache->checkpoint_count, "a deleted sequence has left a checkpoint");
    for (struct model *model = LIST_FIRST(&cache->models), *next; model; model = next) {
        next = LIST_NEXT(model, link);
        sim_require(sim, !cache_undefine(cache, model, NULL, &error), "%s", error.message);
    }
    sim_drain(sim);
    check_accounts(sim);
    sim_require(sim,
                cache->pool.extents.free_bytes == cache->pool.capacity_bytes &&
                    cache->host.extents.free_bytes == cache->host.bytes &&
                    drive_used_bytes(&sim->machine->drive) + cache->state_dir.saved_bytes +
                            cache->ledger.promised.bytes + cache->ledger.overflow_bytes +
                            cache->ledger.token_bytes + cache->page_bytes ==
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

    for (struct life *life = sim.lives; life; life = life->next)
        sim_drop_offer(&sim, life);
    machine_destroy(sim.machine);
    sim_forget_work(&sim);
    for (struct life *life = sim.lives, *next; life; life = next) {
        next = life->next;
        free(life);
    }
    return sim.report;
}
