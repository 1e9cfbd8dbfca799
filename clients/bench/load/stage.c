/* Each caller is a thread. They warm up together and are timed together, while this one looks on.
 */
#include "clients/bench/load/stage.h"

#include "clients/bench/load/caller.h"
#include "clients/bench/load/tables.h"
#include "clients/bench/load/watch.h"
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
    POINTS_PER_PACE = 120 /* after as many, the timeline's points lie twice as far apart */
};

struct crowd;

struct member {
    struct caller caller;
    struct crowd *crowd;
    pthread_t thread;
    struct error error;
};

struct crowd {
    const struct load_stage *stage;
    const struct load *load;
    recurd_client *client;
    struct member *members;
    int32_t count;
    struct agenda agenda;
    struct stage_stats stats;
    _Atomic int32_t paced; /* callers that still take turns from the agenda */
    sem_t all_done;
    json_t *timeline;
};

static bool ends_the_run(const struct caller *caller, recurd_status status)
{
    return caller->is_wrong || status == RECURD_UNAVAILABLE || status == RECURD_DISCONNECTED ||
           status == RECURD_TIMEOUT || status == RECURD_INVALID || status == RECURD_UNSUPPORTED;
}

static void *warm_up(void *argument)
{
    struct member *member = argument;
    struct error error;
    if (caller_warm_up(&member->caller, &error)) {
        member->error = error;
        visit_stopping = true;
    }
    return NULL;
}

static bool next_turn(struct member *member, struct turn *turn)
{
    if (!member->caller.is_background)
        return agenda_next(&member->crowd->agenda, turn);
    *turn = (struct turn){.start_ns = clock_now_ns()};
    return !member->crowd->agenda.is_over;
}

static void *take_turns(void *argument)
{
    struct member *member = argument;
    struct crowd *crowd = member->crowd;
    const int64_t most = crowd->load->requests ? crowd->load->requests : INT64_MAX;
    struct turn turn;
    prctl(PR_SET_TIMERSLACK, 1UL); /* a late start would count as the daemon's latency */
    for (int64_t taken = 0; taken < most && !visit_stopping && next_turn(member, &turn); taken++) {
        struct error error;
        const recurd_status status = caller_take_turn(&member->caller, &turn, &error);
        if (turn.conversation)
            agenda_return(&crowd->agenda, &turn);
        if (status && ends_the_run(&member->caller, status)) {
            member->error = error;
            visit_stopping = true;
        } else if (status) {
            stats_failure(&crowd->stats, &error);
        }
    }
    if ((crowd->load->requests || !member->caller.is_background) && --crowd->paced == 0)
        sem_post(&crowd->all_done);
    return NULL;
}

static void add_point(struct crowd *crowd, pid_t daemon, int64_t now_ns, int64_t last_ns)
{
    json_t *point = stats_take_recent(&crowd->stats, (double)(now_ns - last_ns) / 1e9);
    json_object_set_new(point, "seconds",
                        json_real((double)(now_ns - crowd->agenda.start_ns) / 1e9));
    watch_sample(daemon, point);
    recurd_daemon_info info = {.size = sizeof info};
    if (recurd_info(crowd->client, &info) == RECURD_OK)
        json_object_set_new(point, "sequences", json_integer(info.sequences));
    json_array_append_new(crowd->timeline, point);
    if (isatty(STDERR_FILENO))
        tables_print_progress(crowd->stage->name, point,
                              crowd->load->requests ? INFINITY : crowd->load->seconds);
}

static void look_on(struct crowd *crowd)
{
    const pid_t daemon = watch_find(recurd_url(crowd->client));
    const int64_t end_ns = crowd->agenda.end_ns;
    int64_t last_ns = crowd->agenda.start_ns;
    for (int64_t now_ns; !visit_stopping && (now_ns = clock_now_ns()) < end_ns;) {
        const int64_t pace_ns = (int64_t)FEWEST_TICKS_PER_POINT * TICK_NS
                                << json_array_size(crowd->timeline) / POINTS_PER_PACE;
        if (now_ns - last_ns >= pace_ns) {
            add_point(crowd, daemon, now_ns, last_ns);
            last_ns = now_ns;
        }
        const int64_t until_ns = now_ns + TICK_NS < end_ns ? now_ns + TICK_NS : end_ns;
        if (sem_clockwait(&crowd->all_done, CLOCK_MONOTONIC,
                          &(struct timespec){until_ns / 1000000000, until_ns % 1000000000}) == 0)
            break;
    }
    agenda_end(&crowd->agenda);
    if (json_array_size(crowd->timeline) == 0)
        add_point(crowd, daemon, clock_now_ns(), last_ns);
    if (isatty(STDERR_FILENO))
        fputs("\r\033[K", stderr);
}

static recurd_status run_together(struct crowd *crowd, void *(*phase)(void *), struct error *error)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    int32_t started = 0;
    int failure = 0;
    for (; started < crowd->count && !failure; started += !failure)
        failure = pthread_create(&crowd->members[started].thread, &attributes, phase,
                                 &crowd->members[started]);
    pthread_attr_destroy(&attributes);
    if (failure)
        visit_stopping = true;
    if (phase == take_turns)
        look_on(crowd);
    for (int32_t i = 0; i < started; i++)
        pthread_join(crowd->members[i].thread, NULL);
    if (failure)
        return error_set(error, RECURD_NO_MEMORY, "cannot start a thread: %s", strerror(failure));
    for (int32_t i = 0; i < crowd->count; i++) {
        if (crowd->members[i].error.status) {
            *error = crowd->members[i].error;
            return error_wrap(error, "caller %d", i);
        }
    }
    return RECURD_OK;
}

