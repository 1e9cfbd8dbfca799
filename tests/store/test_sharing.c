/*
 * The real store on a simulated bucket: daemons that share pages save, take over, delete, publish,
 * erase and sweep side by side, while requests fail. A page's file holds its name, and a state's
 * file the name of its last page. RECURD_SIM_SEED runs one seed alone.
 */
#include "cache/remote/store.h"
#include "tests/store/memory_s3.h"
#include "tests/support/testing.h"

#include <jansson.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    DAEMONS = 3,
    SEEDS = 150,
    ROUNDS = 4,
    CALLS = 8, /* of a daemon in a round */
    MOST_PAGES = 10,
    SHARED_PAGES = 2, /* that all texts begin with */
    ABANDONED_S = 3600
};

static const struct store_model model = {"m", "r"};
static const char *const ids[] = {"/a", "/b", "/c"};

static struct {
    uint64_t seed;
    char folder[48];
    struct store stores[DAEMONS];
    int64_t pages_fetched;
    int64_t marks_seen;
} fleet;

/* Actors are threads, where cmocka's own failures cannot be used. */
static void require(bool holds, const char *what)
{
    if (holds)
        return;
    fprintf(stderr, "seed %llu: %s\n", (unsigned long long)fleet.seed, what);
    abort();
}

/* Files */

static int open_handle(void *context, const char *name, bool creates, int *file)
{
    (void)context;
    *file = memfd_create(name, MFD_CLOEXEC);
    require(*file >= 0 && (creates || dprintf(*file, "%s", name) > 0), "no file");
    return 0;
}

static void close_handle(void *context, int file)
{
    (void)context;
    close(file);
}

static const struct cache_io io = {.open_handle = open_handle, .close_handle = close_handle};

static struct store_state make_state(int32_t text, int32_t pages)
{
    struct store_state state = {&io, -1, calloc(pages + 1, sizeof *state.pages), pages};
    for (int32_t i = 0; i < pages; i++) {
        const int32_t number = (i < SHARED_PAGES ? 0 : text) * 256 + i;
        snprintf(state.pages[i].name, sizeof state.pages[i].name, "%x%063x", i, number);
        snprintf(state.pages[i].file, sizeof state.pages[i].file, "%04x", number);
    }
    open_handle(NULL, pages ? state.pages[pages - 1].file : "none", false, &state.file);
    return state;
}

static void free_state(struct store_state *state)
{
    close(state->file);
    free(state->pages);
}

static struct store_prefix make_prefix(int32_t text, size_t count)
{
    static int32_t tokens[DAEMONS + 1][4096];
    tokens[text][SHARED_PAGES] = text;
    return (struct store_prefix){"", model, "", tokens[text], count};
}

/* Checks */

static size_t count_objects(const char *start, const char *part)
{
    size_t count = 0;
    for (size_t i = 0; i < memory_s3.count; i++)
        count += !strncmp(memory_s3.objects[i].key, start, strlen(start)) &&
                 strstr(memory_s3.objects[i].key, part);
    return count;
}

/* Returns the names of the pages that it lists, as the keys of `names`. */
static void check_head(const struct memory_object *object, json_t *names)
{
    json_t *head = json_loads(object->data, 0, NULL);
    const json_t *pages = json_object_get(head, "pages");
    char key[2 * S3_KEY_BYTES];
    snprintf(key, sizeof key, "%.*s%s", (int)(strlen(object->key) - strlen("head")), object->key,
             json_string_value(json_object_get(head, "object")));
    require(memory_s3_find(key), "a head lacks its state");
    for (size_t i = 0; i < json_array_size(pages); i++) {
        const char *name = NULL;
        const char *copy = NULL;
        const char *reference = NULL;
        json_unpack(json_array_get(pages, i), "[sss]", &name, &copy, &reference);
        snprintf(key, sizeof key, "pages/%s/ref.%s", name, reference);
        require(memory_s3_find(key), "a head lacks a reference");
        snprintf(key, sizeof key, "pages/%s/data.%s", name, copy);
        const struct memory_object *page = memory_s3_find(key);
        require(page && strcmp(page->data, name + 60) == 0, "a head lacks a page");
        json_object_set_new(names, name, json_true());
    }
    json_decref(head);
}

static void check_heads(json_t *names)
{
    for (size_t i = 0; i < memory_s3.count; i++)
        if (strstr(memory_s3.objects[i].key, "/head"))
            check_head(&memory_s3.objects[i], names);
}

static void after_change(void)
{
    check_heads(NULL);
    fleet.marks_seen += count_objects("pages/", "/closed.") > 0;
}

static void check_every_page_has_an_owner(void)
{
    json_t *names = json_object();
    check_heads(names);
    for (size_t i = 0; i < memory_s3.count; i++)
        require(strncmp(memory_s3.objects[i].key, "pages/", 6) != 0 ||
                    json_object_getn(names, memory_s3.objects[i].key + 6, 64),
                "a page is left without an owner");
    json_decref(names);
}

/* Calls */

