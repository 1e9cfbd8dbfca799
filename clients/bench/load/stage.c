#include "clients/bench/load/stage.h"

#include "clients/bench/harness/daemon_process.h"
#include "clients/bench/harness/program.h"
#include "clients/bench/load/caller.h"
#include "protocol/base/clock.h"

#include <math.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

enum {
    STACK_BYTES = 1 << 20,
    TICK_NS = 50000000,
    FEWEST_TICKS_PER_POINT = 5,
    POINTS_PER_DOUBLING = 120 /* after as many, the timeline's points lie twice as far apart */
};

struct stage;

struct worker {
    struct caller caller;
    struct stage *stage;
    pthread_t thread;
    struct error error; /* a failure that ends the whole run */
};

struct stage {
    struct stage_plan plan;
    const struct load *load;
    struct session *session;
    struct worker *workers;
    int32_t count;
    struct schedule schedule;
    struct stats stats;
    _Atomic int32_t unfinished; /* callers whose turns the stage waits for */
    sem_t all_finished;
    json_t *timeline;
};

/* The callers' threads */

static void end_the_run(struct worker *worker, const struct error *error)
{
    worker->error = *error;
    program_stopping = true;
}

static void *warm_up(void *argument)
{
    struct worker *worker = argument;
    struct error error;
    if (caller_warm_up(&worker->caller, &error))
        end_the_run(worker, &error);
    return NULL;
}

static bool next_turn(struct worker *worker, struct turn *turn)
{
    if (!worker->caller.is_background)
        return schedule_next(&worker->stage->schedule, turn);
    *turn = (struct turn){.start_ns = clock_now_ns()};
    return !worker->stage->schedule.is_over;
}

static void *take_turns(void *argument)
{
    struct worker *worker = argument;
    struct stage *stage = worker->stage;
    const int64_t most = stage->load->requests ? stage->load->requests : INT64_MAX;
    struct turn turn;
    prctl(PR_SET_TIMERSLACK, 1UL); /* a late start would count as the daemon's latency */
    for (int64_t taken = 0; taken < most && !program_stopping && next_turn(worker, &turn);
         taken++) {
        struct error error;
        const recurd_status status = caller_take_turn(&worker->caller, &turn, &error);
        if (turn.conversation)
            schedule_return(&stage->schedule, &turn);
        if (worker->caller.is_wrong || status == RECURD_UNAVAILABLE || status == RECURD_TIMEOUT ||
            status == RECURD_DISCONNECTED || status == RECURD_INVALID ||
            status == RECURD_UNSUPPORTED)
            end_the_run(worker, &error);
        else if (status)
            stats_add_failure(&stage->stats, &error);
    }
    if ((stage->load->requests || !worker->caller.is_background) && --stage->unfinished == 0)
        sem_post(&stage->all_finished);
    return NULL;
}

/* The timeline */

static void add_counter(void *counters, const char *name, int64_t value)
{
    json_object_set_new(counters, name, json_integer(value));
}

/* What the cache holds in all its tiers, and what it has written so far. */
struct cache_bytes {
    json_int_t held;
    json_int_t written;
    json_int_t uploaded;
};

static struct cache_bytes measure_cache(const struct stage *stage)
{
    json_t *counters = json_object();
    recurd_stats(stage->session->client, add_counter, counters);
    const struct cache_bytes bytes = {(json_int_t)(report_figure(counters, "device_used_bytes") +
                                                   report_figure(counters, "host_used_bytes") +
                                                   report_figure(counters, "disk_used_bytes")),
                                      (json_int_t)report_figure(counters, "written_bytes"),
                                      (json_int_t)report_figure(counters, "store_sent_bytes")};
    json_decref(counters);
    return bytes;
}

