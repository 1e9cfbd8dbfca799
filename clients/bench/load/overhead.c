/*
 * What the daemon adds to a one-token request, and what it costs when idle.
 *
 * The request, the echo and the kernel take turns in short bursts, so that all three meet the same
 * machine, and yet none pays for waking what another left asleep.
 */
#include "clients/bench/load/caller.h"
#include "clients/bench/load/echo.h"
#include "clients/bench/load/latency.h"
#include "clients/bench/load/solo.h"
#include "protocol/address.h"
#include "protocol/clock.h"

#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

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
    struct caller caller;
    struct echo *echo;
    struct solo solo;
    struct hdr_histogram *latency[SUBJECT_COUNT];
    size_t request_bytes;
    size_t reply_bytes;
};

/* Sends one request through the echo process, for it to learn the bytes. */
static recurd_status teach_echo(struct contest *contest, const char *daemon_url,
                                struct error *error)
{
    const struct load *load = contest->caller.load;
    struct caller relayed = {0};
    const char *url = NULL;
    const bool failed = echo_relay(contest->echo, daemon_url, &url, error) ||
                        caller_open(&relayed, load, url, 1, load->batch, 1, error) ||
                        caller_advance(&relayed, 0, 1, error) ||
                        echo_freeze(contest->echo, &contest->request_bytes, error);
    caller_close(&relayed, contest->caller.client);
    return failed ? error->status : RECURD_OK;
}

static recurd_status take_sample(struct contest *contest, enum subject subject, int64_t *elapsed_ns,
                                 struct error *error)
{
    const int64_t start_ns = clock_now_ns();
    double device_us = 0;
    recurd_status status;
    if (subject == REQUEST)
        status = caller_advance(&contest->caller, 0, 1, error);
    else if (subject == ECHO)
        status = echo_round_trip(contest->echo, &contest->reply_bytes, error);
    else
        status = solo_run(&contest->solo, &device_us, error);
    *elapsed_ns = subject == KERNEL ? (int64_t)(device_us * 1e3) : clock_now_ns() - start_ns;
    return status;
}

static recurd_status take_turns(struct contest *contest, struct error *error)
{
    const struct load *load = contest->caller.load;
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

/* The process behind an ipc socket, or 0 if it cannot be seen from here. */
static pid_t listener_of(const char *url)
{
    struct address address;
    struct error ignored;
    if (address_parse(url, &address, &ignored) || !address_path(&address))
        return 0;
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path, sizeof name.sun_path, "%s", address_path(&address));
    struct ucred peer = {0};
    socklen_t size = sizeof peer;
    const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return 0;
    if (connect(probe, (const struct sockaddr *)&name, sizeof name) == 0)
        getsockopt(probe, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    close(probe);
    return peer.pid;
}

static void rest(int64_t duration_ns)
{
    nanosleep(&(struct timespec){duration_ns / 1000000000, duration_ns % 1000000000}, NULL);
}

/* The daemon's share of one core, with a caller connected and silent; null if it cannot be told. */
static json_t *idle_percent(const char *url, double seconds)
{
    const pid_t daemon = listener_of(url);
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
    if (caller_open(caller, load, load->url, 0, load->batch, 1, error) ||
        teach_echo(contest, recurd_url(caller->client), error) ||
        caller_advance(caller, 0, 1, error) ||
        solo_open(&contest->solo, device, &caller->advance, error) || take_turns(contest, error))
        return error->status;

    double median_us[SUBJECT_COUNT];
    for (int subject = 0; subject < SUBJECT_COUNT; subject++) {
        median_us[subject] = latency_us(contest->latency[subject], 50);
        json_object_set_new(report, keys[subject], latency_json(contest->latency[subject]));
    }
    json_object_update_new(
        report,
        json_pack(
            "{s:I, s:I, s:I, s:f, s:f, s:o}", "samples",
            (json_int_t)contest->latency[REQUEST]->total_count, "request_bytes",
            (json_int_t)contest->request_bytes, "reply_bytes", (json_int_t)contest->reply_bytes,
            "ratio", median_us[REQUEST] / (median_us[ECHO] + median_us[KERNEL]),
            "ratio_without_kernel", (median_us[REQUEST] - median_us[KERNEL]) / median_us[ECHO],
            "idle_cpu_percent", idle_percent(recurd_url(caller->client), load->seconds)));
    return RECURD_OK;
}

recurd_status load_overhead(const struct load *load, struct echo *echo, json_t *report,
                            struct error *error)
{
    struct contest contest = {.echo = echo};
    const recurd_status status = run(load, &contest, report, error);
    solo_close(&contest.solo);
    caller_close(&contest.caller, contest.caller.client);
    for (int subject = 0; subject < SUBJECT_COUNT; subject++)
        if (contest.latency[subject])
            hdr_close(contest.latency[subject]);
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
