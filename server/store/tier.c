#include "server/store/tier.h"

#include "server/observe/log.h"
#include "server/request/services.h"

#include <inttypes.h>
#include <string.h>

enum {
    TICK_MS = 500
};

static void run_alone(struct services *services, const struct store_step *step, bool *is_running)
{
    struct error too_many;
    struct store_job *job = store_job_create(services, "", NULL, NULL, &too_many);
    *is_running = job != NULL;
    if (job)
        store_job_run(job, step);
}

static recurd_status probe(struct store_job *job)
{
    bool intact;
    return store_is_intact(job->store, &intact, &job->error);
}

static void after_probe(struct store_job *job)
{
    job->services->store->is_probing = false;
    store_job_end(job);
}

static recurd_status sweep(struct store_job *job)
{
    return store_sweep(job->store, &job->swept, &job->error);
}

static void after_sweep(struct store_job *job)
{
    struct services *services = job->services;
    if (job->swept > 0)
        log_line(LOG_LEVEL_INFO, "removed %" PRId64 " abandoned uploads from the store",
                 job->swept);
    services->store->swept += job->swept;
    services->store->is_sweeping = false;
    services->store->sweep_at_ms =
        uv_now(services->loop) + (uint64_t)services->options->store_abandoned_ms;
    store_job_end(job);
}

static void on_tick(uv_timer_t *ticker)
{
    static const struct store_step probing = {STORE_ASKING, NULL, probe, after_probe};
    static const struct store_step sweeping = {STORE_SENDING, NULL, sweep, after_sweep};
    struct services *services = ticker->data;
    struct store_tier *tier = services->store;
    if (services->stopping)
        return;
    if (tier->jobs.is_doubted) {
        if (!tier->is_probing)
            run_alone(services, &probing, &tier->is_probing);
        return;
    }
    if (!tier->is_sweeping && uv_now(ticker->loop) >= tier->sweep_at_ms)
        run_alone(services, &sweeping, &tier->is_sweeping);
    store_catch_up(services);
}

recurd_status store_tier_open(struct services *services, struct error *error)
{
    const struct options *options = services->options;
    struct store_tier *tier = services->store;
    if (!options->store)
        return RECURD_OK;
    const struct store_config config = {
        options->store,
        options->store_endpoint,
        (const char *const[]){"auto", "path", "virtual"}[options->store_addressing],
        options->state_dir,
        options->store_timeout_ms,
        options->store_abandoned_ms};
    if (store_open(&tier->store, &config, error))
        return error_wrap(error, "--store");
    tier->is_open = true;
    store_jobs_init(&tier->jobs, services);
    uv_timer_init(services->loop, &tier->ticker);
    tier->ticker.data = services;
    uv_timer_start(&tier->ticker, on_tick, TICK_MS, TICK_MS);
    log_line(LOG_LEVEL_INFO, "store %s, which honours conditional writes", options->store);
    return RECURD_OK;
}

void store_tier_close(struct services *services)
{
    struct store_tier *tier = services->store;
    if (tier->is_open) {
        s3_cancel(tier->store.s3);
        uv_timer_stop(&tier->ticker);
        while (tier->jobs.count > 0)
            if (!store_jobs_pump(&tier->jobs))
                uv_run(services->loop, UV_RUN_ONCE);
        store_jobs_destroy(&tier->jobs);
    }
    store_close(&tier->store);
    tier->is_open = false;
}

size_t store_tier_gather(const struct services *services,
                         struct stat_entry entries[STORE_ALL_STATS_COUNT])
{
    const struct store_tier *tier = services->store;
    const struct stats stats = stats_gather(services->cache);
    memcpy(entries, stats.entries, sizeof stats.entries);
    if (!tier->is_open)
        return STATS_COUNT;
    const struct s3_counts counts = s3_count(tier->store.s3);
    const struct stat_entry all[STORE_STATS_COUNT] = {
        {"store_up", "Whether the store's latest answer was a good one", false,
         !tier->jobs.is_doubted},
        {"store_jobs", "Transfers and questions that run or wait", false, tier->jobs.count},
        {"store_saves", "Saves that reached the store", true, tier->saves},
        {"store_failed_saves", "Uploads that failed, and will be tried again", true,
         tier->failed_saves},
        {"store_conflicts", "Saves refused because the sequence has another owner", true,
         tier->conflicts},
        {"store_takeovers", "Sequences brought here from the store", true, tier->takeovers},
        {"store_prefix_hits", "Prefixes brought here from the store", true, tier->prefix_hits},
        {"store_swept", "Abandoned uploads removed", true, tier->swept},
        {"store_requests", "HTTP requests to the store", true, counts.requests},
        {"store_retries", "Of those, second and later tries", true, counts.retries},
        {"store_sent_bytes", "Bytes sent to the store", true, counts.sent_bytes},
        {"store_received_bytes", "Bytes received from the store", true, counts.received_bytes},
    };
    memcpy(entries + STATS_COUNT, all, sizeof all);
    return STORE_ALL_STATS_COUNT;
}
