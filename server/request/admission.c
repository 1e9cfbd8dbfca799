#include "server/request/admission.h"

#include "protocol/base/clock.h"

/*
 * A lane's load counts a request as one launch at most, since a longer one runs in slices and lets
 * others through. A caller that has work in the lane may fill only half of it, which leaves room
 * for newcomers.
 */
enum {
    MOST_LOAD = SCHEDULER_LAUNCH_WORK,
    LEAST_LOAD = SCHEDULER_LAUNCH_WORK / 16,
    LANE_LOAD = 2 * (MAX_SUBMISSIONS + 1) * SCHEDULER_LAUNCH_WORK,
    NS_PER_MS = 1000000
};

void admission_init(struct admission *admission, uv_loop_t *loop, const struct scheduler *scheduler)
{
    *admission = (struct admission){.scheduler = scheduler, .expiry_ns = INT64_MAX};
    TAILQ_INIT(&admission->released);
    for (size_t i = 0; i < LANE_COUNT; i++)
        TAILQ_INIT(&admission->queues[i].waiting);
    uv_timer_init(loop, &admission->expiry);
    admission->expiry.data = admission;
}

void admission_weigh(struct admission_pass *pass, const struct task *task, size_t rows)
{
    enum lane_kind lane = LANE_STEPS;
    pass->work += scheduler_weigh(task, rows, &lane);
    pass->work = pass->work > LEAST_LOAD ? pass->work : LEAST_LOAD;
    pass->lane = lane > pass->lane ? lane : pass->lane;
}

static int64_t load_of(const struct admission_pass *pass)
{
    return pass->work < MOST_LOAD ? pass->work : MOST_LOAD;
}

static void set_admitted(struct admission *admission, struct admission_pass *pass, bool admitted)
{
    const int change = (int)admitted - (int)pass->admitted;
    if (admission->queues[pass->lane].entering == pass)
        admission->queues[pass->lane].entering = NULL;
    if (change == 0 || pass->work == 0)
        return;
    pass->admitted = admitted;
    pass->share->admitted[pass->lane] += change;
    admission->queues[pass->lane].load += change * load_of(pass);
}

void admission_enter(struct admission *admission, struct admission_pass *pass)
{
    set_admitted(admission, pass, true);
}

void admission_leave(struct admission *admission, struct admission_pass *pass)
{
    set_admitted(admission, pass, false);
}

static void take_turn(struct admission *admission, struct admission_pass *pass)
{
    struct admission_queue *queue = &admission->queues[pass->lane];
    queue->now = pass->start > queue->now ? pass->start : queue->now;
    pass->share->finish[pass->lane] = pass->start + pass->work;
    admission_enter(admission, pass);
}

static bool has_room(const struct admission_queue *queue, const struct admission_pass *pass)
{
    return queue->load < (pass->share->admitted[pass->lane] > 0 ? LANE_LOAD / 2 : LANE_LOAD);
}

static int64_t latest_due(const struct admission_queue *queue)
{
    return queue->entering ? queue->entering->start + queue->entering->work : INT64_MAX;
}

static void release(struct admission *admission, struct admission_pass *pass)
{
    struct admission_queue *queue = &admission->queues[pass->lane];
    TAILQ_REMOVE(&queue->waiting, pass, link);
    queue->length--;
    TAILQ_INSERT_TAIL(&admission->released, pass, link);
}

struct admission_pass *admission_next(struct admission *admission)
{
    struct admission_pass *pass = TAILQ_FIRST(&admission->released);
    if (pass)
        TAILQ_REMOVE(&admission->released, pass, link);
    return pass;
}

static void on_expiry(uv_timer_t *timer);

static void expire_by(struct admission *admission, int64_t due_ns, int64_t now_ns)
{
    if (due_ns >= admission->expiry_ns)
        return;
    admission->expiry_ns = due_ns;
    uv_timer_start(&admission->expiry, on_expiry, (uint64_t)(due_ns - now_ns) / NS_PER_MS + 1, 0);
}

static void on_expiry(uv_timer_t *timer)
{
    struct admission *admission = timer->data;
    const int64_t now_ns = clock_now_ns();
    admission->expiry_ns = INT64_MAX;
    for (size_t i = 0; i < LANE_COUNT; i++) {
        struct admission_queue *queue = &admission->queues[i];
        for (struct admission_pass *pass = TAILQ_FIRST(&queue->waiting), *next; pass; pass = next) {
            next = TAILQ_NEXT(pass, link);
            pass->timed_out = now_ns >= pass->until_ns;
            if (pass->timed_out)
                release(admission, pass);
            else
                expire_by(admission, pass->until_ns, now_ns);
        }
    }
}

bool admission_must_wait(struct admission *admission, struct admission_pass *pass,
                         struct admission_share *share, int64_t until_ns)
{
    if (pass->work == 0)
        return false;
    pass->share = share;
    pass->until_ns = until_ns;
    struct admission_queue *queue = &admission->queues[pass->lane];
    const int64_t finish = pass->share->finish[pass->lane];
    /*
     * An idle caller earns no credit, and starts at the present. A caller with work in the lane
     * keeps its place, even if others went on while its previous request was being accepted.
     */
    const bool at_work = pass->share->admitted[pass->lane] > 0;
    pass->start = at_work || finish > queue->now ? finish : queue->now;

    struct admission_pass *ahead = TAILQ_LAST(&queue->waiting, admission_list);
    while (ahead && ahead->start > pass->start)
        ahead = TAILQ_PREV(ahead, admission_list, link);
    if (!ahead && pass->start <= latest_due(queue) && has_room(queue, pass)) {
        take_turn(admission, pass);
        return false;
    }
    const int64_t now_ns = clock_now_ns();
    pass->timed_out = now_ns >= until_ns;
    if (pass->timed_out)
        return false;
    if (ahead)
        TAILQ_INSERT_AFTER(&queue->waiting, ahead, pass, link);
    else
        TAILQ_INSERT_HEAD(&queue->waiting, pass, link);
    queue->length++;
    expire_by(admission, until_ns, now_ns);
    return true;
}

/* Rows that wait for something else, such as a state on disk, must not keep the device idle. */
static bool is_stalled(const struct lane *lane)
{
    return !lane->busy && lane->in_flight_submissions == 0 && !TAILQ_EMPTY(&lane->waiting);
}

/* A caller that waits because it has half of the lane holds back only callers due after it. */
static void choose(struct admission *admission, enum lane_kind lane)
{
    struct admission_queue *queue = &admission->queues[lane];
    bool stalled = is_stalled(&admission->scheduler->lanes[lane]);
    int64_t latest_start = latest_due(queue);
    for (struct admission_pass *pass = TAILQ_FIRST(&queue->waiting), *next; pass; pass = next) {
        next = TAILQ_NEXT(pass, link);
        if (!stalled && (queue->load >= LANE_LOAD || pass->start > latest_start))
            return;
        if (has_room(queue, pass) || (stalled && pass->share->admitted[lane] == 0)) {
            stalled = false;
            take_turn(admission, pass);
            release(admission, pass);
            if (pass->start + pass->work < latest_start) {
                queue->entering = pass;
                latest_start = latest_due(queue);
            }
        } else if (pass->start < latest_start) {
            latest_start = pass->start;
        }
    }
}

void admission_choose(struct admission *admission)
{
    for (enum lane_kind lane = 0; lane < LANE_COUNT; lane++)
        choose(admission, lane);
}
