/*
 * RECURD_SIM_OPERATIONS runs the first test alone, with that many operations over many seeds.
 * RECURD_SIM_SEED runs that test for one seed alone, and prints each operation.
 */
#include "tests/sim/sim.h"
#include "tests/support/testing.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    USUAL_OPERATIONS = 60000,
    OPERATIONS_PER_SEED = 1000,
    SHORT_OPERATIONS = 80, /* of a run that is repeated for each of its calls */
    SHORT_SEEDS = 3
};

static int64_t setting(const char *name, int64_t usual)
{
    const char *text = getenv(name);
    return text ? strtoll(text, NULL, 10) : usual;
}

static struct sim_report run_well(const struct sim_plan *plan)
{
    const struct sim_report report = sim_run(plan);
    if (report.violation[0])
        fail_msg("%s (failing call %" PRId64 ", fatal write %" PRId64 ")", report.violation,
                 plan->faults.failing_call, plan->faults.fatal_write);
    return report;
}

/* Of four seeds, one has calls that fail at random, and one has files that rot. */
static void test_random_operations_agree_with_the_plain_model(void **state)
{
    (void)state;
    const int64_t only = setting("RECURD_SIM_SEED", 0);
    const int64_t seeds = setting("RECURD_SIM_OPERATIONS", USUAL_OPERATIONS) / OPERATIONS_PER_SEED;
    struct sim_report sum = {0};
    for (int64_t seed = only ? only : 1; seed <= (only ? only : seeds); seed++) {
        const struct sim_report report =
            run_well(&(struct sim_plan){(uint64_t)seed,
                                        OPERATIONS_PER_SEED,
                                        {.failure_odds = seed % 4 == 1 ? 100 : 0},
                                        .rots = seed % 4 == 2,
                                        .traces = only != 0});
        sum.states_checked += report.states_checked;
        sum.pages_checked += report.pages_checked;
        sum.saves_checked += report.saves_checked;
        sum.refusals_checked += report.refusals_checked;
        sum.rests_checked += report.rests_checked;
        if (report.most_overflow_bytes > sum.most_overflow_bytes)
            sum.most_overflow_bytes = report.most_overflow_bytes;
        sum.counters.spills += report.counters.spills;
        sum.counters.evictions += report.counters.evictions;
        sum.counters.prefix_hits += report.counters.prefix_hits;
        sum.counters.damaged_files += report.counters.damaged_files;
    }
    printf("%" PRId64 " states, %" PRId64 " pages and %" PRId64 " saves checked; %" PRId64
           " spills, %" PRId64 " evictions, %" PRId64 " prefix hits, %" PRId64 " damaged files\n",
           sum.states_checked, sum.pages_checked, sum.saves_checked, sum.counters.spills,
           sum.counters.evictions, sum.counters.prefix_hits, sum.counters.damaged_files);
    printf("%" PRId64 " refusals and %" PRId64
           " sequences at rest checked; at most %zu bytes overflowed\n",
           sum.refusals_checked, sum.rests_checked, sum.most_overflow_bytes);
    assert_true(only ||
                (sum.pages_checked > 0 && sum.refusals_checked > 0 && sum.rests_checked > 0));
    assert_true(only ||
                (sum.saves_checked > 0 && sum.counters.spills > 0 && sum.counters.evictions > 0 &&
                 sum.counters.prefix_hits > 0 && sum.counters.damaged_files > 0));
}

static void break_each_in_turn(bool cuts_power)
{
    int64_t runs = 0;
    for (int64_t seed = 1; seed <= SHORT_SEEDS; seed++) {
        struct sim_plan plan = {(uint64_t)seed, SHORT_OPERATIONS, .has_state_dir = true};
        const struct sim_report whole = run_well(&plan);
        int64_t *broken = cuts_power ? &plan.faults.fatal_write : &plan.faults.failing_call;
        for (*broken = 1; *broken <= (cuts_power ? whole.writes : whole.calls); ++*broken, runs++)
            run_well(&plan);
    }
    printf("%" PRId64 " runs\n", runs);
    assert_true(runs > 100);
}

static void test_each_call_may_fail(void **state)
{
    (void)state;
    break_each_in_turn(false);
}

static void test_the_power_may_go_at_each_write(void **state)
{
    (void)state;
    break_each_in_turn(true);
}

static void expect_violation(struct faults faults)
{
    struct sim_plan plan = {1, OPERATIONS_PER_SEED, faults, .has_state_dir = true};
    while (!sim_run(&plan).violation[0])
        assert_true(++plan.seed < 5);
}

static void test_it_fails_without_the_sync_of_a_file(void **state)
{
    (void)state;
    expect_violation((struct faults){.ignores_file_syncs = true});
}

static void test_it_fails_without_the_sync_of_the_folder(void **state)
{
    (void)state;
    expect_violation((struct faults){.ignores_folder_syncs = true});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_random_operations_agree_with_the_plain_model),
        cmocka_unit_test(test_each_call_may_fail),
        cmocka_unit_test(test_the_power_may_go_at_each_write),
        cmocka_unit_test(test_it_fails_without_the_sync_of_a_file),
        cmocka_unit_test(test_it_fails_without_the_sync_of_the_folder),
    };
    if (getenv("RECURD_SIM_SEED") || getenv("RECURD_SIM_OPERATIONS"))
        cmocka_set_test_filter("test_random*");
    return cmocka_run_group_tests(tests, NULL, NULL);
}
