/*
 * Pages and whole checkpoints, on the bare protocol: what a hit is, who may use a hold and how long
 * it lasts, and what is refused. Each test has a daemon with a state directory of its own.
 */
#include "protocol/base/limits.h"
#include "tests/support/peer.h"
#include "tests/support/session.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_TOKENS = 100,
    PAGE_TOKENS = 16,
    TOKEN_BYTES = 512,
    PAGE_BYTES = PAGE_TOKENS * TOKEN_BYTES
};

static const struct paging paging = {PAGE_TOKENS, TOKEN_BYTES, "kv"};
static const struct model_choice ranks[] = {{"rank 0"}, {"rank 1"}};

static struct {
    struct session *session;
    struct peer peer;
    char folder[32];
    int32_t ids[MOST_TOKENS];
    size_t slot_bytes;
    size_t state_offset;
} scene;

#define STORAGE OPTIONS("--state-dir", scene.folder, "--host-memory", "8M")
#define ASK(peer, command, ...) peer_ask(peer, command, &(__VA_ARGS__))

static int set_up(void **state)
{
    (void)state;
    strcpy(scene.folder, "/tmp/recurd-pages-XXXXXX");
    assert_non_null(mkdtemp(scene.folder));
    scene.session = session_start(STORAGE);
    scene.peer = peer_connect(scene.session->daemon.url);
    for (int32_t i = 0; i < MOST_TOKENS; i++)
        scene.ids[i] = i;
    const struct layer_definition layer = {"gated_delta_rule", 1, 1, 16, 16};
    for (size_t rank = 0; rank < 2; rank++)
        assert_ok(ASK(&scene.peer, COMMAND_DEFINE,
                      (struct model_definition){ranks[rank].model, .layers = {&layer, 1}}));
    assert_ok(ASK(&scene.peer, COMMAND_LAYOUT, (struct model_request){ranks[0].model}));
    const struct layout_reply *layout = scene.peer.body;
    scene.slot_bytes = (size_t)layout->bytes;
    scene.state_offset = (size_t)((const struct layer_offsets *)layout->layers.items)->state_offset;
    return 0;
}

static int tear_down(void **state)
{
    (void)state;
    peer_close(&scene.peer);
    session_stop(scene.session);
    return remove_tree(scene.folder);
}

static int64_t counter(const char *name)
{
    assert_ok(peer_ask(&scene.peer, COMMAND_STATS, NULL));
    const struct wire_list *counters = &((const struct stats_reply *)scene.peer.body)->counters;
    for (size_t i = 0; i < counters->count; i++)
        if (strcmp(counters->names[i], name) == 0)
            return ((const int64_t *)counters->items)[i];
    fail_msg("there is no counter %s", name);
    return 0;
}

/* Every byte of the state is `fill`, and every byte of token t is `fill` + t. */
static struct wire_bytes make_part(size_t tokens, size_t first, int fill)
{
    static char bytes[(MOST_TOKENS + 8) * TOKEN_BYTES];
    char *to = (char *)memset(bytes, fill, scene.slot_bytes) + scene.slot_bytes;
    for (size_t token = first * PAGE_TOKENS; token < tokens; token++, to += TOKEN_BYTES)
        memset(to, fill + (int)token, TOKEN_BYTES);
    return (struct wire_bytes){bytes, (size_t)(to - bytes)};
}

static struct offer_request offer_of(size_t rank, size_t tokens)
{
    return (struct offer_request){
        ranks[rank].model, .tokens = {scene.ids, tokens * sizeof(int32_t)}, .paging = paging};
}

static struct offer_reply offer(struct offer_request request)
{
    assert_ok(peer_ask(&scene.peer, COMMAND_OFFER, &request));
    return *(const struct offer_reply *)scene.peer.body;
}

