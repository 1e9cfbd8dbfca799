/*
 * What the daemon adds to a one-token request, and what it costs when idle.
 *
 * The request, the echo and the kernel take turns in short bursts, so that all three meet the same
 * machine, and yet none pays for waking what another left asleep.
 */
#include "clients/bench/harness/latency.h"
#include "clients/bench/load/caller.h"
#include "clients/bench/load/echo.h"
#include "clients/bench/load/kernel_only.h"
#include "clients/bench/load/watch.h"
#include "protocol/base/clock.h"

#include <time.h>

enum subject {
    REQUEST,
    ECHO,
    KERNEL,
    SUBJECT_COUNT
};

enum {
    BURST = 100,
    UNTIMED = 10, /* before each burst */
    SETTLE_NS = 100000000
};

static const char *const keys[SUBJECT_COUNT] = {"request_us", "echo_us", "kernel_us"};
static const char *const labels[SUBJECT_COUNT] = {"request", "bare echo", "kernel alone"};

struct contest {
    struct inputs *inputs;
    struct caller caller;
    struct echo *echo;
    struct kernel_only kernel_only;
    struct hdr_histogram *latency[SUBJECT_COUNT];
    size_t request_bytes;
    size_t reply_bytes;
};

/* Sends one request through the echo process, for it to learn the bytes. */
static recurd_status teach_echo(struct contest *contest, const char *daemon_url,
                                struct error *error)
{
    struct caller relayed = {0};
    const char *url = NULL;
    const bool failed = echo_relay(contest->echo, daemon_url, &url, error) ||
                        caller_open(&relayed, contest->inputs, url, CALLER_DECODES, error) ||
                        caller_take_turn(&relayed, &(struct turn){0}, error) ||
                        echo_freeze(contest->echo, &contest->request_bytes, error);
    caller_close(&relayed, contest->caller.connection.client);
    return failed ? error->status : RECURD_OK;
}

static recurd_status send_request(struct caller *caller, struct error *error)
{
    const struct connection_pass pass = {caller->handles, NULL, caller->count, 1};
    return connection_send(&caller->connection, &pass, 0, 0, false, error);
}

static recurd_status open_kernel_only(struct contest *contest, const char *device,
                                      struct error *error)
{
    const int32_t batch = contest->caller.count;
    struct advance advance = inputs_view(contest->inputs, 0, batch);
    advance.cu_seqlens = contest->caller.connection.lists;
    advance.sequences = batch;
    advance.shortest = advance.longest = 1;
    return kernel_only_open(&contest->kernel_only, device, &advance, error);
}

static recurd_status take_sample(struct contest *contest, enum subject subject, int64_t *elapsed_ns,
                                 struct error *error)
{
    const int64_t start_ns = clock_now_ns();
    double device_us = 0;
    recurd_status status;
    if (subject == REQUEST)
        status = send_request(&contest->caller, error);
    else if (subject == ECHO)
        status = echo_round_trip(contest->echo, &contest->reply_bytes, error);
    else
        status = kernel_only_run(&contest->kernel_only, &device_us, error);
    *elapsed_ns = subject == KERNEL ? (int64_t)(device_us * 1e3) : clock_now_ns() - start_ns;
    return status;
}

static recurd_status take_turns(struct contest *contest, struct error *error)
{
    const struct load *load = contest->inputs->load;
    const int64_t deadline_ns = clock_now_ns() + (int64_t)(load->seconds * 1e9);
    int64_t left = load->requests ? load->requests : INT64_MAX;
    do {
        for (int subject = 0; subject < SUBJECT_COUNT; subject++) {
            for (int i = -UNTIMED; i < BURST && i < left; i++) {
                int64_t elapsed_ns;
                if (take_sample(contest, (enum subject)subject, &elapsed_ns, error))
                    return error->status;
                if (i >= 0)
                    hdr_record_value(contest->latency[subject], elapsed_ns);
            }
        }
        left -= BURST;
    } while (!visit_stopping && (load->requests ? left > 0 : clock_now_ns() < deadline_ns));
    return RECURD_OK;
}

