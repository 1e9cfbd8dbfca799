/*
 * Two simulated daemons serve the turns of a few conversations, through a store that fails and
 * stalls, and are killed and stopped meanwhile. A turn opens, advances and saves, as a worker does.
 * All conversations have the same text, and so share their pages with one that keeps being deleted.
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
    TIMEOUT_MS = 2000,
    PAGE_USE = PLAIN_LAYERS
};

static struct {
    uint64_t seed;
    bool has_pages;
    struct rng rng;
    struct bucket bucket;
    struct store stores[DAEMONS];
    struct rig rigs[DAEMONS];
    int64_t
        acknowledged[IDS]; /* the position of the latest save that is known to be in the store */
    int64_t files_set_aside[DAEMONS][IDS]; /* by that daemon, as of its latest turn of that id */
    int64_t overtaken;
    int64_t refused_opens;
    int64_t pages_checked;
    int64_t pages_fetched;

    bool answered;
    struct error error;
} fleet;

static const char *const ids[IDS] = {"0", "1", "2", "3"};

static const struct paging paging = {4, 64, "kv"};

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

/* Fills the pages of a checkpoint at `position`, or checks them. */
static void visit_pages(const struct rig *rig, size_t position, char *data, bool fills)
{
    for (size_t page = 0; page < paging_count(&paging, position); page++) {
        const size_t bytes = paging_bytes(&paging, position, page, 1);
        const int64_t end = (int64_t)paging_start(&paging, position, page + 1);
        if (fills)
            plain_fill(&rig->history, end, PAGE_USE, data, bytes);
        require(plain_matches(&rig->history, end, PAGE_USE, data, bytes), "a page is wrong");
        fleet.pages_checked += !fills;
        data += bytes;
    }
}

static void put_pages(struct rig *rig, int64_t position, struct cache_args *args)
{
    static char data[PLAIN_MAX_TOKENS * 64];
    args->tokens = plain_prompt(&rig->history, position);
    struct page_name *names = page_names(rig->model, args->tokens, &paging, &fleet.error);
    args->hold = hold_offer(rig->cache, rig->model, args->tokens, &paging, names, &fleet.error);
    require(args->hold, "an offer failed");
    const struct cache_part part = {false, 0, paging_count(&paging, (size_t)position), data};
    visit_pages(rig, (size_t)position, data, true);
    require(!await(cache_put_part(rig->cache, &part, args, &fleet.error)), "a put failed");
}

static recurd_status save(struct rig *rig, struct sequence *sequence, bool to_store)
{
    struct cache_args args = plainly;
    if (fleet.has_pages)
        put_pages(rig, sequence->layers[0].position, &args);
    const recurd_status status =
        await(to_store ? cache_save_to_store(rig->cache, sequence, true, false, &args, &fleet.error)
                       : cache_save(rig->cache, sequence, &args, &fleet.error));
    hold_release(rig->cache, args.hold);
    prompt_release(args.tokens);
    return status;
}

/* Of the latest checkpoint that has tokens. */
static void check_pages(struct rig *rig, const struct sequence *sequence)
{
    static char data[PLAIN_MAX_TOKENS * 64];
    struct checkpoint *latest = TAILQ_LAST(&sequence->checkpoints, checkpoint_list);
    while (latest && !latest->tokens)
        latest = TAILQ_PREV(latest, checkpoint_list, link);
    if (!latest)
        return;
    const size_t position = (size_t)latest->position;
    const struct cache_part part = {false, 0, paging_count(&paging, position), data};
    const struct cache_args args = {on_done,
                                    .hold = hold_hit(rig->cache, &latest, 1, &fleet.error)};
    require(args.hold && snapshot_has_pages(latest->snapshot), "a save has lost its pages");
    require(!await(cache_get_part(rig->cache, latest->snapshot, &part, &args, &fleet.error)),
            "a page cannot be read");
    hold_release(rig->cache, args.hold);
    visit_pages(rig, position, data, false);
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
    check_pages(rig, sequence);
    return rig_find(rig, ids[id]);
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
        require(!save(rig, sequence, false), "a save failed");
    if (way == 1 && !save(rig, sequence, true))
        fleet.acknowledged[id] = position + (position < PLAIN_MAX_TOKENS);
}

/* Saves one more conversation, or deletes it, whichever daemon has it. */
static void come_and_go(struct rig *rig)
{
    const struct store_query query = {STORE_FOR_DELETE, "7", .tenant = ""};
    struct sequence *sequence = rig_find(rig, query.id);
    if (!sequence && rng_one_in(&fleet.rng, 2)) {
        sequence = rig_open(rig, query.id);
        rig_advance(rig, sequence, 1 + rng_below(&fleet.rng, 24));
        save(rig, sequence, true);
        return;
    }
    require(cache_consult_store(rig->cache, &query, &plainly, &fleet.error), "no question");
    if (!await(RECURD_OK) && (sequence = rig_find(rig, query.id)))
        await(cache_remove(rig->cache, sequence, &plainly, &fleet.error));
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
        if (!by_drain && fleet.has_pages) /* an automatic save would not replace one with pages */
            require(!save(from, sequence, false), "a save failed");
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
    fleet.has_pages = seed % 5 > 0;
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
        if (rng_one_in(&fleet.rng, 4))
            come_and_go(rig);
        for (int32_t steps = rng_below(&fleet.rng, 40); steps > 0; steps--)
            step();
        if (rng_one_in(&fleet.rng, 25))
            rig_boot(rig);
    }
    hand_over(seed % 2);
    for (size_t i = 0; i < DAEMONS; i++)
        machine_destroy(fleet.rigs[i].machine);
    fleet.pages_fetched += fleet.bucket.pages_fetched;
    bucket_destroy(&fleet.bucket);
}

static void test_a_failing_store_loses_no_conversation_and_serves_no_older_one(void **state)
{
    (void)state;
    const char *only = getenv("RECURD_SIM_SEED");
    for (uint64_t seed = 1; seed <= (only ? 1 : SEEDS); seed++)
        run(only ? strtoull(only, NULL, 10) : seed);
    assert_true(only || (fleet.overtaken > 0 && fleet.refused_opens > 0));
    assert_true(only || (fleet.pages_fetched > 0 && fleet.pages_checked > 0));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_failing_store_loses_no_conversation_and_serves_no_older_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
