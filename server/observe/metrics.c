#include "server/observe/metrics.h"

#include "cache/cache.h"
#include "server/io/tiers.h"
#include "server/observe/prometheus.h"
#include "server/observe/request_stats.h"
#include "server/request/buffers.h"
#include "server/request/intake.h"

#include <dirent.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/stat.h>

enum {
    MOST_BATCH_TOKENS = 50000
};

static const char *const lane_names[] = {
    [LANE_STEPS] = "step", [LANE_PREFILLS] = "prefill", [STATS_NO_LANE] = "none"};

/* Every series is there from the start, so that the first event of its kind shows in a rate. */
static void show_requests(struct prometheus *page, const struct request_stats *request_stats)
{
    prometheus_family(page, "requests_total", "Requests answered.");
    for (int i = 0; i <= STATS_UNREAD; i++)
        prometheus_sample(page, "command", i < STATS_UNREAD ? command_name(i) : "unread",
                          (double)request_stats->requests[i]);
    prometheus_family(page, "request_seconds_total", "Their time from arrival to reply, summed.");
    for (int i = 0; i < STATS_UNREAD; i++)
        prometheus_sample(page, "command", command_name(i),
                          (double)request_stats->request_ns[i] / 1e9);
    prometheus_family(page, "errors_total", "Replies whose status was not ok.");
    for (recurd_status status = 1; (int)status < STATS_STATUSES; status++)
        if (error_status_named(error_status_name(status)) == status)
            prometheus_sample(page, "status", error_status_name(status),
                              (double)request_stats->errors[status]);
    prometheus_single(page, "slow_requests_total", (double)request_stats->slow_requests,
                      "Requests that took at least --slow-request.");
    prometheus_single(page, "received_bytes_total", (double)request_stats->received_bytes,
                      "Bytes of requests.");
    prometheus_single(page, "sent_bytes_total", (double)request_stats->sent_bytes,
                      "Bytes of replies.");

    prometheus_histogram_family(page, "request_duration_seconds",
                                "From a successful request's arrival to its reply.");
    for (int i = 0; i <= STATS_NO_LANE; i++)
        prometheus_histogram(page, lane_names[i], &request_stats->latency[i], 0);
    prometheus_histogram_family(page, "queue_duration_seconds",
                                "From an advance's arrival to its first launch.");
    for (int i = 0; i < LANE_COUNT; i++)
        prometheus_histogram(page, lane_names[i], &request_stats->queue[i], 0);
}

static void show_lanes(struct prometheus *page, const struct services *services)
{
    static const struct {
        const char *name;
        size_t offset;
        int64_t most;
        const char *help;
    } families[] = {
        {"kernel_duration_seconds", offsetof(struct lane, kernel_time),
         .help = "Running a batch's kernels."},
        {"transfer_duration_seconds", offsetof(struct lane, transfer_time),
         .help = "Moving an inline batch's tensors between messages and the device."},
        {"batch_sequences", offsetof(struct lane, launch_rows), BATCH_MAX_SLICES,
         "Sequences in a launch."},
        {"batch_tokens", offsetof(struct lane, launch_tokens), MOST_BATCH_TOKENS,
         "Tokens in a launch."},
    };
    for (size_t i = 0; i < sizeof families / sizeof families[0]; i++) {
        prometheus_histogram_family(page, families[i].name, families[i].help);
        for (int lane = 0; lane < LANE_COUNT; lane++) {
            const char *base = (const char *)&services->scheduler->lanes[lane];
            prometheus_histogram(page, lane_names[lane], (const void *)(base + families[i].offset),
                                 families[i].most);
        }
    }
    prometheus_single(page, "tokens_total", (double)services->scheduler->launched.tokens,
                      "Tokens advanced, summed over layers. Attached callers' are not counted.");
    prometheus_family(page, "waiting_callers", "Callers whose next advance waits for room.");
    for (int lane = 0; lane < LANE_COUNT; lane++)
        prometheus_sample(page, "lane", lane_names[lane],
                          (double)services->admission->queues[lane].length);
}