static void rest(int64_t duration_ns)
{
    nanosleep(&(struct timespec){duration_ns / 1000000000, duration_ns % 1000000000}, NULL);
}

/* The daemon's share of one core, with a caller connected and silent; null if it cannot be told. */
static json_t *idle_percent(const char *url, double seconds)
{
    const pid_t daemon = watch_find(url);
    clockid_t clock;
    struct timespec before;
    struct timespec after;
    if (daemon <= 0 || visit_stopping || clock_getcpuclockid(daemon, &clock) != 0)
        return json_null();
    rest(SETTLE_NS);
    const int64_t start_ns = clock_now_ns();
    if (clock_gettime(clock, &before) != 0)
        return json_null();
    rest((int64_t)(seconds * 1e9));
    if (clock_gettime(clock, &after) != 0)
        return json_null();
    const int64_t used_ns =
        (after.tv_sec - before.tv_sec) * 1000000000 + after.tv_nsec - before.tv_nsec;
    return json_real(100 * (double)used_ns / (double)(clock_now_ns() - start_ns));
}

static recurd_status run(const struct load *load, struct contest *contest, json_t *report,
                         struct error *error)
{
    for (int subject = 0; subject < SUBJECT_COUNT; subject++)
        if (latency_create(&contest->latency[subject], error))
            return error->status;
    struct caller *caller = &contest->caller;
    const char *device = json_string_value(json_object_get(report, "device"));
    if (caller_open(caller, contest->inputs, load->url, CALLER_DECODES, error) ||
        teach_echo(contest, recurd_url(caller->connection.client), error) ||
        caller_take_turn(caller, &(struct turn){0}, error) ||
        open_kernel_only(contest, device, error) || take_turns(contest, error))
        return error->status;

    double median_us[SUBJECT_COUNT];
    for (int subject = 0; subject < SUBJECT_COUNT; subject++) {
        median_us[subject] = latency_us(contest->latency[subject], 50);
        json_object_set_new(report, keys[subject], latency_json(contest->latency[subject]));
    }
    json_object_update_new(
        report,
        json_pack("{s:I, s:I, s:I, s:f, s:f, s:o}", "samples",
                  (json_int_t)contest->latency[REQUEST]->total_count, "request_bytes",
                  (json_int_t)contest->request_bytes, "reply_bytes",
                  (json_int_t)contest->reply_bytes, "ratio",
                  median_us[REQUEST] / (median_us[ECHO] + median_us[KERNEL]),
                  "ratio_without_kernel",
                  (median_us[REQUEST] - median_us[KERNEL]) / median_us[ECHO], "idle_cpu_percent",
                  idle_percent(recurd_url(caller->connection.client), load->seconds)));
    return RECURD_OK;
}

recurd_status load_overhead(struct inputs *inputs, struct echo *echo, json_t *report,
                            struct error *error)
{
    struct contest contest = {.inputs = inputs, .echo = echo};
    const recurd_status status = run(inputs->load, &contest, report, error);
    kernel_only_close(&contest.kernel_only);
    caller_close(&contest.caller, contest.caller.connection.client);
    for (int subject = 0; subject < SUBJECT_COUNT; subject++)
        latency_destroy(contest.latency[subject]);
    return status;
}

void load_print_overhead(const json_t *report)
{
    printf("%.0f samples of each; a request has %.0f bytes and its reply %.0f\n\n%-12s",
           visit_figure(report, "samples"), visit_figure(report, "request_bytes"),
           visit_figure(report, "reply_bytes"), "");
    latency_print_headings();
    for (int subject = 0; subject < SUBJECT_COUNT; subject++) {
        printf("%-12s", labels[subject]);
        latency_print(json_object_get(report, keys[subject]));
    }
    printf("\nrequest / (echo + kernel)  %.2f\n(request - kernel) / echo  %.2f\n",
           visit_figure(report, "ratio"), visit_figure(report, "ratio_without_kernel"));
    if (json_is_null(json_object_get(report, "idle_cpu_percent")))
        puts("idle daemon                not measured: that needs an ipc:// address");
    else
        printf("idle daemon                %.3f%% of a core\n",
               visit_figure(report, "idle_cpu_percent"));
}
