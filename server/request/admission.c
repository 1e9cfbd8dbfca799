#include "server/request/admission.h"

#include "protocol/base/clock.h"
#include "server/request/request.h"
#include "server/server.h"

#include <inttypes.h>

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

void admission_init(struct admission *admission, struct server *server)
{
    *admission = (struct admission){.server = server, .expiry_ns = INT64_MAX};
    for (size_t i = 0; i < LANE_COUNT; i++)
        TAILQ_INIT(&admission->queues[i].waiting);
    uv_timer_init(&server->loop, &admission->expiry);
    admission->expiry.data = admission;
}

void admission_weigh(struct request *request, const struct task *task, size_t rows)
{
    struct admission_pass *pass = &request->admission;
    enum lane_kind lane = LANE_STEPS;
    pass->work += scheduler_weigh(&request->server->scheduler, task, rows, &lane);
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

void admission_enter(struct admission *admission, struct request *request)
{
    set_admitted(admission, &request->admission, true);
}

void admission_leave(struct admission *admission, struct request *request)
{
    set_admitted(admission, &request->admission, false);
}

static void take_turn(struct admission *admission, struct request *request)
{
    struct admission_pass *pass = &request->admission;
    struct admission_queue *queue = &admission->queues[pass->lane];
    queue->now = pass->start > queue->now ? pass->start : queue->now;
    pass->share->finish[pass->lane] = pass->start + pass->work;
    admission_enter(admission, request);
}

static bool has_room(const struct admission_queue *queue, const struct admission_pass *pass)
{
    return queue->load < (pass->share->admitted[pass->lane] > 0 ? LANE_LOAD / 2 : LANE_LOAD);
}

static int64_t latest_due(const struct admission_queue *queue)
{
    return queue->entering ? queue->entering->start + queue->entering->work : INT64_MAX;
}

recurd_status admission_check_deadline(struct request *request)
{
    if (request->deadline_ms == 0 ||
        (clock_now_ns() - request->arrived_ns) / NS_PER_MS < request->deadline_ms)
        return RECURD_OK;
    return error_set(&request->error, RECURD_EXPIRED,
                     "the request could not start within its deadline of %" PRId64
                     " ms; nothing was done",
                     request->deadline_ms);
}

static int64_t wait_ends_ns(const struct request *request)
{
    const int64_t most_ms = request->server->options.max_queue_ms;
    const bool sooner = request->deadline_ms > 0 && request->deadline_ms < most_ms;
    return request->arrived_ns + (sooner ? request->deadline_ms : most_ms) * NS_PER_MS;
}

static void give_up(struct request *request)
{
    if (admission_check_deadline(request) == RECURD_OK)
        error_set(&request->error, RECURD_BUSY,
                  "the daemon is overloaded: the request waited for its --max-queue-time of "
                  "%" PRId64 " ms, and nothing was done; send less, or try again later",
                  request->server->options.max_queue_ms);
}

static void take_out(struct admission_queue *queue, struct request *request,
                     struct admission_list *list)
{
    TAILQ_REMOVE(&queue->waiting, request, admission.link);
    queue->length--;
    TAILQ_INSERT_TAIL(list, request, admission.link);
}

/* Sending one on may bring its caller's next request here, so they are taken out first. */
static bool send_on(struct admission_list *list)
{
    const bool any = !TAILQ_EMPTY(list);
    while (!TAILQ_EMPTY(list)) {
        struct request *request = TAILQ_FIRST(list);
        TAILQ_REMOVE(list, request, admission.link);
        request_admit(request);
    }
    return any;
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
    struct admission_list late = TAILQ_HEAD_INITIALIZER(late);
    const int64_t now_ns = clock_now_ns();
    admission->expiry_ns = INT64_MAX;
    for (size_t i = 0; i < LANE_COUNT; i++) {
        struct admission_queue *queue = &admission->queues[i];
        for (struct request *each = TAILQ_FIRST(&queue->waiting), *next; each; each = next) {
            next = TAILQ_NEXT(each, admission.link);
            if (now_ns < wait_ends_ns(each)) {
                expire_by(admission, wait_ends_ns(each), now_ns);
            } else {
                give_up(each);
                take_out(queue, each, &late);
            }
        }
    }
    send_on(&late);
}

bool admission_holds(struct admission *admission, struct request *request)
{
    struct admission_pass *pass = &request->admission;
    if (admission_check_deadline(request) || pass->work == 0)
        return false;
    struct admission_queue *queue = &admission->queues[pass->lane];
    const int64_t finish = pass->share->finish[pass->lane];
    /* Idle time earns no credit. But a caller at work keeps its place, if others went on while its
     * previous request was being accepted. */
    const bool at_work = pass->share->admitted[pass->lane] > 0;
    pass->start = at_work || finish > queue->now ? finish : queue->now;

    struct request *ahead = TAILQ_LAST(&queue->waiting, admission_list);
    while (ahead && ahead->admission.start > pass->start)
        ahead = TAILQ_PREV(ahead, admission_list, admission.link);
    if (!ahead && pass->start <= latest_due(queue) && has_room(queue, pass)) {
        take_turn(admission, request);
        return false;
    }
    const int64_t now_ns = clock_now_ns();
    if (now_ns >= wait_ends_ns(request)) {
        give_up(request);
        return false;
    }
    if (ahead)
        TAILQ_INSERT_AFTER(&queue->waiting, ahead, request, admission.link);
    else
        TAILQ_INSERT_HEAD(&queue->waiting, request, admission.link);
    queue->length++;
    expire_by(admission, wait_ends_ns(request), now_ns);
    return true;
}

/* Rows that wait for something else, such as a state on disk, must not keep the device idle. */
static bool is_stalled(const struct lane *lane)
{
    return !lane->busy && lane->in_flight_submissions == 0 && !TAILQ_EMPTY(&lane->waiting);
}

/* A caller that has had its half of the lane holds back those who are due later, but no others. */
static void choose(struct admission *admission, enum lane_kind lane, struct admission_list *chosen)
{
    struct admission_queue *queue = &admission->queues[lane];
    bool stalled = is_stalled(&admission->server->scheduler.lanes[lane]);
    int64_t latest_start = latest_due(queue);
    for (struct request *each = TAILQ_FIRST(&queue->waiting), *next; each; each = next) {
        const struct admission_pass *pass = &each->admission;
        next = TAILQ_NEXT(each, admission.link);
        if (!stalled && (queue->load >= LANE_LOAD || pass->start > latest_start))
            return;
        if (has_room(queue, pass) || (stalled && pass->share->admitted[lane] == 0)) {
            stalled = false;
            take_turn(admission, each);
            take_out(queue, each, chosen);
            if (pass->start + pass->work < latest_start) {
                queue->entering = pass;
                latest_start = latest_due(queue);
            }
        } else if (pass->start < latest_start) {
            latest_start = pass->start;
        }
    }
}

bool admission_pump(struct admission *admission)
{
    struct admission_list chosen = TAILQ_HEAD_INITIALIZER(chosen);
    for (enum lane_kind lane = 0; lane < LANE_COUNT; lane++)
        choose(admission, lane, &chosen);
    return send_on(&chosen);
}
