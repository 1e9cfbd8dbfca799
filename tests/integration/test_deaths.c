/*
 * Callers that are killed, and a daemon that is. A victim is this program again, started with a
 * role, the daemon's address and a sequence's id.
 */
#include "tests/support/route.h"
#include "tests/support/session.h"

#include <dirent.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    KILLS = 100,
    MOST_AT_ONCE = 10, /* on a GPU, where each takes long to start */
    TOKENS = 300,
    ROUTE_BYTES = 1 << 20,
    MILESTONES = 24 /* a victim announces this many, and is killed soon after one */
};

static const struct op_shape *const shape = &session_small_shape;
static const struct span whole = {0, TOKENS};

static void announce(void)
{
    static int passed;
    if (passed < MILESTONES)
        dprintf(STDOUT_FILENO, "milestone %d.\n", passed++);
}

/* A caller's whole life, from connecting to closing. */
static void live_once(enum route_kind kind, const char *url, const char *id,
                      const struct chunk *chunk)
{
    recurd_client *client = NULL;
    recurd_sequence *sequence = NULL;
    announce();
    assert_ok(recurd_connect(url, NULL, &client));
    recurd_model *model = session_define_deterministic(client, shape, 1);
    assert_ok(recurd_open(model, id, 0, &sequence));
    announce();
    struct route route = route_open(kind, client, model, ROUTE_BYTES);
    for (int i = 0; i < 40; i++) {
        struct chunk_call call;
        if (i % 8 == 0)
            announce();
        chunk_prepare(&call, chunk, sequence, i % 2 ? whole : (struct span){i, 1});
        assert_ok(route_advance(&route, &call));
    }
    announce();
    route_close(&route);
    recurd_sequence_release(sequence);
    recurd_model_release(model);
    recurd_close(client);
}

/* Leases a sequence and stays. Its role may have it fork first, or close all its sockets. */
static void linger(const char *role, const char *url, const char *id)
{
    recurd_client *client = NULL;
    recurd_sequence *sequence = NULL;
    recurd_attachment *attachment = NULL;
    int32_t slot = -1;
    assert_ok(recurd_connect(url, NULL, &client));
    recurd_model *model = session_define(client, shape, 2);
    assert_ok(recurd_open(model, id, 0, &sequence));
    assert_ok(recurd_attach(model, NULL, &attachment));
    assert_ok(recurd_lease(attachment, sequence, &slot));
    const pid_t child = strcmp(role, "forks") == 0 ? fork() : -1;
    if (child == 0) {
        close(STDOUT_FILENO);
        close(STDERR_FILENO);
        alarm(30);
        pause();
    }
    dprintf(STDOUT_FILENO, "child %d\n", child);
    for (int fd = 3; strcmp(role, "hangs-up") == 0 && fd < 256; fd++)
        shutdown(fd, SHUT_RDWR);
    announce();
    pause();
}

static int be_a_victim(const char *role, const char *url, const char *id)
{
    setenv("CMOCKA_TEST_ABORT", "1", 1); /* or a failure outside a test would not say why */
    setenv("RECURD_CPU_THREADS", "1", 1);
    struct chunk chunk = chunk_usual(shape, RECURD_BF16, TOKENS, 1);
    for (enum route_kind kind = 0; kind < ROUTE_KIND_COUNT; kind++)
        while (strcmp(role, route_name(kind)) == 0)
            live_once(kind, url, id, &chunk);
    linger(role, url, id);
    return EXIT_FAILURE;
}

static void start_victim(struct process *victim, struct session *session, const char *role,
                         const char *id)
{
    process_start(victim, OPTIONS("test_deaths", role, session->daemon.url, id));
}

static void await_milestone(struct process *victim, long milestone)
{
    char line[32];
    snprintf(line, sizeof line, "milestone %ld.", milestone);
    if (!process_await_line(victim, line))
        fail_msg("a victim ended by itself:\n%s", victim->output);
}

static void reap(struct process *victim)
{
    if (process_wait(victim) != 128 + SIGKILL)
        fail_msg("a victim failed before it was killed:\n%s", victim->output);
}

/* What the daemon holds, by its own account and by the system's. */
struct holdings {
    recurd_daemon_info info;
    int descriptors;
    int shared_mappings;
};

static struct holdings usual; /* with no victim around */