static recurd_status save(int32_t daemon, const char *id, int32_t text, int32_t pages)
{
    struct error error;
    struct store_state state = make_state(text, pages);
    const recurd_status status = store_save(&fleet.stores[daemon], id, &model, &state, &error);
    free_state(&state);
    return status;
}

static recurd_status publish(int32_t daemon, int32_t text, int32_t pages, size_t tokens)
{
    struct error error;
    struct store_state state = make_state(text, pages);
    const struct store_prefix prefix = make_prefix(text, tokens);
    const recurd_status status = store_publish(&fleet.stores[daemon], &prefix, &state, &error);
    free_state(&state);
    return status;
}

static void take(struct store *store, const char *id)
{
    struct error error;
    struct store_state state = make_state(0, 0);
    const recurd_status status = store_take(store, id, &model, &state, &error);
    require(status != RECURD_DAMAGED, "a state is lost");
    for (size_t i = 0; i < state.page_count; i++)
        snprintf(state.pages[i].file, sizeof state.pages[i].file, "scratch");
    if (!status && !store_fetch_pages(store, &state, &error))
        fleet.pages_fetched += (int64_t)state.page_count;
    free_state(&state);
}

static void act(int32_t daemon)
{
    struct store *store = &fleet.stores[daemon];
    struct rng *rng = &memory_s3.rng;
    struct error error;
    for (int call = 0; call < CALLS; call++) {
        const char *id = ids[rng_one_in(rng, 3) ? rng_below(rng, DAEMONS) : daemon];
        const int32_t text = rng_below(rng, 2);
        const int32_t pages = rng_below(rng, rng_one_in(rng, 4) ? MOST_PAGES + 1 : 4);
        const int32_t choice = rng_below(rng, 20);
        if (choice < 2 || (choice < 10 && save(daemon, id, text, pages) == RECURD_CONFLICT))
            take(store, id);
        else if (choice >= 10 && choice < 16)
            store_remove(store, id, rng_one_in(rng, 2), &error);
        else if (choice == 16 && pages > 0)
            publish(daemon, text, pages, (size_t)pages);
        else if (choice == 17)
            store_erase(store, &(struct cache_filter){"", "m"}, &(struct cache_erased){0}, &error);
        else if (choice > 17)
            store_sweep(store, &(int64_t){0}, &error);
    }
}

static void restart(int32_t daemon)
{
    struct error error;
    char folder[64];
    snprintf(folder, sizeof folder, "%s/%d", fleet.folder, daemon);
    mkdir(folder, 0700);
    const struct store_config config = {"s3://bucket", "http://127.0.0.1", NULL, folder,
                                        .abandoned_ms = ABANDONED_S * INT64_C(1000)};
    store_close(&fleet.stores[daemon]);
    require(!store_open(&fleet.stores[daemon], &config, &error), error.message);
}

static void begin(uint64_t seed)
{
    fleet.seed = seed;
    memory_s3_reset(seed);
    memory_s3.changed = after_change;
    for (int32_t i = 0; i < DAEMONS; i++)
        restart(i);
}

static void sweep_later(void)
{
    struct error error;
    memory_s3.failure_odds = 0;
    memory_s3.now_s += ABANDONED_S + 1;
    require(!store_sweep(&fleet.stores[0], &(int64_t){0}, &error), "a sweep failed");
}

/* Tests */

static void no_head_lacks_a_page_and_no_page_outlives_its_heads(void **state)
{
    (void)state;
    const char *only = getenv("RECURD_SIM_SEED");
    for (uint64_t seed = 1; seed <= (only ? 1 : SEEDS); seed++) {
        begin(only ? strtoull(only, NULL, 10) : seed);
        const bool fails = fleet.seed % 2;
        for (int round = 0; round < ROUNDS; round++) {
            memory_s3.failure_odds = fails ? 60 : 0;
            memory_s3_run(act, DAEMONS);
            memory_s3.now_s += ABANDONED_S + 1;
        }
        sweep_later();
        sweep_later();
        check_every_page_has_an_owner();
    }
    assert_true(only || (fleet.pages_fetched > 0 && fleet.marks_seen > 0));
}

static void pages_are_uploaded_once_and_go_with_their_last_head(void **state)
{
    (void)state;
    struct error error;
    begin(0);
    assert_false(save(0, "/a", 1, MOST_PAGES - 1) || save(1, "/b", 1, MOST_PAGES - 1));
    assert_int_equal(memory_s3.uploads, MOST_PAGES - 1 + 2);
    memory_s3.uploads = memory_s3.requests = 0;
    assert_false(save(0, "/a", 1, MOST_PAGES));
    assert_int_equal(memory_s3.uploads, 2);
    assert_int_equal(memory_s3.requests, 7);

    assert_false(store_remove(&fleet.stores[1], "/a", false, &error));
    assert_int_equal(count_objects("pages/", "/data."), MOST_PAGES - 1);
    assert_false(save(1, "/b", 2, 3));
    assert_int_equal(count_objects("pages/", "/data."), 3);
    assert_false(store_remove(&fleet.stores[1], "/b", true, &error));
    assert_int_equal(memory_s3.count, 1);
}