static recurd_status gather(struct crowd *crowd, struct inputs *inputs, struct error *error)
{
    const struct load *load = crowd->load;
    for (int32_t i = 0; i < crowd->count && !visit_stopping; i++) {
        const enum caller_role role = load_converses(load)       ? CALLER_CONVERSES
                                      : i < load->decode_streams ? CALLER_DECODES
                                                                 : CALLER_PREFILLS;
        crowd->members[i].crowd = crowd;
        if (caller_open(&crowd->members[i].caller, inputs, load->url, role, error))
            return error_wrap(error, "caller %d", i);
    }
    if (!visit_stopping && run_together(crowd, warm_up, error))
        return error->status;
    if (visit_stopping)
        return error_set(error, RECURD_UNAVAILABLE, "interrupted");

    /* Beside decode streams, prefill streams are a steady background that the rate leaves out. */
    for (int32_t i = 0; i < crowd->count; i++) {
        struct caller *caller = &crowd->members[i].caller;
        caller->stats = &crowd->stats;
        caller->is_over = &crowd->agenda.is_over;
        caller->is_background = caller->role == CALLER_PREFILLS && load->decode_streams > 0;
        crowd->paced += load->requests || !caller->is_background;
    }
    return RECURD_OK;
}

static recurd_status add_verdict(struct crowd *crowd, json_t *figures, struct error *error)
{
    const recurd_dtype dtype = crowd->load->dtype;
    struct verdict verdict = {0};
    for (int32_t i = 0; i < crowd->count; i++) {
        accuracy_merge(&verdict.judged, &crowd->members[i].caller.verdict.judged);
        accuracy_merge(&verdict.recent, &crowd->members[i].caller.verdict.recent);
    }

    /* What is left over may be too little to judge alone. */
    accuracy_merge(&verdict.recent, &verdict.judged);
    verdict.judged = (struct accuracy){0};
    if (verdict_reach(&verdict, dtype, error))
        return error->status;
    json_object_set_new(figures, "verified",
                        json_pack("{sI sf sf}", "outputs", (json_int_t)verdict.judged.count,
                                  "output_error", accuracy_error(&verdict.judged), "output_bound",
                                  accuracy_bounds(dtype, false).output));
    return RECURD_OK;
}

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

static recurd_status measure(struct crowd *crowd, json_t **figures, struct error *error)
{
    struct agenda *agenda = &crowd->agenda;
    agenda_start(agenda);
    if (run_together(crowd, take_turns, error))
        return error->status;
    const double seconds = (double)(clock_now_ns() - agenda->start_ns) / 1e9;
    *figures =
        json_pack("{ss si so sI sf sI}", "name", crowd->stage->name, "callers", crowd->count,
                  "rate", agenda->rate > 0 ? json_real(agenda->rate) : json_null(), "turns",
                  (json_int_t)agenda->started, "turns_per_s", (double)agenda->started / seconds,
                  "unserved", (json_int_t)agenda_unserved(agenda));
    json_object_update_new(*figures, stats_report(&crowd->stats, seconds));
    json_object_set(*figures, "goodput",
                    json_object_get(*figures, crowd->load->decode_streams ? "decode_tokens_per_s"
                                                                          : "tokens_per_s"));
    json_object_update_new(
        *figures, json_pack("{sO sO sO sO}", "peak_sequences", peak(crowd->timeline, "sequences"),
                            "peak_resident_bytes", peak(crowd->timeline, "resident_bytes"),
                            "peak_descriptors", peak(crowd->timeline, "descriptors"), "timeline",
                            crowd->timeline));
    return crowd->load->verify ? add_verdict(crowd, *figures, error) : RECURD_OK;
}

/* A daemon that has stalled is waited for only once. */
static void disperse(struct crowd *crowd, bool answers)
{
    struct conversation *conversation;
    TAILQ_FOREACH (conversation, &crowd->agenda.idle, link)
        answers = answers && caller_delete(crowd->client, crowd->load, conversation, 1);
    for (int32_t i = 0; crowd->members && i < crowd->count; i++)
        caller_close(&crowd->members[i].caller, answers ? crowd->client : NULL);
    agenda_destroy(&crowd->agenda);
    stats_destroy(&crowd->stats);
    sem_destroy(&crowd->all_done);
    json_decref(crowd->timeline);
    free(crowd->members);
}

recurd_status load_stage_run(const struct load_stage *stage, struct inputs *inputs,
                             recurd_client *client, json_t **figures, struct error *error)
{
    const struct load *load = inputs->load;
    struct crowd crowd = {stage, load, client, .timeline = json_array()};
    crowd.count = load_converses(load) ? load->callers
                                       : load->decode_streams +
                                             (stage->without_prefills ? 0 : load->prefill_streams);
    crowd.members = calloc((size_t)crowd.count, sizeof *crowd.members);
    sem_init(&crowd.all_done, 0, 0);
    *figures = NULL;
    recurd_status status = agenda_init(&crowd.agenda, load, stage->rate, stage->idle_s, error);
    if (!status && !crowd.members)
        status = error_set(error, RECURD_NO_MEMORY, "no memory for %d callers", crowd.count);
    else if (!status && (stats_init(&crowd.stats, error) || gather(&crowd, inputs, error) ||
                         measure(&crowd, figures, error)))
        status = error->status;
    disperse(&crowd, status != RECURD_TIMEOUT || recurd_ping(client) == RECURD_OK);
    return status;
}
