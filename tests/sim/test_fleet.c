/*
 * Two simulated daemons serve the turns of a few conversations, through a store that fails and
 * stalls, and are killed and stopped meanwhile. A turn opens, advances and saves, as a worker does.
 * RECURD_SIM_SEED runs one seed alone.
 */
#include "tests/sim/bucket.h"
#include "tests/sim/rig.h"
#include "tests/support/testing.h"

#include <inttypes.h>
#include <stdlib.h>

enum {
    DAEMONS = 2,
    IDS = 4,
    SEEDS = 60,
    TURNS = 120,
    TIMEOUT_MS = 2000
};

static struct {
    uint64_t seed;
    struct rng rng;
    struct bucket bucket;
    struct store stores[DAEMONS];
    struct rig rigs[DAEMONS];
    int64_t
        acknowledged[IDS]; /* the position of the latest save that is known to be in the store */
    int64_t files_set_aside[DAEMONS][IDS]; /* by that daemon, as of its latest turn of that id */
    int64_t overtaken;
    int64_t refused_opens;

    bool answered;
    struct error error;
} fleet;

static const char *const ids[IDS] = {"0", "1", "2", "3"};

static void require(bool holds, const char *what)
{
    if (!holds)
        fail_msg("seed %" PRIu64 ": %s (%s)", fleet.seed, what, fleet.error.message);
}

static void on_done(void *context, const struct cache_result *result)
{
    (void)context;
    fleet.answered = true;
    fleet.error = result->failure ? *result->failure : (struct error){0};
}

static const struct cache_args plainly = {on_done};

/* Both daemons get on a little. The store may stall for long enough to miss a deadline. */
static void step(void)
{
    const int64_t ms = rng_one_in(&fleet.rng, 100) && fleet.bucket.read_odds ? TIMEOUT_MS : 10;
    for (struct rig *rig = fleet.rigs; rig < fleet.rigs + DAEMONS; rig++) {
        rig->machine->now_ms += ms;
        cache_tick(rig->cache);
        while (cache_pump(rig->cache)) {
        }
        machine_step(rig->machine);
    }
}

static recurd_status await(recurd_status started)
{
    for (int steps = 0; !started && !fleet.answered; steps++) {
        require(steps < 5000, "a request never ends");
        step();
    }
    fleet.answered = false;
    return started ? started : fleet.error.status;
}

/* NULL if the daemon refuses. */
static struct sequence *open_turn(struct rig *rig, int32_t id)
{
    const struct store_query query = {STORE_FOR_OPEN, ids[id], rig->model, .tenant = ""};
    require(cache_consult_store(rig->cache, &query, &plainly, &fleet.error), "no question");
    if (await(RECURD_OK)) {
        require(fleet.bucket.read_odds || fleet.bucket.write_odds, "an open failed");
        fleet.refused_opens++;
        return NULL;
    }
    struct sequence *sequence = rig_open(rig, ids[id]);
    require(sequence->layers[0].position >= fleet.acknowledged[id],
            "a conversation has become an older one");
    return sequence;
}

static int64_t count_set_aside(const struct rig *rig)
{
    const struct drive_folder *folder = &rig->machine->drive.now;
    int64_t count = 0;
    for (size_t i = 0; i < folder->count; i++)
        count += strstr(folder->entries[i].name, ".overtaken.") != NULL;
    return count;
}

/* What the store lacks must not vanish when its daemon learns that it has been overtaken. */
static void take_turn(struct rig *rig, int32_t id)
{
    const struct sequence *before = rig_find(rig, ids[id]);
    const int64_t had = before ? before->layers[0].position : 0;
    int64_t *known = &fleet.files_set_aside[rig - fleet.rigs][id];
    struct sequence *sequence = open_turn(rig, id);
    if (!sequence)
        return;
    const int64_t position = sequence->layers[0].position;
    require(position >= had || count_set_aside(rig) > *known, "a history was discarded");
    fleet.overtaken += position < had;
    *known = count_set_aside(rig);
    rig_advance(rig, sequence, position + (position < PLAIN_MAX_TOKENS));

    const int32_t way = rng_below(&fleet.rng, 3);
    if (way == 0)
        require(!await(cache_save(rig->cache, sequence, &plainly, &fleet.error)), "a save failed");
    if (way == 1 &&
        !await(cache_save_to_store(rig->cache, sequence, true, false, &plainly, &fleet.error)))
        fleet.acknowledged[id] = position + (position < PLAIN_MAX_TOKENS);
}

