/* Users, tokens and tenants. Nothing here listens, or sends, beyond loopback. */
#include "server/net/access.h"
#include "tests/support/peer.h"
#include "tests/support/session.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define OWNER "b3duZXIgb3duZXIgb3duZQ=="
#define ALPHA "alpha-alpha-alpha-alpha"
#define BETA "beta-beta-beta-beta-beta"

static const char all_tokens[] =
    "\ufeff# keys\r\n" OWNER "\r\n\r\nalpha = " ALPHA "\r\nbeta: \"" BETA "\"\r\n";

static char token_path[] = "/tmp/recurd-test-XXXXXX";

static void write_tokens(const char *text)
{
    FILE *file = fopen(token_path, "w");
    assert_non_null(file);
    fputs(text, file);
    assert_int_equal(fclose(file), 0);
}

static int make_token_file(void **state)
{
    (void)state;
    return close(mkstemp(token_path));
}

static int remove_token_file(void **state)
{
    (void)state;
    return unlink(token_path);
}

static recurd_status connect_with(const struct daemon *daemon, const char *token,
                                  recurd_client **client)
{
    return recurd_connect(daemon->url, &RECURD_INIT(recurd_connect_options, .token = token),
                          client);
}

static struct session *start_with_tokens(const char *const *options)
{
    struct session *session = test_calloc(1, sizeof *session);
    write_tokens(all_tokens);
    daemon_start(&session->daemon, options);
    assert_ok(connect_with(&session->daemon, OWNER "\n", &session->client));
    return session;
}

static recurd_status greet(struct peer *peer, const char *token)
{
    return peer_ask(peer, COMMAND_HELLO, &(struct hello_request){PROTOCOL_VERSION, token});
}

static void test_a_missing_or_wrong_token_is_refused(void **state)
{
    (void)state;
    struct session *session = start_with_tokens(OPTIONS(ON_CPU, "--token-file", token_path));
    static const char *const wrong[] = {"alpha", "alpha-alpha-alpha-alph", ALPHA "a"};
    recurd_client *client = NULL;
    assert_fails(connect_with(&session->daemon, NULL, &client), RECURD_DENIED, "needs a token");
    for (size_t i = 0; i < COUNT(wrong); i++)
        assert_fails(connect_with(&session->daemon, wrong[i], &client), RECURD_DENIED,
                     "not one of");

    struct peer peer = peer_connect(session->daemon.url);
    assert_refused(&peer, peer_ask(&peer, COMMAND_INFO, NULL), RECURD_DENIED, "needs a token");
    assert_refused(&peer, greet(&peer, ""), RECURD_DENIED, "not one of");
    assert_refused(&peer, greet(&peer, ALPHA), RECURD_DENIED, "not one of");
    assert_int_equal(poll(&(struct pollfd){peer.fd, POLLRDHUP}, 1, 60000), 1);
    peer_close(&peer);
    assert_ok(recurd_ping(session->client));

    assert_non_null(process_await_line(&session->daemon.process, "wrong token"));
    assert_null(strstr(session->daemon.process.output, "alpha-alpha"));
    session_stop(session);
}

static void test_only_listed_tenants_may_attach(void **state)
{
    (void)state;
    struct session *session = start_with_tokens(
        OPTIONS(ON_CPU, "--token-file", token_path, "--attach-tenants", "x, beta"));
    const struct map_pool_request map = {.tether = 1};
    struct peer alpha = peer_connect(session->daemon.url);
    struct peer beta = peer_connect(session->daemon.url);
    assert_int_equal(greet(&alpha, ALPHA), RECURD_OK);
    assert_string_equal(((const struct hello_reply *)alpha.body)->tenant, "alpha");
    assert_refused(&alpha, greet(&alpha, BETA), RECURD_DENIED, "cannot change");
    assert_refused(&alpha, peer_ask(&alpha, COMMAND_MAP_POOL, &map), RECURD_DENIED,
                   "--attach-tenants");
    assert_int_equal(greet(&beta, BETA), RECURD_OK);
    assert_refused(&beta, peer_ask(&beta, COMMAND_MAP_POOL, &map), RECURD_NOT_FOUND, "tether");
    assert_refused(&beta, peer_ask(&beta, COMMAND_MAP_HOST, &(struct map_host_request){1}),
                   RECURD_UNSUPPORTED, "--token-file");
    peer_close(&alpha);
    peer_close(&beta);
    session_stop(session);
}

static void test_sighup_revokes_and_adds_tokens(void **state)
{
    (void)state;
    struct session *session = start_with_tokens(OPTIONS(ON_CPU, "--token-file", token_path));
    struct process *process = &session->daemon.process;
    recurd_client *alpha = NULL;
    assert_ok(connect_with(&session->daemon, ALPHA, &alpha));
    write_tokens("alpha = short\n");
    kill(process->pid, SIGHUP);
    assert_non_null(process_await_line(process, "line 1: a token has 16"));
    assert_ok(recurd_ping(alpha));

    write_tokens(OWNER "\nalpha " BETA);
    kill(process->pid, SIGHUP);
    assert_non_null(process_await_line(process, " again"));
    assert_int_equal(recurd_ping(alpha), RECURD_DENIED);
    assert_ok(recurd_ping(session->client));
    recurd_close(alpha);
    assert_ok(connect_with(&session->daemon, BETA, &alpha));
    recurd_close(alpha);
    session_stop(session);
}