static void add_point(struct stage *stage, pid_t daemon, int64_t now_ns, int64_t last_ns)
{
    json_t *point = stats_take_recent(&stage->stats, (double)(now_ns - last_ns) / 1e9);
    report_add(point, "{sf}", "seconds", (double)(now_ns - stage->schedule.start_ns) / 1e9);
    const json_int_t resident_bytes = daemon_process_resident_bytes(daemon);
    const json_int_t descriptors = daemon_process_descriptors(daemon);
    recurd_daemon_info info = {.size = sizeof info};
    if (resident_bytes)
        report_add(point, "{sI}", "resident_bytes", resident_bytes);
    if (descriptors)
        report_add(point, "{sI}", "descriptors", descriptors);
    if (recurd_info(stage->session->client, &info) == RECURD_OK)
        report_add(point, "{sI sI}", "sequences", (json_int_t)info.sequences, "held_bytes",
                   measure_cache(stage).held);
    json_array_append_new(stage->timeline, point);

    static const char progress[] = "{seconds:.0f} s, {tokens_per_s} tokens/s, p99 first "
                                   "{first_output_us/p99:us}, step {step_us/p99:us}";
    if (isatty(STDERR_FILENO))
        fprintf(stderr, "\r\033[K%s: %s", stage->plan.name, report_format(point, progress).text);
}

/* Adds points until the time is up or the callers have finished, and then ends the schedule. */
static void monitor(struct stage *stage)
{
    const pid_t daemon = daemon_process_find(recurd_url(stage->session->client));
    const int64_t end_ns = stage->schedule.end_ns;
    int64_t last_ns = stage->schedule.start_ns;
    for (int64_t now_ns; !program_stopping && (now_ns = clock_now_ns()) < end_ns;) {
        const int64_t interval_ns = (int64_t)FEWEST_TICKS_PER_POINT * TICK_NS
                                    << json_array_size(stage->timeline) / POINTS_PER_DOUBLING;
        if (now_ns - last_ns >= interval_ns) {
            add_point(stage, daemon, now_ns, last_ns);
            last_ns = now_ns;
        }
        const int64_t until_ns = now_ns + TICK_NS < end_ns ? now_ns + TICK_NS : end_ns;
        if (sem_clockwait(&stage->all_finished, CLOCK_MONOTONIC,
                          &(struct timespec){until_ns / 1000000000, until_ns % 1000000000}) == 0)
            break;
    }
    schedule_end(&stage->schedule);
    if (json_array_size(stage->timeline) == 0)
        add_point(stage, daemon, clock_now_ns(), last_ns);
    if (isatty(STDERR_FILENO))
        fputs("\r\033[K", stderr);
}

/* The highest value of one of the points' figures, or null. */
static json_t *peak(const json_t *timeline, const char *key)
{
    json_t *highest = json_null();
    for (size_t i = 0; i < json_array_size(timeline); i++) {
        json_t *value = json_object_get(json_array_get(timeline, i), key);
        if (value && json_integer_value(value) >= json_integer_value(highest))
            highest = value;
    }
    return highest;
}

/* The stage */

/* Runs `phase` on a thread for each caller, and waits for them all. */
static recurd_status run_threads(struct stage *stage, void *(*phase)(void *), struct error *error)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int32_t started = 0;
    int failure = 0;
    for (; started < stage->count && !failure; started += !failure)
        failure = pthread_create(&stage->workers[started].thread, &attributes, phase,
                                 &stage->workers[started]);
    pthread_attr_destroy(&attributes);
    if (failure)
        program_stopping = true;
    if (phase == take_turns)
        monitor(stage);
    for (int32_t i = 0; i < started; i++)
        pthread_join(stage->workers[i].thread, NULL);
    if (failure)
        return error_set(error, RECURD_NO_MEMORY, "cannot start a thread: %s", strerror(failure));
    for (int32_t i = 0; i < stage->count; i++) {
        if (stage->workers[i].error.status) {
            *error = stage->workers[i].error;
            return error_wrap(error, "caller %d", i);
        }
    }
    return RECURD_OK;
}

static recurd_status open_callers(struct stage *stage, struct error *error)
{
    const struct load *load = stage->load;
    for (int32_t i = 0; i < stage->count; i++) {
        const enum caller_role role = load_has_conversations(load) ? CALLER_CONVERSES
                                      : i < load->decode_streams   ? CALLER_DECODES
                                                                   : CALLER_PREFILLS;
        stage->workers[i] = (struct worker){{load, role}, stage};
        if (program_check_stopping(error) ||
            caller_open(&stage->workers[i].caller, stage->session, load->url, error))
            return error_wrap(error, "caller %d", i);
    }
    return RECURD_OK;
}