/* Returns how many pages the daemon had. */
static int64_t put(struct offer_request request, int fill)
{
    const size_t tokens = request.tokens.length / sizeof(int32_t);
    const struct offer_reply offered = offer(request);
    const struct part_request part = {
        offered.hold, .state = true, .first = offered.present,
        .count = (int64_t)(tokens + PAGE_TOKENS - 1) / PAGE_TOKENS - offered.present,
        .payload.data = make_part(tokens, (size_t)offered.present, fill)};
    assert_ok(peer_ask(&scene.peer, COMMAND_PUT_PART, &part));
    assert_ok(ASK(&scene.peer, COMMAND_PUT, (struct put_request){offered.hold, "disk"}));
    assert_ok(ASK(&scene.peer, COMMAND_RELEASE, (struct release_request){offered.hold}));
    return offered.present;
}

static struct match_request match_of(size_t rank_count, bool holds)
{
    return (struct match_request){
        {ranks, rank_count}, {scene.ids, sizeof scene.ids}, .hold = holds};
}

static struct match_reply match(struct peer *peer, struct match_request request)
{
    assert_ok(peer_ask(peer, COMMAND_MATCH, &request));
    return *(const struct match_reply *)peer->body;
}

static void assert_part(struct match_reply hit, int32_t rank, size_t first, int fill)
{
    const struct wire_bytes wanted = make_part((size_t)hit.position, first, fill);
    const int64_t pages = (hit.position + PAGE_TOKENS - 1) / PAGE_TOKENS;
    assert_ok(
        ASK(&scene.peer, COMMAND_GET_PART,
            (struct part_request){hit.hold, rank, true, (int64_t)first, pages - (int64_t)first}));
    const struct wire_bytes got = ((const struct part_reply *)scene.peer.body)->payload.data;
    assert_int_equal(got.length, wanted.length);
    assert_memory_equal((const char *)got.data + scene.state_offset,
                        (const char *)wanted.data + scene.state_offset,
                        wanted.length - scene.state_offset);
}

static void restart(void)
{
    peer_close(&scene.peer);
    daemon_kill(&scene.session->daemon);
    daemon_restart(&scene.session->daemon, STORAGE);
    scene.peer = peer_connect(scene.session->daemon.url);
}

static void test_a_put_sends_only_new_pages_and_survives_a_kill(void **state)
{
    (void)state;
    assert_int_equal(put(offer_of(0, 40), 1), 0);
    assert_int_equal(put(offer_of(0, 70), 1), 2);
    assert_true(offer(offer_of(0, 70)).stored);
    assert_int_equal(counter("pages"), 3 + 3);
    restart();
    assert_int_equal(counter("pages"), 3 + 3);
    struct match_reply hit = match(&scene.peer, match_of(1, true));
    assert_int_equal(hit.position, 70);
    assert_string_equal(hit.tier, "disk");
    assert_string_equal(hit.paging.layout, "kv");
    assert_part(hit, 0, 2, 1);
    assert_part(hit, 0, 0, 1);
    assert_string_equal(match(&scene.peer, match_of(1, false)).tier, "host");
}

static void test_ranks_hit_together_or_not_at_all(void **state)
{
    (void)state;
    put(offer_of(0, 20), 1);
    put(offer_of(0, 50), 1);
    put(offer_of(0, 90), 1);
    assert_int_equal(match(&scene.peer, match_of(2, false)).position, 0);
    put(offer_of(1, 20), 2);
    put(offer_of(1, 70), 2);
    const struct match_reply hit = match(&scene.peer, match_of(2, true));
    assert_int_equal(hit.position, 20);
    assert_part(hit, 0, 0, 1);
    assert_part(hit, 1, 0, 2);
}