static struct holdings take_stock(struct session *session)
{
    struct holdings holdings = {.info = session_info(session)};
    char text[512];
    snprintf(text, sizeof text, "/proc/%d/fd", session->daemon.process.pid);
    DIR *folder = opendir(text);
    assert_non_null(folder);
    while (folder && readdir(folder))
        holdings.descriptors++;
    if (folder)
        closedir(folder);
    snprintf(text, sizeof text, "/proc/%d/maps", session->daemon.process.pid);
    FILE *maps = fopen(text, "r");
    assert_non_null(maps);
    while (maps && fgets(text, sizeof text, maps))
        holdings.shared_mappings += strstr(text, "memfd:recurd") != NULL;
    if (maps)
        fclose(maps);
    return holdings;
}

static bool victims_are_forgotten(struct session *session)
{
    const recurd_daemon_info info = session_info(session);
    return info.connections == 1 && info.leases == 0 && info.buffers == usual.info.buffers &&
           info.host_buffer_bytes == usual.info.host_buffer_bytes &&
           info.device_buffer_bytes == usual.info.device_buffer_bytes;
}

static bool nothing_has_leaked(struct session *session)
{
    const struct holdings now = take_stock(session);
    return now.descriptors <= usual.descriptors && now.shared_mappings <= usual.shared_mappings &&
           now.info.free_bytes == usual.info.free_bytes;
}

/* Goes round the paths while victims come and go, and must get the same bits every time. */
struct bystander {
    struct route routes[ROUTE_KIND_COUNT];
    recurd_sequence *sequence;
    recurd_sequence *twin;
    struct chunk chunk;
    char *outputs;
    size_t turns;
};

static void take_a_turn(struct bystander *bystander)
{
    struct chunk_call call;
    const size_t bytes = tensor_bytes(&bystander->chunk.call.output);
    memset(bystander->chunk.output, 0xff, bytes);
    chunk_prepare(&call, &bystander->chunk, bystander->sequence, whole);
    assert_ok(route_advance(&bystander->routes[bystander->turns++ % ROUTE_KIND_COUNT], &call));
    memcpy(bystander->outputs, bystander->chunk.output, bytes);
    assert_ok(chunk_advance(&bystander->chunk, bystander->twin, whole));
    assert_memory_equal(bystander->outputs, bystander->chunk.output, bytes);
}

/* A victim's sequence is whole at the end of some call, or else is known to be lost. */
static bool check_remains(struct session *session, recurd_sequence *sequence, bool attached)
{
    const recurd_sequence_info info = session_listed(session, recurd_sequence_id(sequence));
    assert_false(info.poisoned || info.leased || (info.lost && !attached));
    if (!info.lost)
        assert_in_range(session_position(sequence, 0) % (TOKENS + 1), 0, 1);
    assert_ok(recurd_refresh(sequence));
    session_clear(sequence, shape, 0);
    return info.lost;
}

/* Returns how many sequences were lost. */
static int kill_some(struct session *session, struct bystander *bystander,
                     recurd_sequence **sequences, int count, const enum route_kind kinds[2])
{
    static struct process victims[MOST_AT_ONCE];
    static unsigned short seed[3] = {1, 2, 3};
    for (int i = 0; i < count; i++)
        start_victim(&victims[i], session, route_name(kinds[i % 2]),
                     recurd_sequence_id(sequences[i]));
    for (int i = 0; i < count; i++) {
        await_milestone(&victims[i], nrand48(seed) % (count > 4 ? MILESTONES / 6 : MILESTONES));
        for (long pings = nrand48(seed) % 8; pings > 0; pings--)
            assert_ok(recurd_ping(session->client));
        kill(victims[i].pid, SIGKILL);
        if (i % 4 == 0)
            take_a_turn(bystander);
    }
    int lost = 0;
    for (int i = 0; i < count; i++)
        reap(&victims[i]);
    session_await(session, victims_are_forgotten, "the victims' leases and buffers to go");
    for (int i = 0; i < count; i++)
        lost += check_remains(session, sequences[i], kinds[0] == ROUTE_ATTACHED);
    return lost;
}

