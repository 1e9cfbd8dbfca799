#include "clients/bench/load/agenda.h"

#include "kernels/reference/synth.h"
#include "protocol/base/clock.h"

#include <assert.h>
#include <math.h>
#include <stdlib.h>

uint64_t conversation_new_number(void)
{
    static _Atomic uint64_t numbers;
    return ++numbers;
}

recurd_status agenda_init(struct agenda *agenda, const struct load *load, double rate,
                          double idle_s, struct error *error)
{
    *agenda = (struct agenda){load, rate, idle_s, .lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&agenda->idle);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&agenda->ended, &monotonic);
    pthread_cond_init(&agenda->returned, &monotonic);
    pthread_condattr_destroy(&monotonic);
    agenda->traced = calloc(load->trace.conversations + 1, sizeof(struct conversation *));
    return agenda->traced ? RECURD_OK
                          : error_set(error, RECURD_NO_MEMORY, "no memory for the conversations");
}

static void free_conversation(struct conversation *conversation)
{
    verifier_end(&conversation->verifier);
    free(conversation);
}

void agenda_destroy(struct agenda *agenda)
{
    for (struct conversation *next, *at = TAILQ_FIRST(&agenda->idle); at; at = next) {
        next = TAILQ_NEXT(at, link);
        free_conversation(at);
    }
    free(agenda->traced);
    pthread_cond_destroy(&agenda->ended);
    pthread_cond_destroy(&agenda->returned);
}

/* Above 0 and below 1. */
static double draw(struct agenda *agenda)
{
    return ((double)(synth_bits((uint64_t)agenda->load->seed, agenda->draws++) >> 12) + 0.5) /
           0x1p52;
}

static int64_t after(int64_t start_ns, double seconds)
{
    return seconds < 1e9 ? start_ns + (int64_t)(seconds * 1e9) : INT64_MAX;
}

/* A trace keeps its own rhythm, at whatever speed gives the rate. Others are a Poisson process. */
static void plan_arrival(struct agenda *agenda)
{
    const struct trace *trace = &agenda->load->trace;
    if (agenda->rate == 0 || agenda->arrival_ns == INT64_MAX)
        return;
    if (trace->count > 0 && (size_t)agenda->claimed >= trace->count)
        agenda->arrival_ns = INT64_MAX;
    else if (trace_rate(trace) > 0)
        agenda->arrival_ns = after(agenda->start_ns, trace->turns[agenda->claimed].time_s *
                                                         trace_rate(trace) / agenda->rate);
    else
        agenda->arrival_ns = after(agenda->arrival_ns, -log(draw(agenda)) / agenda->rate);
}

void agenda_start(struct agenda *agenda)
{
    const struct load *load = agenda->load;
    agenda->start_ns = agenda->arrival_ns = clock_now_ns();
    agenda->end_ns = after(agenda->start_ns, load->requests ? INFINITY : load->seconds);
    plan_arrival(agenda);
}

void agenda_end(struct agenda *agenda)
{
    pthread_mutex_lock(&agenda->lock);
    if (!agenda->is_over && clock_now_ns() < agenda->end_ns)
        agenda->end_ns = clock_now_ns();
    agenda->is_over = true;
    pthread_cond_broadcast(&agenda->ended);
    pthread_cond_broadcast(&agenda->returned);
    pthread_mutex_unlock(&agenda->lock);
}

static void wait_until(struct agenda *agenda, pthread_cond_t *event, int64_t time_ns)
{
    pthread_cond_timedwait(event, &agenda->lock,
                           &(struct timespec){time_ns / 1000000000, time_ns % 1000000000});
}

static struct conversation *begin_conversation(struct agenda *agenda)
{
    struct conversation *conversation = calloc(1, sizeof *conversation);
    assert(conversation);
    conversation->number = conversation_new_number();
    agenda->alive++;
    return conversation;
}