static void test_a_context_counts_from_its_start_on(void **state)
{
    (void)state;
    const struct context_range cat[] = {{40, 60, {"cat", 3}}, {0, 0, {"adapter", 7}}};
    const struct context_range dog[] = {{0, 0, {"adapter", 7}}, {40, 60, {"dog", 3}}};
    for (size_t tokens = 40; tokens <= 80; tokens += 10) {
        struct offer_request request = offer_of(0, tokens);
        request.context = (struct wire_list){cat, 2};
        put(request, 1);
    }
    restart();
    struct match_request request = match_of(1, false);
    assert_int_equal(match(&scene.peer, request).position, 0);
    request.context = (struct wire_list){cat, 2};
    assert_int_equal(match(&scene.peer, request).position, 80);
    request.salt = "other";
    assert_int_equal(match(&scene.peer, request).position, 0);
    request = (struct match_request){request.models, request.tokens, .context = {dog, 2}};
    assert_int_equal(match(&scene.peer, request).position, 40);

    struct offer_request other = offer_of(0, 80);
    assert_int_equal(offer(other).present, 0);
    other.context = request.context;
    assert_int_equal(offer(other).present, 2);
    other.paging.layout = "vk";
    assert_int_equal(offer(other).present, 0);
    request.paging = other.paging;
    assert_int_equal(match(&scene.peer, request).position, 0);
}

static bool holds_nothing(struct session *session)
{
    (void)session;
    return counter("holds") + counter("promised_bytes") == 0;
}

static void test_a_hold_serves_other_connections_and_ends_with_its_own(void **state)
{
    (void)state;
    put(offer_of(0, 40), 1);
    struct peer scheduler = peer_connect(scene.session->daemon.url);
    const struct match_reply hit = match(&scheduler, match_of(1, true));
    assert_part(hit, 0, 0, 1);
    assert_true(counter("promised_bytes") >= 40L * TOKEN_BYTES);
    peer_close(&scheduler);
    session_await(scene.session, holds_nothing, "the end of the hold");
    assert_refused(&scene.peer, ASK(&scene.peer, COMMAND_GET_PART, (struct part_request){hit.hold}),
                   RECURD_NOT_FOUND, "no such hold");
}

static void test_pages_without_their_state_are_no_hit_and_go_with_their_offer(void **state)
{
    (void)state;
    static const char pages[2 * PAGE_BYTES];
    struct peer *peer = &scene.peer;
    const uint64_t hold = offer(offer_of(0, 2UL * PAGE_TOKENS)).hold;
    assert_refused(peer, ASK(peer, COMMAND_PUT, (struct put_request){hold}), RECURD_INVALID,
                   "page 0 of 2 has not been put");
    assert_ok(ASK(peer, COMMAND_PUT_PART,
                  (struct part_request){hold, .count = 2, .payload.data = {pages, sizeof pages}}));
    assert_refused(peer, ASK(peer, COMMAND_PUT, (struct put_request){hold}), RECURD_INVALID,
                   "the state has not been put");
    assert_int_equal(match(peer, match_of(1, false)).position, 0);
    assert_int_equal(counter("pages"), 2);
    assert_ok(ASK(peer, COMMAND_RELEASE, (struct release_request){hold}));
    assert_int_equal(counter("pages") + counter("host_used_bytes"), 0);
}

static int damage_first_page(const char *path, const struct stat *status, int kind,
                             struct FTW *place)
{
    (void)kind;
    (void)place;
    FILE *file = strstr(path, ".page.") && status->st_size > PAGE_BYTES ? fopen(path, "r+") : NULL;
    if (!file)
        return 0;
    fseek(file, 5000, SEEK_SET);
    fputc(0x7f, file);
    fclose(file);
    return 1;
}

static void test_a_damaged_page_makes_misses_and_can_be_put_again(void **state)
{
    (void)state;
    put(offer_of(0, 18), 1);
    put(offer_of(0, 20), 1);
    assert_int_equal(nftw(scene.folder, damage_first_page, 4, 0), 1);
    restart();
    const uint64_t hold = match(&scene.peer, match_of(1, true)).hold;
    assert_refused(&scene.peer,
                   ASK(&scene.peer, COMMAND_GET_PART, (struct part_request){hold, .count = 2}),
                   RECURD_DAMAGED, "set aside");
    assert_int_equal(match(&scene.peer, match_of(1, false)).position, 0);
    assert_int_equal(put(offer_of(0, 20), 1), 0);
    restart();
    assert_part(match(&scene.peer, match_of(1, true)), 0, 0, 1);
}

