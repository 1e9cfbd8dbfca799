/* Starting, listening, idling and stopping. */
#include "tests/support/peer.h"
#include "tests/support/session.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

struct path {
    char text[160];
};

static struct path path_in(const char *folder, const char *name)
{
    struct path path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

static mode_t mode_of(struct path path)
{
    struct stat status;
    assert_int_equal(lstat(path.text, &status), 0);
    return status.st_mode;
}

static void assert_exits(const char *const *arguments, int status, const char *text)
{
    static struct process process;
    process_start(&process, arguments);
    assert_int_equal(process_wait(&process), status);
    assert_contains(process.output, text);
}

static void test_help_version_and_mistakes(void **state)
{
    const struct path socket = path_in(((struct session *)*state)->daemon.folder, "unused");
    assert_exits(OPTIONS("recurd", "--help"), 0, "--device-memory SIZE");
    assert_exits(OPTIONS("recurd", "--version"), 0, recurd_version());
    assert_exits(OPTIONS("recurd", "--lisen", "x"), 2, "no option \"--lisen\"");
    assert_exits(OPTIONS("recurd", "--listen", socket.text, "--device", "tpu"), 1, "tpu");
    assert_exits(OPTIONS("recurd", "--listen", socket.text, ON_CPU, "--device-memory", "8"), 1,
                 "8 B is too little");
}

static void test_the_socket_is_private_and_has_one_owner(void **state)
{
    struct session *session = *state;
    assert_int_equal(mode_of(path_in(session->daemon.folder, "socket")), S_IFSOCK | 0600);
    assert_exits(OPTIONS("recurd", ON_CPU, "--listen", session->daemon.url), 1,
                 "another recurd is listening");
    struct peer peer = peer_connect(session->daemon.url);
    assert_int_equal(peer_ask(&peer, COMMAND_PING, NULL), RECURD_OK);
    peer_close(&peer);
}

static void test_a_file_at_the_sockets_path_is_left_alone(void **state)
{
    const struct path path = path_in(((struct session *)*state)->daemon.folder, "notes");
    FILE *file = fopen(path.text, "w");
    assert_non_null(file);
    fclose(file);
    assert_exits(OPTIONS("recurd", ON_CPU, "--listen", path.text), 1, "not a socket");
    assert_true(S_ISREG(mode_of(path)));
    unlink(path.text);
}

static void test_the_default_address_is_in_a_private_folder(void **state)
{
    static struct process process;
    const char *folder = ((struct session *)*state)->daemon.folder;
    const struct path private = path_in(folder, "recurd");
    setenv("XDG_RUNTIME_DIR", folder, 1);
    unsetenv("RECURD_URL");
    process_start(&process, OPTIONS("recurd", ON_CPU));
    assert_non_null(process_await_line(&process, private.text));
    assert_int_equal(mode_of(private), S_IFDIR | 0700);
    recurd_client *client = NULL;
    assert_ok(recurd_connect(NULL, NULL, &client));
    recurd_close(client);
    kill(process.pid, SIGINT);
    assert_int_equal(process_wait(&process), 0);

    chmod(private.text, 0777);
    assert_exits(OPTIONS("recurd", ON_CPU), 1, "only this user can write");
    assert_fails(recurd_connect(NULL, NULL, &client), RECURD_UNAVAILABLE,
                 "only this user can write");
    assert_int_equal(rmdir(private.text), 0); /* so neither the socket nor its lock was left */
}

static void test_tcp_carries_the_same(void **state)
{
    (void)state;
    struct session *session = session_start(OPTIONS(ON_CPU, "--listen", "tcp://127.0.0.1:0"));
    struct chunk chunk = chunk_usual(&session_small_shape, RECURD_F16, 3000, 1);
    recurd_sequence *sequence = session_open(session, &session_small_shape, 1, NULL);
    assert_ok(chunk_advance(&chunk, sequence, (struct span){0, 2999}));
    assert_ok(chunk_advance(&chunk, sequence, (struct span){2999, 1}));
    chunk_verify(&chunk, (struct span){0, 3000}, sequence, 0);
    assert_contains(session->daemon.process.output, "every user of this host can read");
    assert_exits(OPTIONS("recurd", ON_CPU, "--listen", session->daemon.url), 1, "Address in use");
    chunk_free(&chunk);
    session_stop(session);
}

static double cpu_seconds(pid_t pid)
{
    clockid_t clock = 0;
    struct timespec used = {0};
    assert_int_equal(clock_getcpuclockid(pid, &clock), 0);
    assert_int_equal(clock_gettime(clock, &used), 0);
    return (double)used.tv_sec + (double)used.tv_nsec / 1e9;
}

static void test_an_idle_daemon_sleeps(void **state)
{
    struct session *session = *state;
    struct chunk chunk = chunk_usual(&session_small_shape, RECURD_BF16, 3000, 2);
    recurd_sequence *sequence = session_open(session, &session_small_shape, 1, NULL);
    assert_ok(chunk_advance(&chunk, sequence, (struct span){0, 2999}));
    assert_ok(chunk_advance(&chunk, sequence, (struct span){2999, 1}));

    /* The second is the measurement. Threads may still be winding down in the first tries. */
    double share = 1;
    for (int tries = 0; tries < 3 && share >= 0.01; tries++) {
        const double before = cpu_seconds(session->daemon.process.pid);
        poll(NULL, 0, 1000);
        share = cpu_seconds(session->daemon.process.pid) - before;
    }
    assert_true(share < 0.01);
    chunk_free(&chunk);
}

static void test_sigterm_finishes_what_was_accepted(void **state)
{
    (void)state;
    const struct op_shape shape = {OP_GATED_DELTA_RULE, 1, 4, 128, 128};
    const struct span all = {0, 8000};
    struct session *session = session_start(NULL);
    struct chunk chunk = chunk_usual(&shape, RECURD_BF16, all.count, 3);
    struct chunk_call arguments;
    recurd_call *call = NULL;
    chunk_prepare(&arguments, &chunk, session_open(session, &shape, 1, NULL), all);
    assert_ok(recurd_submit(&arguments.args, &call));
    assert_ok(recurd_ping(session->client)); /* a caller's requests are accepted in order */

    kill(session->daemon.process.pid, SIGTERM);
    assert_non_null(process_await_line(&session->daemon.process, "stopping"));
    const recurd_status late = recurd_ping(session->client);
    assert_true(late == RECURD_UNAVAILABLE || late == RECURD_DISCONNECTED);
    assert_ok(recurd_wait(call));
    assert_int_equal(process_wait(&session->daemon.process), 0);
    assert_int_equal(rmdir(session->daemon.folder), 0);

    struct accuracy of_outputs;
    struct accuracy of_state;
    chunk_compare(&chunk, all, NULL, &of_outputs, &of_state);
    assert_true(accuracy_within(&of_outputs, accuracy_bounds(RECURD_BF16, false).output));
    chunk_free(&chunk);
    session_stop(session);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_help_version_and_mistakes),
        cmocka_unit_test(test_the_socket_is_private_and_has_one_owner),
        cmocka_unit_test(test_a_file_at_the_sockets_path_is_left_alone),
        cmocka_unit_test(test_the_default_address_is_in_a_private_folder),
        cmocka_unit_test(test_tcp_carries_the_same),
        cmocka_unit_test(test_an_idle_daemon_sleeps),
        cmocka_unit_test(test_sigterm_finishes_what_was_accepted),
    };
    return cmocka_run_group_tests(tests, session_set_up, session_tear_down);
}
