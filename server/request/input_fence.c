#include "server/request/input_fence.h"

#include "protocol/base/clock.h"
#include "protocol/base/limits.h"

#include <inttypes.h>
#include <stdatomic.h>

enum {
    DEFAULT_TIMEOUT_MS = 10000,
    SPIN_NS = 20000000, /* only with a core to spare */
    TICK_MS = 1
};

void input_fence_init(struct input_fence *fence, uv_loop_t *loop, const struct tethers *tethers,
                      bool may_spin)
{
    *fence = (struct input_fence){
        .tethers = tethers, .may_spin = may_spin, .spinner.data = fence, .ticker.data = fence};
    STAILQ_INIT(&fence->held);
    STAILQ_INIT(&fence->released);
    uv_idle_init(loop, &fence->spinner);
    uv_timer_init(loop, &fence->ticker);
}

recurd_status input_fence_expect(struct fence_wait *wait, uint64_t tether,
                                 const struct ready_signal *signal, struct error *error)
{
    if (signal->index == 0 && signal->value == 0)
        return RECURD_OK;
    if (signal->index >= TETHER_SIGNALS || signal->value == 0 || signal->value > UINT32_MAX)
        return error_set(error, RECURD_INVALID,
                         "ready: the index must be below %d, and the value 1 to %" PRIu32,
                         TETHER_SIGNALS, UINT32_MAX);
    *wait = (struct fence_wait){.tether = tether, .signal = *signal};
    if (signal->timeout_ms == 0)
        wait->signal.timeout_ms = DEFAULT_TIMEOUT_MS;
    if (signal->timeout_ms > LIMIT_READY_TIMEOUT_MS)
        wait->signal.timeout_ms = LIMIT_READY_TIMEOUT_MS;
    return RECURD_OK;
}

static bool is_pending(const struct input_fence *fence, const struct fence_wait *wait)
{
    const struct tether *tether = tethers_find(fence->tethers, wait->tether, wait->error);
    if (!tether || atomic_load(&tether->signals[wait->signal.index]) == wait->signal.value)
        return false;
    const int64_t now_ns = clock_now_ns();
    if (fence->closed)
        error_set(wait->error, RECURD_UNAVAILABLE, "the daemon is stopping");
    else if (now_ns >= wait->timeout_at_ns)
        error_set(wait->error, RECURD_NOT_READY,
                  "the caller's stream did not signal within %" PRId64
                  " ms that the inputs are ready; nothing was done",
                  wait->signal.timeout_ms);
    return wait->error->status == RECURD_OK && now_ns < wait->until_ns;
}

static void poll_signals(struct input_fence *fence)
{
    struct fence_waits held = STAILQ_HEAD_INITIALIZER(held);
    STAILQ_CONCAT(&held, &fence->held);
    for (struct fence_wait *wait; (wait = STAILQ_FIRST(&held));) {
        struct fence_waits *list = is_pending(fence, wait) ? &fence->held : &fence->released;
        STAILQ_REMOVE_HEAD(&held, link);
        STAILQ_INSERT_TAIL(list, wait, link);
    }
    if (STAILQ_EMPTY(&fence->held))
        uv_timer_stop(&fence->ticker);
    if (STAILQ_EMPTY(&fence->held) || clock_now_ns() >= fence->spin_until_ns)
        uv_idle_stop(&fence->spinner);
}

static void on_spin(uv_idle_t *spinner)
{
    poll_signals(spinner->data);
}

static void on_tick(uv_timer_t *ticker)
{
    poll_signals(ticker->data);
}

bool input_fence_must_wait(struct input_fence *fence, struct fence_wait *wait, int64_t until_ns,
                           struct error *error)
{
    if (wait->signal.value == 0)
        return false;
    const int64_t now_ns = clock_now_ns();
    wait->timeout_at_ns = now_ns + wait->signal.timeout_ms * 1000000;
    wait->until_ns = until_ns;
    wait->error = error;
    if (!is_pending(fence, wait))
        return false;

    STAILQ_INSERT_TAIL(&fence->held, wait, link);
    if (!uv_is_active((uv_handle_t *)&fence->ticker))
        uv_timer_start(&fence->ticker, on_tick, TICK_MS, TICK_MS);
    if (fence->may_spin) {
        fence->spin_until_ns = now_ns + SPIN_NS;
        uv_idle_start(&fence->spinner, on_spin);
    }
    return true;
}

struct fence_wait *input_fence_next(struct input_fence *fence)
{
    struct fence_wait *wait = STAILQ_FIRST(&fence->released);
    if (wait)
        STAILQ_REMOVE_HEAD(&fence->released, link);
    return wait;
}