static recurd_status measure(struct stage *stage, json_t *figures, struct error *error)
{
    const struct load *load = stage->load;
    struct schedule *schedule = &stage->schedule;

    /* Beside decode streams, prefill streams are a steady background that the rate leaves out. */
    for (int32_t i = 0; i < stage->count; i++) {
        struct caller *caller = &stage->workers[i].caller;
        caller->stats = &stage->stats;
        caller->is_over = &schedule->is_over;
        caller->is_background = caller->role == CALLER_PREFILLS && load->decode_streams > 0;
        stage->unfinished += load->requests || !caller->is_background;
    }
    const struct cache_bytes before = measure_cache(stage);
    schedule_start(schedule);
    if (run_threads(stage, take_turns, error))
        return error->status;

    const double seconds = (double)(clock_now_ns() - schedule->start_ns) / 1e9;
    report_add(figures, "{ss si so sI sf sI}", "name", stage->plan.name, "callers", stage->count,
               "rate", report_real(schedule->rate > 0 ? schedule->rate : NAN), "turns",
               (json_int_t)schedule->started, "turns_per_s", (double)schedule->started / seconds,
               "unserved", (json_int_t)schedule_unserved(schedule));
    json_object_update_new(figures, stats_report(&stage->stats, seconds));
    report_add(
        figures, "{sf sO sO sO sO}", "goodput",
        report_figure(figures, load->decode_streams ? "decode_tokens_per_s" : "tokens_per_s"),
        "peak_sequences", peak(stage->timeline, "sequences"), "peak_resident_bytes",
        peak(stage->timeline, "resident_bytes"), "peak_descriptors",
        peak(stage->timeline, "descriptors"), "timeline", stage->timeline);
    if (!load_has_conversations(load))
        return RECURD_OK;
    const struct cache_bytes after = measure_cache(stage);
    const json_int_t held = json_integer_value(peak(stage->timeline, "held_bytes"));
    report_add(figures, "{sI sI sI sI}", "kv_bytes", (json_int_t)load->kv_bytes, "written_bytes",
               after.written - before.written, "uploaded_bytes", after.uploaded - before.uploaded,
               "peak_held_bytes", held > after.held ? held : after.held);
    return RECURD_OK;
}

/* Judges all outputs together, since a caller's last ones may be too few to judge alone. */
static recurd_status judge_outputs(struct stage *stage, json_t *figures, struct error *error)
{
    const recurd_dtype dtype = stage->session->model.dtype;
    struct accuracy all = {0};
    for (int32_t i = 0; i < stage->count; i++) {
        accuracy_merge(&all, &stage->workers[i].caller.judged);
        accuracy_merge(&all, &stage->workers[i].caller.recent);
    }
    report_add(figures, "{s{sI so sf}}", "verified", "outputs", (json_int_t)all.count,
               "output_error", report_real(accuracy_error(&all)), "output_bound",
               accuracy_bounds(dtype, false).output);
    return verifier_judge(&all, dtype, error);
}

recurd_status stage_run(struct stage_plan plan, const struct load *load, struct session *session,
                        json_t *figures, struct error *error)
{
    struct stage stage = {plan, load, session, .timeline = json_array()};
    const int32_t prefill_streams = plan.without_prefills ? 0 : load->prefill_streams;
    stage.count =
        load_has_conversations(load) ? load->callers : load->decode_streams + prefill_streams;
    stage.workers = program_alloc(stage.count, sizeof *stage.workers);
    sem_init(&stage.all_finished, 0, 0);
    schedule_init(&stage.schedule, load, plan.rate, plan.idle_s);
    stats_init(&stage.stats);
    const bool failed = open_callers(&stage, error) || run_threads(&stage, warm_up, error) ||
                        program_check_stopping(error) || measure(&stage, figures, error) ||
                        (load->verify && judge_outputs(&stage, figures, error));

    /* A daemon that has stalled is waited for only once. */
    bool answers = !failed || error->status != RECURD_TIMEOUT || !recurd_ping(session->client);
    struct conversation *idle;
    TAILQ_FOREACH (idle, &stage.schedule.idle, link)
        answers = answers && session_delete(session, session->client, idle->number, idle->exists);
    for (int32_t i = 0; i < stage.count; i++)
        caller_close(&stage.workers[i].caller, answers);
    schedule_destroy(&stage.schedule);
    stats_destroy(&stage.stats);
    sem_destroy(&stage.all_finished);
    json_decref(stage.timeline);
    free(stage.workers);
    return failed ? error->status : RECURD_OK;
}