/* The store goes down at each request in turn, and the daemon is then killed. */
static void a_delete_takes_what_failures_have_left(void **state)
{
    (void)state;
    struct error error;
    bool is_done = false;
    for (int64_t requests = 1; !is_done; requests++) {
        begin(0);
        memory_s3.fails_from = memory_s3.requests + requests;
        is_done = !save(0, "/a", 1, 3) && !save(0, "/a", 2, 4) &&
                  !store_remove(&fleet.stores[0], "/a", true, &error);
        memory_s3.fails_from = 0;
        restart(0);
        assert_true(memory_s3.count == 1 || store_may_have(&fleet.stores[0], "/a"));
        assert_true(memory_s3.count == 1 || !is_done);
        assert_int_not_equal(store_remove(&fleet.stores[0], "/a", true, &error), RECURD_STORAGE);
        assert_int_equal(memory_s3.count, 1);
        assert_false(store_may_have(&fleet.stores[0], "/a"));
    }
}

static void failed_uploads_do_not_pile_up_and_go_with_an_erasure(void **state)
{
    (void)state;
    struct error error;
    begin(0);
    for (int32_t tries = 0; tries < 20; tries++) {
        memory_s3.fails_from = memory_s3.requests + 10; /* after the references */
        assert_true(tries % 2 ? publish(0, 2, 4, 4) : save(0, "/a", 1, 4));
        assert_in_range(count_objects("pages/", "/ref."), 1, 2 * 8 * 4);
    }
    memory_s3.fails_from = 0;
    assert_false(save(0, "/a", 1, 4));
    assert_false(store_erase(&fleet.stores[0], &(struct cache_filter){"", "other"},
                             &(struct cache_erased){0}, &error));
    assert_int_equal(count_objects("pages/", "/"), 2 * 4);
}

static void an_upload_whose_head_may_yet_arrive_is_kept(void **state)
{
    (void)state;
    struct error error;
    begin(0);
    memory_s3.fails_from = memory_s3.requests + 6; /* the write of the head */
    assert_true(publish(0, 1, 1, 1));
    memory_s3.fails_from = 0;
    assert_false(store_sweep(&fleet.stores[0], &(int64_t){0}, &error));
    assert_int_equal(memory_s3.count, 4);
    assert_false(store_erase(&fleet.stores[0], &(struct cache_filter){"", "m"},
                             &(struct cache_erased){0}, &error));
    assert_int_equal(memory_s3.count, 1);
}

static size_t match(int32_t text, size_t tokens, size_t least)
{
    struct error error;
    struct store_match found;
    const struct store_prefix prefix = make_prefix(text, tokens);
    assert_false(store_match(&fleet.stores[1], &prefix, least, &found, &error));
    return found.token_count;
}

static void a_look_up_finds_the_longest_prefix_in_few_requests(void **state)
{
    (void)state;
    bool published[4096] = {false};
    begin(0);
    memory_s3.changed = NULL;
    for (int i = 0; i < 300; i++) {
        const size_t tokens = (size_t)rng_below(&memory_s3.rng, 4000) + SHARED_PAGES + 1;
        assert_false(publish(0, i % 10 ? 2 : 1, 0, tokens));
        published[tokens] |= i % 10 == 0;
    }
    for (size_t tokens = 1, longest = 0; tokens < 4096; tokens++) {
        longest = published[tokens] ? tokens : longest;
        memory_s3.requests = 0;
        assert_int_equal(match(1, tokens, 0), longest);
        assert_in_range(memory_s3.requests, 1, 12 * 13 / 2 + 1);
    }
    assert_int_equal(match(1, 4095, 4095), 0);
    assert_int_equal(match(0, 4095, 0), 0);
}

static void an_expired_prefix_goes_with_its_pages(void **state)
{
    (void)state;
    begin(0);
    fleet.stores[0].expiry_ms = ABANDONED_S * INT64_C(1500);
    assert_false(publish(0, 1, 7, 7));
    sweep_later();
    assert_false(publish(0, 1, 5, 5));
    assert_int_equal(match(1, 9, 0), 7);
    sweep_later();
    assert_int_equal(match(1, 9, 0), 5);
    assert_int_equal(count_objects("pages/", "/data."), 5);
    sweep_later();
    assert_int_equal(memory_s3.count, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pages_are_uploaded_once_and_go_with_their_last_head),
        cmocka_unit_test(a_delete_takes_what_failures_have_left),
        cmocka_unit_test(failed_uploads_do_not_pile_up_and_go_with_an_erasure),
        cmocka_unit_test(an_upload_whose_head_may_yet_arrive_is_kept),
        cmocka_unit_test(a_look_up_finds_the_longest_prefix_in_few_requests),
        cmocka_unit_test(an_expired_prefix_goes_with_its_pages),
        cmocka_unit_test(no_head_lacks_a_page_and_no_page_outlives_its_heads),
    };
    snprintf(fleet.folder, sizeof fleet.folder, "/dev/shm/recurd-sharing-XXXXXX");
    require(mkdtemp(fleet.folder), "no folder");
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    for (int32_t i = 0; i < DAEMONS; i++)
        store_close(&fleet.stores[i]);
    memory_s3_reset(0);
    remove_tree(fleet.folder);
    return failures;
}
