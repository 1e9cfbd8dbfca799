#include "clients/bench/load/schedule.h"

#include "clients/bench/harness/program.h"
#include "protocol/base/clock.h"

#include <math.h>
#include <stdlib.h>

uint64_t conversation_new_number(void)
{
    static _Atomic uint64_t numbers;
    return ++numbers;
}

void schedule_init(struct schedule *schedule, const struct load *load, double rate, double idle_s)
{
    *schedule = (struct schedule){load,
                                  rate,
                                  idle_s,
                                  PTHREAD_MUTEX_INITIALIZER,
                                  PTHREAD_COND_INITIALIZER,
                                  PTHREAD_COND_INITIALIZER};
    TAILQ_INIT(&schedule->idle);
    schedule->traced = program_alloc(load->trace.conversations, sizeof(struct conversation *));
}

static void free_conversation(struct conversation *conversation)
{
    verifier_end(&conversation->verifier);
    free(conversation);
}

void schedule_destroy(struct schedule *schedule)
{
    for (struct conversation *next, *at = TAILQ_FIRST(&schedule->idle); at; at = next) {
        next = TAILQ_NEXT(at, link);
        free_conversation(at);
    }
    free(schedule->traced);
}

/* A random number above 0 and below 1. */
static double draw(struct schedule *schedule)
{
    const uint64_t bits = synth_bits(schedule->load->options.model.seed, schedule->draws++);
    return ((double)(bits >> 12) + 0.5) / 0x1p52;
}

static int64_t after(int64_t start_ns, double seconds)
{
    return seconds < 1e9 ? start_ns + (int64_t)(seconds * 1e9) : INT64_MAX;
}

/* A trace keeps its own rhythm, at whatever speed gives the rate. Others are a Poisson process. */
static void plan_arrival(struct schedule *schedule)
{
    const struct trace *trace = &schedule->load->trace;
    if (schedule->rate == 0 || schedule->arrival_ns == INT64_MAX)
        return;
    if (trace->count > 0 && (size_t)schedule->claimed >= trace->count)
        schedule->arrival_ns = INT64_MAX;
    else if (trace_rate(trace) > 0)
        schedule->arrival_ns = after(schedule->start_ns, trace->turns[schedule->claimed].time_s *
                                                             trace_rate(trace) / schedule->rate);
    else
        schedule->arrival_ns = after(schedule->arrival_ns, -log(draw(schedule)) / schedule->rate);
}

void schedule_start(struct schedule *schedule)
{
    const struct load *load = schedule->load;
    schedule->start_ns = schedule->arrival_ns = clock_now_ns();
    schedule->end_ns = after(schedule->start_ns, load->requests ? INFINITY : load->seconds);
    plan_arrival(schedule);
}

void schedule_end(struct schedule *schedule)
{
    pthread_mutex_lock(&schedule->lock);
    if (!schedule->is_over && clock_now_ns() < schedule->end_ns)
        schedule->end_ns = clock_now_ns();
    schedule->is_over = true;
    pthread_cond_broadcast(&schedule->ended);
    pthread_cond_broadcast(&schedule->returned);
    pthread_mutex_unlock(&schedule->lock);
}

static void wait_until(struct schedule *schedule, pthread_cond_t *event, int64_t time_ns)
{
    pthread_cond_clockwait(event, &schedule->lock, CLOCK_MONOTONIC,
                           &(struct timespec){time_ns / 1000000000, time_ns % 1000000000});
}

static struct conversation *begin_conversation(struct schedule *schedule)
{
    struct conversation *conversation = program_alloc(1, sizeof *conversation);
    conversation->number = conversation_new_number();
    schedule->alive++;
    return conversation;
}

/* An arrival goes to a conversation that has been idle for long enough, or else begins one. */
static bool pick_chat(struct schedule *schedule, struct turn *turn)
{
    const struct load *load = schedule->load;
    while (!schedule->is_over) {
        struct conversation *first = TAILQ_FIRST(&schedule->idle);
        const bool is_due = first && first->due_ns <= clock_now_ns();
        const bool has_room = schedule->rate == 0 && schedule->alive < load->conversations;
        if (is_due && !has_room) {
            TAILQ_REMOVE(&schedule->idle, first, link);
            turn->conversation = first;
        } else if (has_room || schedule->rate > 0) {
            turn->conversation = begin_conversation(schedule);
        } else {
            wait_until(schedule, &schedule->returned, first ? first->due_ns : INT64_MAX);
            continue;
        }
        turn->input_tokens = load->prompt_tokens;
        turn->output_tokens = load->reply_tokens;
        turn->is_last = turn->conversation->turns_done + 1 >= load->turns;
        return true;
    }
    return false;
}