static void set_odds(int32_t read_odds, int32_t write_odds)
{
    fleet.bucket.read_odds = read_odds;
    fleet.bucket.write_odds = write_odds;
}

/* The last word on each conversation is one daemon's. The other must then find all of them. */
static void hand_over(bool by_drain)
{
    struct rig *from = &fleet.rigs[0];
    set_odds(0, 0);
    for (int steps = 0; steps < 100; steps++)
        step();
    for (int32_t id = 0; id < IDS; id++) {
        struct sequence *sequence = open_turn(from, id);
        require(!await(cache_save_to_store(from->cache, sequence, true, false, &plainly,
                                           &fleet.error)) ||
                    fleet.error.status == RECURD_CONFLICT,
                "a save to a healthy store failed");
        sequence = open_turn(from, id);
        fleet.acknowledged[id] = sequence->layers[0].position + 1;
        rig_advance(from, sequence, fleet.acknowledged[id]);
    }
    set_odds(0, 3);
    if (by_drain)
        require(!await(cache_stop(from->cache, &plainly, &fleet.error)), "the drain gave up");
    for (int steps = 0; !by_drain && steps < 1500; steps++)
        step();
    rig_boot(from);
    set_odds(0, 0);
    for (int32_t id = 0; id < IDS; id++)
        open_turn(&fleet.rigs[1], id);
}

static void run(uint64_t seed)
{
    fleet.seed = seed;
    fleet.rng = (struct rng){seed};
    fleet.bucket = (struct bucket){&fleet.rng};
    memset(fleet.files_set_aside, 0, sizeof fleet.files_set_aside);
    memset(fleet.acknowledged, 0, sizeof fleet.acknowledged);
    for (size_t i = 0; i < DAEMONS; i++) {
        struct rig *rig = &fleet.rigs[i];
        rig_create(rig);
        fleet.stores[i] = (struct store){&fleet.bucket, &rig->machine->drive};
        rig->machine->store = bucket_serve(&fleet.stores[i]);
        rig->machine->config.auto_save = rig->machine->config.store_drains = true;
        rig->machine->config.store_timeout_ms = 5 * TIMEOUT_MS / 2;
        rig->machine->config.store_sweep_ms = 60000;
        rig->machine->config.store_after_ms = seed % 3 ? 0 : 4000;
        rig_boot(rig);
    }
    for (int turn = 0; turn < TURNS; turn++) {
        struct rig *rig = &fleet.rigs[rng_below(&fleet.rng, DAEMONS)];
        if (turn % 20 == 0)
            set_odds(rng_below(&fleet.rng, 5), rng_below(&fleet.rng, 5));
        take_turn(rig, rng_below(&fleet.rng, IDS));
        for (int32_t steps = rng_below(&fleet.rng, 40); steps > 0; steps--)
            step();
        if (rng_one_in(&fleet.rng, 25))
            rig_boot(rig);
    }
    hand_over(seed % 2);
    for (size_t i = 0; i < DAEMONS; i++)
        machine_destroy(fleet.rigs[i].machine);
    bucket_destroy(&fleet.bucket);
}

static void test_a_failing_store_loses_no_conversation_and_serves_no_older_one(void **state)
{
    (void)state;
    const char *only = getenv("RECURD_SIM_SEED");
    for (uint64_t seed = 1; seed <= (only ? 1 : SEEDS); seed++)
        run(only ? strtoull(only, NULL, 10) : seed);
    assert_true(only || (fleet.overtaken > 0 && fleet.refused_opens > 0));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_failing_store_loses_no_conversation_and_serves_no_older_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