static void test_killed_callers_leak_nothing_and_disturb_nobody(void **state)
{
    static const enum route_kind paths[][2] = {{ROUTE_INLINE, ROUTE_INLINE},
                                               {ROUTE_DEVICE_BUFFER, ROUTE_HOST_BUFFER},
                                               {ROUTE_ATTACHED, ROUTE_ATTACHED}};
    struct session *session = *state;
    const int at_once = session_on_gpu(session) ? MOST_AT_ONCE : 4;
    recurd_model *model = session_define_deterministic(session->client, shape, 1);
    recurd_sequence *sequences[MOST_AT_ONCE];
    for (size_t i = 0; i < COUNT(sequences); i++)
        sequences[i] = session_open_in(session, model, NULL);
    struct bystander bystander = {.sequence = session_open_in(session, model, NULL),
                                  .twin = session_open_in(session, model, NULL),
                                  .chunk = chunk_usual(shape, RECURD_BF16, TOKENS, 2)};
    bystander.outputs = malloc(tensor_bytes(&bystander.chunk.call.output));
    for (enum route_kind kind = 0; kind < ROUTE_KIND_COUNT; kind++) {
        bystander.routes[kind] = route_open(kind, session->client, model, ROUTE_BYTES);
        take_a_turn(&bystander);
    }
    usual = take_stock(session);

    for (size_t path = 0; path < COUNT(paths); path++) {
        int lost = 0;
        for (int killed = 0; killed < KILLS; killed += at_once)
            lost += kill_some(session, &bystander, sequences, at_once, paths[path]);
        print_message("%s: %d lost; %d descriptors, and %d before\n", route_name(paths[path][0]),
                      lost, take_stock(session).descriptors, usual.descriptors);
        session_await(session, nothing_has_leaked, "descriptors and memory to be as before");
        assert_int_equal(lost > 0, paths[path][0] == ROUTE_ATTACHED);
    }
    session_assert_same_state(bystander.sequence, bystander.twin, shape);
    for (enum route_kind kind = 0; kind < ROUTE_KIND_COUNT; kind++)
        route_close(&bystander.routes[kind]);
    free(bystander.outputs);
    chunk_free(&bystander.chunk);
    recurd_model_release(model);
}

static bool no_lease_is_left(struct session *session)
{
    return session_info(session).leases == 0;
}

static bool is_alone(struct session *session)
{
    return session_info(session).connections == 1;
}

static void test_a_dead_holders_sequence_is_lost_until_its_states_are_set(void **state)
{
    struct session *session = *state;
    static struct process holder;
    start_victim(&holder, session, "stays", "orphan");
    await_milestone(&holder, 0);
    recurd_sequence *sequence = session_open(session, shape, 2, "orphan");
    kill(holder.pid, SIGKILL);
    reap(&holder);
    session_await(session, no_lease_is_left, "the lease to end");

    struct chunk chunk = chunk_usual(shape, RECURD_F32, 3, 3);
    const struct span span = {0, 3};
    float values[2 * 32 * 16];
    assert_true(session_listed(session, "orphan").lost);
    assert_fails(recurd_get_state(sequence, 1, 0, values, COUNT(values)), RECURD_LOST, "is lost");
    assert_fails(chunk_advance(&chunk, sequence, span), RECURD_LOST, "state of layer 0");
    session_clear(sequence, shape, 0);
    assert_fails(chunk_advance(&chunk, sequence, span), RECURD_LOST, "state of layer 1");
    session_clear(sequence, shape, 1);
    assert_ok(chunk_advance(&chunk, sequence, span));
    chunk_verify(&chunk, span, sequence, 0);
    chunk_free(&chunk);
}

static bool has_pidfds(void)
{
    const int pidfd = (int)syscall(SYS_pidfd_open, getpid(), 0);
    return pidfd >= 0 && close(pidfd) == 0;
}

static void test_a_lease_lasts_as_long_as_its_process_not_its_socket(void **state)
{
    (void)state;
    if (!has_pidfds())
        skip_because("needs a kernel with pidfds");
    struct session *session = session_start(OPTIONS(ON_CPU));
    static struct process holder;
    start_victim(&holder, session, "hangs-up", "a");
    await_milestone(&holder, 0);
    session_await(session, is_alone, "the holder's connection to close");
    assert_fails(recurd_delete(session->client, "a"), RECURD_LEASED, "leased");
    kill(holder.pid, SIGKILL);
    reap(&holder);
    session_await(session, no_lease_is_left, "the lease to end with its process");

    start_victim(&holder, session, "forks", "b");
    await_milestone(&holder, 0);
    const pid_t child = (pid_t)strtol(strstr(holder.output, "child ") + strlen("child "), NULL, 10);
    kill(holder.pid, SIGKILL);
    reap(&holder);
    session_await(session, no_lease_is_left, "the lease to end though a child has its socket");
    assert_true(child > 0);
    kill(child, SIGKILL);
    session_stop(session);
}