/* An arrival goes to a conversation that has been idle for long enough, or else begins one. */
static bool pick_chat(struct agenda *agenda, struct turn *turn)
{
    const struct load *load = agenda->load;
    while (!agenda->is_over) {
        struct conversation *first = TAILQ_FIRST(&agenda->idle);
        const bool is_due = first && first->due_ns <= clock_now_ns();
        const bool has_room = agenda->rate == 0 && agenda->alive < load->conversations;
        if (is_due && !has_room) {
            TAILQ_REMOVE(&agenda->idle, first, link);
            turn->conversation = first;
        } else if (has_room || agenda->rate > 0) {
            turn->conversation = begin_conversation(agenda);
        } else {
            wait_until(agenda, &agenda->returned, first ? first->due_ns : INT64_MAX);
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
static bool pick_traced(struct agenda *agenda, const struct trace_turn *traced, struct turn *turn)
{
    struct conversation **place = &agenda->traced[traced->conversation];
    while (!agenda->is_over && (*place ? (*place)->turns_done : 0) != traced->ordinal)
        wait_until(agenda, &agenda->returned, INT64_MAX);
    if (agenda->is_over)
        return false;
    if (*place)
        TAILQ_REMOVE(&agenda->idle, *place, link);
    else
        *place = begin_conversation(agenda);
    *turn = (struct turn){*place, traced->input_tokens, traced->output_tokens, traced->is_last};
    if (traced->is_last)
        *place = NULL;
    return true;
}

/* A trace is replayed whole, since its turns build on each other. */
static void drop_late_arrivals(struct agenda *agenda)
{
    const struct load *load = agenda->load;
    if (agenda->rate == 0 || load->deadline_s == 0 || load->workload == LOAD_TRACE)
        return;
    for (const int64_t oldest_ns = after(clock_now_ns(), -load->deadline_s);
         agenda->arrival_ns < oldest_ns && agenda->arrival_ns < agenda->end_ns; agenda->dropped++)
        plan_arrival(agenda);
}

static bool next(struct agenda *agenda, struct turn *turn)
{
    const struct load *load = agenda->load;
    drop_late_arrivals(agenda);
    const size_t index = (size_t)agenda->claimed;
    const int64_t arrival_ns = agenda->rate > 0 ? agenda->arrival_ns : clock_now_ns();
    if (load->workload == LOAD_TRACE && index >= load->trace.count)
        return false;
    if (arrival_ns < agenda->end_ns) {
        agenda->claimed++;
        plan_arrival(agenda);
    }
    while (!agenda->is_over && clock_now_ns() < arrival_ns)
        wait_until(agenda, &agenda->ended, arrival_ns);
    *turn = (struct turn){0};
    if (agenda->is_over || arrival_ns >= agenda->end_ns ||
        (load->workload == LOAD_CHAT && !pick_chat(agenda, turn)) ||
        (load->workload == LOAD_TRACE && !pick_traced(agenda, &load->trace.turns[index], turn)))
        return false;
    turn->start_ns = agenda->rate > 0 ? arrival_ns : clock_now_ns();
    agenda->started++;
    return true;
}

bool agenda_next(struct agenda *agenda, struct turn *turn)
{
    pthread_mutex_lock(&agenda->lock);
    const bool found = next(agenda, turn);
    pthread_mutex_unlock(&agenda->lock);
    return found;
}

void agenda_return(struct agenda *agenda, const struct turn *turn)
{
    struct conversation *conversation = turn->conversation;
    pthread_mutex_lock(&agenda->lock);
    conversation->turns_done++;
    if (turn->is_last && !conversation->exists) {
        free_conversation(conversation);
        agenda->alive--;
    } else {
        conversation->due_ns = turn->is_last
                                   ? INT64_MAX
                                   : after(clock_now_ns(), agenda->idle_s * (0.5 + draw(agenda)));
        struct conversation *before = TAILQ_LAST(&agenda->idle, conversations);
        while (before && before->due_ns > conversation->due_ns)
            before = TAILQ_PREV(before, conversations, link);
        if (before)
            TAILQ_INSERT_AFTER(&agenda->idle, before, conversation, link);
        else
            TAILQ_INSERT_HEAD(&agenda->idle, conversation, link);
    }
    pthread_cond_broadcast(&agenda->returned);
    pthread_mutex_unlock(&agenda->lock);
}

int64_t agenda_unserved(const struct agenda *agenda)
{
    if (agenda->rate == 0 || agenda->load->requests || agenda->arrival_ns >= agenda->end_ns)
        return agenda->dropped;
    const double arrived = agenda->rate * (double)(agenda->end_ns - agenda->arrival_ns) / 1e9;
    const size_t traced = agenda->load->trace.count;
    return agenda->dropped +
           llround(traced ? fmin(arrived, (double)traced - (double)agenda->claimed) : arrived);
}