static void show_callers(struct prometheus *page, const struct services *services)
{
    prometheus_single(page, "connections", (double)transport_connections(services->transport),
                      "Callers connected.");
    prometheus_single(page, "max_connections", (double)services->options->max_connections,
                      "The most that may be.");
    prometheus_single(page, "refused_connections_total",
                      (double)transport_turned_away(services->transport),
                      "Connections closed at once: too many, or of a user who is not allowed.");
    prometheus_single(page, "open_requests", (double)services->intake->load.requests,
                      "Requests received and not answered.");
    prometheus_single(page, "open_request_bytes", (double)services->intake->load.bytes,
                      "Their size.");
    prometheus_single(page, "buffers", (double)services->buffers->count, "Shared buffers.");
    prometheus_family(page, "buffer_bytes", "Their size.");
    prometheus_sample(page, "memory", "device", (double)services->cache->pool.ceded_bytes);
    prometheus_sample(page, "memory", "host", (double)services->buffers->host_bytes);
}

static void show_cache(struct prometheus *page, const struct services *services)
{
    struct stat_entry entries[CACHE_MAX_STATS];
    const size_t count = cache_stats(services->cache, entries);
    for (const struct stat_entry *entry = entries; entry < entries + count; entry++) {
        char name[sizeof page->family];
        snprintf(name, sizeof name, "%s%s", entry->name, entry->counts_up ? "_total" : "");
        prometheus_single(page, name, (double)entry->value, entry->help);
    }
    const bool stores = services->cache->config.has_state_dir;
    prometheus_single(page, "disk_free_bytes",
                      stores ? (double)local_disk_free_bytes(&services->tiers->dir) : 0,
                      "Free space in the state directory's file system.");
    prometheus_single(page, "max_sequences", services->cache->pool.slot_count,
                      "Slots on the device.");
}

/* Since Linux 6.2 the size of this folder is the count, which spares the loop a long listing. */
static int64_t count_descriptors(void)
{
    struct stat status;
    if (stat("/proc/self/fd", &status) == 0 && status.st_size > 0)
        return status.st_size;
    DIR *folder = opendir("/proc/self/fd");
    int64_t count = -3; /* ".", ".." and the listing's own */
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count > 0 ? count : 0;
}

static double to_seconds(struct timeval time)
{
    return (double)time.tv_sec + (double)time.tv_usec / 1e6;
}

static void show_process(struct prometheus *page, const struct services *services)
{
    struct rusage usage = {0};
    struct rlimit files = {0};
    size_t resident_bytes = 0;
    getrusage(RUSAGE_SELF, &usage);
    getrlimit(RLIMIT_NOFILE, &files);
    uv_resident_set_memory(&resident_bytes);
    const struct device_info *device = device_describe(services->device);

    prometheus_family(page, "build_info", "Always 1.");
    prometheus_sample(page, "version", RECURD_VERSION, 1);
    prometheus_family(page, "device_info", "Always 1.");
    prometheus_sample(page, "device", device->id, 1);
    prometheus_single(page, "device_fallback", device->fallback_cause[0] != '\0',
                      "1 if --device auto found no GPU.");
    prometheus_single(page, "mps", device->mps, "1 under NVIDIA's Multi-Process Service.");
    prometheus_single(page, "ready", !services->stopping, "0 once the daemon is stopping.");
    prometheus_single(page, "uptime_seconds",
                      (double)(uv_now(services->loop) - services->started_at_ms) / 1000,
                      "Since the start.");
    prometheus_single(page, "cpu_seconds_total",
                      to_seconds(usage.ru_utime) + to_seconds(usage.ru_stime),
                      "Processor time of all threads.");
    prometheus_single(page, "resident_memory_bytes", (double)resident_bytes, "Host memory in use.");
    prometheus_single(page, "open_descriptors", (double)count_descriptors(), "Files and sockets.");
    prometheus_single(page, "max_descriptors", (double)files.rlim_cur, "The most that may be.");
}

char *metrics_render(const struct services *services)
{
    char *text = NULL;
    size_t bytes = 0;
    struct prometheus page = {.out = open_memstream(&text, &bytes)};
    if (!page.out)
        return NULL;
    show_process(&page, services);
    show_callers(&page, services);
    show_requests(&page, services->request_stats);
    show_lanes(&page, services);
    show_cache(&page, services);
    const bool failed = ferror(page.out);
    if (fclose(page.out) == 0 && !failed)
        return text;
    free(text);
    return NULL;
}