static void test_callers_of_a_killed_daemon_get_errors(void **state)
{
    (void)state;
    struct session *session = session_start(NULL);
    recurd_model *model = session_define(session->client, shape, 1);
    struct chunk chunk = chunk_usual(shape, RECURD_BF16, TOKENS, 4);
    struct route routes[ROUTE_KIND_COUNT];
    struct chunk_call calls[ROUTE_KIND_COUNT];
    recurd_call *in_flight[ROUTE_ATTACHED];
    for (enum route_kind kind = 0; kind < ROUTE_KIND_COUNT; kind++) {
        routes[kind] = route_open(kind, session->client, model, ROUTE_BYTES);
        chunk_prepare(&calls[kind], &chunk, session_open_in(session, model, NULL), whole);
        route_stage(&routes[kind], &calls[kind]);
    }
    struct route *attached = &routes[ROUTE_ATTACHED];
    int32_t steering[] = {0, TOKENS, -1};
    assert_ok(recurd_lease(attached->attachment, calls[ROUTE_ATTACHED].sequence, &steering[2]));
    daemon_freeze(&session->daemon);
    for (enum route_kind kind = 0; kind < ROUTE_ATTACHED; kind++)
        assert_ok(recurd_submit(&calls[kind].args, &in_flight[kind]));
    daemon_kill(&session->daemon);

    for (enum route_kind kind = 0; kind < ROUTE_ATTACHED; kind++) {
        assert_fails(recurd_wait(in_flight[kind]), RECURD_DISCONNECTED, "the outcome is unknown");
        assert_fails(recurd_advance(&calls[kind].args), RECURD_UNAVAILABLE, "is recurd running?");
        route_sync(&routes[kind]);
    }
    recurd_launch_args args = route_launch_args(attached, &calls[ROUTE_ATTACHED].args);
    args.cu_seqlens = route_put(attached, steering, sizeof steering);
    args.slots = args.cu_seqlens + 2;
    assert_ok(recurd_launch(attached->attachment, &args)); /* the pool is still mapped */
    route_sync(attached);

    daemon_restart(&session->daemon, OPTIONS(ON_CPU));
    recurd_model_release(session_define(session->client, shape, 1));
    assert_fails(recurd_advance(&calls[ROUTE_HOST_BUFFER].args), RECURD_NOT_FOUND, "tether");
    assert_fails(
        recurd_end_lease(attached->attachment, calls[ROUTE_ATTACHED].sequence, args.stream),
        RECURD_UNAVAILABLE, "has stopped");
    assert_fails(recurd_detach(attached->attachment, args.stream), RECURD_UNAVAILABLE,
                 "has stopped");
    attached->attachment = NULL;
    struct route fresh = route_open(ROUTE_HOST_BUFFER, session->client, model, ROUTE_BYTES);
    chunk_prepare(calls, &chunk, session_open_in(session, model, NULL), whole);
    assert_ok(route_advance(&fresh, calls));
    route_close(&fresh);
    for (enum route_kind kind = 0; kind < ROUTE_KIND_COUNT; kind++)
        route_close(&routes[kind]);
    chunk_free(&chunk);
    recurd_model_release(model);
    session_stop(session);
}

int main(int argc, char **argv)
{
    if (argc == 4)
        return be_a_victim(argv[1], argv[2], argv[3]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_killed_callers_leak_nothing_and_disturb_nobody),
        cmocka_unit_test(test_a_dead_holders_sequence_is_lost_until_its_states_are_set),
        cmocka_unit_test(test_a_lease_lasts_as_long_as_its_process_not_its_socket),
        cmocka_unit_test(test_callers_of_a_killed_daemon_get_errors),
    };
    return cmocka_run_group_tests(tests, session_set_up, session_tear_down);
}