static void test_malformed_requests_are_refused(void **state)
{
    (void)state;
    struct peer *peer = &scene.peer;
    put(offer_of(0, 40), 1);
    const uint64_t hit = match(peer, match_of(1, true)).hold;
    const uint64_t offered = offer(offer_of(0, 90)).hold;
    const struct {
        enum command command;
        struct part_request part;
        const char *cause;
    } parts[] = {
        {COMMAND_GET_PART, {hit, .first = 2, .count = 2}, "the checkpoint has 3"},
        {COMMAND_GET_PART, {hit, .first = INT64_MAX, .count = INT64_MAX}, "the checkpoint has 3"},
        {COMMAND_GET_PART, {hit, .rank = 1}, "the hold has 1"},
        {COMMAND_GET_PART, {offered}, "an offer"},
        {COMMAND_PUT_PART, {hit}, "takes no parts"},
        {COMMAND_PUT_PART, {offered, .count = 1, .payload.data = {"x", 1}}, "the payload has 1"},
    };
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
        assert_refused(peer, peer_ask(peer, parts[i].command, &parts[i].part), RECURD_INVALID,
                       parts[i].cause);

    struct offer_request request = offer_of(0, 90);
    request.paging.token_bytes = INT64_MAX;
    assert_refused(peer, peer_ask(peer, COMMAND_OFFER, &request), RECURD_INVALID, "a page cannot");
    request.paging.token_bytes = INT64_C(1) << 36;
    assert_refused(peer, peer_ask(peer, COMMAND_OFFER, &request), RECURD_FULL, "is full");
    request.paging = paging;
    request.context = (struct wire_list){&(struct context_range){5, 5, {"x", 1}}, 1};
    assert_refused(peer, peer_ask(peer, COMMAND_OFFER, &request), RECURD_INVALID,
                   "range 0 of the context: it starts at 5, but ends at 5");
    assert_int_equal(counter("holds"), 2);
}

static void test_offers_are_limited_and_an_undefined_model_takes_its_pages(void **state)
{
    (void)state;
    struct peer *peer = &scene.peer;
    struct offer_request request = offer_of(0, 40);
    put(request, 1);
    const uint64_t first = offer(request).hold;
    for (int i = 1; i < LIMIT_HOLDS; i++)
        offer(request);
    assert_refused(peer, peer_ask(peer, COMMAND_OFFER, &request), RECURD_FULL, "4096 holds");

    const struct layer_definition wider = {"gated_delta_rule", 1, 1, 16, 32};
    assert_ok(ASK(peer, COMMAND_UNDEFINE, (struct model_request){ranks[0].model}));
    assert_ok(ASK(peer, COMMAND_DEFINE,
                  (struct model_definition){ranks[0].model, .layers = {&wider, 1}}));
    assert_refused(peer, ASK(peer, COMMAND_PUT, (struct put_request){first}), RECURD_NOT_FOUND,
                   "undefined");
    assert_ok(ASK(peer, COMMAND_RELEASE, (struct release_request){first}));
    assert_int_equal(offer(request).present, 0);
}

#define in_scene(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        in_scene(test_a_put_sends_only_new_pages_and_survives_a_kill),
        in_scene(test_ranks_hit_together_or_not_at_all),
        in_scene(test_a_context_counts_from_its_start_on),
        in_scene(test_a_hold_serves_other_connections_and_ends_with_its_own),
        in_scene(test_pages_without_their_state_are_no_hit_and_go_with_their_offer),
        in_scene(test_a_damaged_page_makes_misses_and_can_be_put_again),
        in_scene(test_malformed_requests_are_refused),
        in_scene(test_offers_are_limited_and_an_undefined_model_takes_its_pages),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