static void test_a_wrong_token_file_is_refused_without_quoting_it(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"# none\n", "it has no token"},
        {"a = " ALPHA "\nb = " ALPHA, "line 2: an earlier line has the same token"},
        {"a/b = " ALPHA, "a tenant's name"},
        {"a = " ALPHA " " ALPHA, "without spaces"},
        {"alpha-alpha-left-empty=", "a token has 16"},
        {"a = '" ALPHA, "closing quote"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct tokens tokens = SLIST_HEAD_INITIALIZER(tokens);
        struct error error;
        write_tokens(cases[i][0]);
        assert_int_equal(tokens_load(&tokens, token_path, &error), RECURD_INVALID);
        assert_contains(error.message, cases[i][1]);
        assert_null(strstr(error.message, "alpha"));
    }
}

/* The guard alone, which opens no socket. The certificate is read only once the guard is passed. */
static void test_beyond_loopback_needs_a_token_and_tls_or_the_flag(void **state)
{
    (void)state;
    const struct {
        const char *url;
        struct options options;
        const char *refusal;
    } cases[] = {
        {"tcp://0.0.0.0:1", {0}, "needs --token-file, and tls://"},
        {"tcp://*:1", {.token_file = token_path}, "needs tls://"},
        {"tcp://:1", {0}, "not a loopback"},
        {"tls://[::]:1", {.tls_cert = "c"}, "needs --token-file;"},
        {"tls://0.0.0.0:1", {.token_file = token_path}, "needs --tls-cert"},
        {"tcp://127.0.0.1:1", {.tls_cert = "c"}, "would not be encrypted"},
        {"tcp://127.0.0.1:1", {.allow_users = "1"}, "need a Unix socket"},
        {"tls://0.0.0.0:1", {.token_file = token_path, .tls_cert = "c"}, "cannot use TLS: c: "},
        {"tcp://0.0.0.0:1", {.insecure = true}, NULL},
        {"tcp://127.0.0.2:1", {0}, NULL},
        {"tcp://[::1]:1", {0}, NULL},
    };
    write_tokens(all_tokens);
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct access_policy access;
        struct address address;
        struct error error;
        struct options options = cases[i].options;
        options.listen = cases[i].url;
        assert_int_equal(access_open(&access, &options, &address, &error),
                         cases[i].refusal ? RECURD_INVALID : RECURD_OK);
        if (cases[i].refusal)
            assert_contains(error.message, cases[i].refusal);
        access_close(&access);
    }
}

static struct peer connect_as(uid_t user, const struct daemon *daemon)
{
    assert_int_equal(seteuid(user), 0);
    const struct peer peer = peer_connect(daemon->url);
    assert_int_equal(seteuid(0), 0);
    return peer;
}

static void test_only_listed_users_get_in(void **state)
{
    (void)state;
    if (geteuid() != 0 || seteuid(60001) != 0 || seteuid(0) != 0)
        skip_because("needs root, to become another user");
    struct session *session =
        session_start(OPTIONS(ON_CPU, "--allow-users", "root,60001", "--attach-users", "60002"));
    assert_int_equal(chmod(session->daemon.folder, 0711), 0);
    const struct map_pool_request map = {.tether = 1};
    struct peer allowed = connect_as(60001, &session->daemon);
    struct peer trusted = connect_as(60002, &session->daemon);
    struct peer stranger = connect_as(60003, &session->daemon);
    assert_int_equal(peer_ask(&allowed, COMMAND_PING, NULL), RECURD_OK);
    assert_refused(&allowed, peer_ask(&allowed, COMMAND_MAP_POOL, &map), RECURD_DENIED,
                   "--attach-users");
    assert_refused(&trusted, peer_ask(&trusted, COMMAND_MAP_POOL, &map), RECURD_NOT_FOUND,
                   "tether");
    assert_int_equal(peer_ask(&stranger, COMMAND_PING, NULL), RECURD_DISCONNECTED);
    assert_non_null(process_await_line(&session->daemon.process, "turned away user 60003"));
    peer_close(&allowed);
    peer_close(&trusted);
    peer_close(&stranger);
    session_stop(session);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_missing_or_wrong_token_is_refused),
        cmocka_unit_test(test_only_listed_tenants_may_attach),
        cmocka_unit_test(test_sighup_revokes_and_adds_tokens),
        cmocka_unit_test(test_a_wrong_token_file_is_refused_without_quoting_it),
        cmocka_unit_test(test_beyond_loopback_needs_a_token_and_tls_or_the_flag),
        cmocka_unit_test(test_only_listed_users_get_in),
    };
    return cmocka_run_group_tests(tests, make_token_file, remove_token_file);
}
