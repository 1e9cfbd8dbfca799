#include "server/request/input_fence.h"

#include "protocol/base/limits.h"
#include "server/request/request.h"
#include "server/server.h"

#include <inttypes.h>
#include <stdatomic.h>

enum {
    DEFAULT_TIMEOUT_MS = 10000,
    SPIN_NS = 20000000, /* only with a core to spare */
    TICK_MS = 1
};

void input_fence_init(struct input_fence *input_fence, struct server *server)
{
    *input_fence = (struct input_fence){.server = server};
    STAILQ_INIT(&input_fence->held);
    uv_idle_init(&server->loop, &input_fence->spinner);
    uv_timer_init(&server->loop, &input_fence->ticker);
    input_fence->spinner.data = input_fence;
    input_fence->ticker.data = input_fence;
}

recurd_status input_fence_expect(struct request *request, uint64_t tether,
                                 const struct ready_signal *signal)
{
    if (signal->index == 0 && signal->value == 0)
        return RECURD_OK;
    if (signal->index >= TETHER_SIGNALS || signal->value == 0 || signal->value > UINT32_MAX)
        return error_set(&request->error, RECURD_INVALID,
                         "ready: the index must be below %d, and the value 1 to %" PRIu32,
                         TETHER_SIGNALS, UINT32_MAX);
    request->pass = (struct fence_wait){.tether = tether, .signal = *signal};
    int64_t *timeout_ms = &request->pass.signal.timeout_ms;
    if (*timeout_ms == 0)
        *timeout_ms = DEFAULT_TIMEOUT_MS;
    if (*timeout_ms > LIMIT_READY_TIMEOUT_MS)
        *timeout_ms = LIMIT_READY_TIMEOUT_MS;
    return RECURD_OK;
}

static bool must_wait(const struct server *server, struct request *request)
{
    const struct fence_wait *pass = &request->pass;
    const struct tether *tether = tethers_find(&server->tethers, pass->tether, &request->error);
    if (!tether || atomic_load(&tether->signals[pass->signal.index]) == pass->signal.value)
        return false;
    if (server->stopping)
        error_set(&request->error, RECURD_UNAVAILABLE, "the daemon is stopping");
    else if (uv_now(&server->loop) >= pass->deadline_ms)
        error_set(&request->error, RECURD_NOT_READY,
                  "the caller's stream did not signal within %" PRId64
                  " ms that the inputs are ready; nothing was done",
                  pass->signal.timeout_ms);
    else
        admission_check_deadline(request);
    return request->error.status == RECURD_OK;
}

/* Resuming one request may bring its caller's next one here, so the list is taken first. */
static void look(struct input_fence *input_fence)
{
    struct held_requests held = STAILQ_HEAD_INITIALIZER(held);
    STAILQ_CONCAT(&held, &input_fence->held);
    while (!STAILQ_EMPTY(&held)) {
        struct request *request = STAILQ_FIRST(&held);
        STAILQ_REMOVE_HEAD(&held, waiting);
        if (must_wait(input_fence->server, request))
            STAILQ_INSERT_TAIL(&input_fence->held, request, waiting);
        else
            request_resume(request);
    }
    if (STAILQ_EMPTY(&input_fence->held))
        uv_timer_stop(&input_fence->ticker);
    if (STAILQ_EMPTY(&input_fence->held) || uv_hrtime() >= input_fence->spin_until_ns)
        uv_idle_stop(&input_fence->spinner);
}

static void on_spin(uv_idle_t *spinner)
{
    look(spinner->data);
}

static void on_tick(uv_timer_t *ticker)
{
    look(ticker->data);
}

bool input_fence_holds(struct input_fence *input_fence, struct request *request)
{
    struct fence_wait *pass = &request->pass;
    if (pass->signal.value == 0 || request->error.status)
        return false;
    pass->deadline_ms = uv_now(&input_fence->server->loop) + (uint64_t)pass->signal.timeout_ms;
    if (!must_wait(input_fence->server, request))
        return false;

    admission_leave(&input_fence->server->admission,
                    request); /* a late stream must keep nobody out */
    STAILQ_INSERT_TAIL(&input_fence->held, request, waiting);
    if (!uv_is_active((uv_handle_t *)&input_fence->ticker))
        uv_timer_start(&input_fence->ticker, on_tick, TICK_MS, TICK_MS);
    if (input_fence->server->scheduler.may_spin) {
        input_fence->spin_until_ns = uv_hrtime() + SPIN_NS;
        uv_idle_start(&input_fence->spinner, on_spin);
    }
    return true;
}