/* A turn waits for the one before it in its conversation. */
static bool pick_traced(struct schedule *schedule, const struct trace_turn *traced,
                        struct turn *turn)
{
    struct conversation **place = &schedule->traced[traced->conversation];
    while (!schedule->is_over && (*place ? (*place)->turns_done : 0) != traced->ordinal)
        wait_until(schedule, &schedule->returned, INT64_MAX);
    if (schedule->is_over)
        return false;
    if (*place)
        TAILQ_REMOVE(&schedule->idle, *place, link);
    else
        *place = begin_conversation(schedule);
    *turn = (struct turn){*place, traced->input_tokens, traced->output_tokens, traced->is_last};
    if (traced->is_last)
        *place = NULL;
    return true;
}

/* Drops the turns that have waited past --deadline. Those of a trace stay: later ones need them. */
static void drop_late_arrivals(struct schedule *schedule)
{
    const struct load *load = schedule->load;
    if (schedule->rate == 0 || load->deadline_s == 0 || load->workload == WORKLOAD_TRACE)
        return;
    for (const int64_t oldest_ns = after(clock_now_ns(), -load->deadline_s);
         schedule->arrival_ns < oldest_ns && schedule->arrival_ns < schedule->end_ns;
         schedule->dropped++)
        plan_arrival(schedule);
}

static bool take_next(struct schedule *schedule, struct turn *turn)
{
    const struct load *load = schedule->load;
    drop_late_arrivals(schedule);
    const size_t index = (size_t)schedule->claimed;
    const int64_t arrival_ns = schedule->rate > 0 ? schedule->arrival_ns : clock_now_ns();
    if (load->workload == WORKLOAD_TRACE && index >= load->trace.count)
        return false;
    if (arrival_ns < schedule->end_ns) {
        schedule->claimed++;
        plan_arrival(schedule);
    }
    while (!schedule->is_over && clock_now_ns() < arrival_ns)
        wait_until(schedule, &schedule->ended, arrival_ns);
    *turn = (struct turn){0};
    if (schedule->is_over || arrival_ns >= schedule->end_ns ||
        (load->workload == WORKLOAD_CHAT && !pick_chat(schedule, turn)) ||
        (load->workload == WORKLOAD_TRACE &&
         !pick_traced(schedule, &load->trace.turns[index], turn)))
        return false;
    turn->start_ns = schedule->rate > 0 ? arrival_ns : clock_now_ns();
    schedule->started++;
    return true;
}

bool schedule_next(struct schedule *schedule, struct turn *turn)
{
    pthread_mutex_lock(&schedule->lock);
    const bool found = take_next(schedule, turn);
    pthread_mutex_unlock(&schedule->lock);
    return found;
}

void schedule_return(struct schedule *schedule, const struct turn *turn)
{
    struct conversation *conversation = turn->conversation;
    pthread_mutex_lock(&schedule->lock);
    conversation->turns_done++;
    if (turn->is_last && !conversation->exists) {
        free_conversation(conversation);
        schedule->alive--;
    } else {
        conversation->due_ns =
            turn->is_last ? INT64_MAX
                          : after(clock_now_ns(), schedule->idle_s * (0.5 + draw(schedule)));
        struct conversation *before = TAILQ_LAST(&schedule->idle, conversations);
        while (before && before->due_ns > conversation->due_ns)
            before = TAILQ_PREV(before, conversations, link);
        if (before)
            TAILQ_INSERT_AFTER(&schedule->idle, before, conversation, link);
        else
            TAILQ_INSERT_HEAD(&schedule->idle, conversation, link);
    }
    pthread_cond_broadcast(&schedule->returned);
    pthread_mutex_unlock(&schedule->lock);
}

int64_t schedule_unserved(const struct schedule *schedule)
{
    if (schedule->rate == 0 || schedule->load->requests || schedule->arrival_ns >= schedule->end_ns)
        return schedule->dropped;
    const double arrived = schedule->rate * (double)(schedule->end_ns - schedule->arrival_ns) / 1e9;
    const size_t traced = schedule->load->trace.count;
    return schedule->dropped +
           llround(traced ? fmin(arrived, (double)traced - (double)schedule->claimed) : arrived);
}
