/* A pipe's writing end stands for a removed file: the other end shows when it has been closed. */
#include "server/io/reclaimer.h"
#include "tests/support/testing.h"

#include <poll.h>
#include <unistd.h>

enum {
    PATIENCE_MS = 60000
};

static int give_pipe(struct reclaimer *reclaimer)
{
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    reclaimer_take(reclaimer, ends[1], 0);
    return ends[0];
}

static bool hangs_up(int end, int within_ms)
{
    return poll(&(struct pollfd){end, POLLIN}, 1, within_ms) == 1;
}

static void test_a_file_waits_for_a_read_and_then_goes_by_itself(void **state)
{
    (void)state;
    struct reclaimer reclaimer;
    assert_int_equal(reclaimer_start(&reclaimer), 0);
    reclaimer_note_reading(&reclaimer, true);
    const int end = give_pipe(&reclaimer);
    assert_false(hangs_up(end, 5 * RECLAIMER_PAUSE_MS));
    reclaimer_note_reading(&reclaimer, false);
    assert_true(hangs_up(end, PATIENCE_MS));
    reclaimer_stop(&reclaimer);
    close(end);
}

static void test_no_read_holds_up_an_overflow_a_drain_or_a_stop(void **state)
{
    (void)state;
    struct reclaimer reclaimer;
    int ends[RECLAIMER_MOST_FILES + 1];
    assert_int_equal(reclaimer_start(&reclaimer), 0);
    reclaimer_note_reading(&reclaimer, true);
    for (size_t i = 0; i <= RECLAIMER_MOST_FILES; i++)
        ends[i] = give_pipe(&reclaimer);
    assert_true(hangs_up(ends[0], 0));
    assert_false(hangs_up(ends[1], 0));

    reclaimer_drain(&reclaimer);
    for (size_t i = 0; i <= RECLAIMER_MOST_FILES; i++) {
        assert_true(hangs_up(ends[i], 0));
        close(ends[i]);
    }

    const int last = give_pipe(&reclaimer);
    reclaimer_stop(&reclaimer);
    assert_true(hangs_up(last, 0));
    close(last);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_file_waits_for_a_read_and_then_goes_by_itself),
        cmocka_unit_test(test_no_read_holds_up_an_overflow_a_drain_or_a_stop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
