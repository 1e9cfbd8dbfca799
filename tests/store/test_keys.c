/*
 * Where the S3 client gets its keys. Every source that is asked is a scripted server on loopback,
 * named in the environment. Other addresses are only parsed, by functions that send nothing.
 */
#include "cache/remote/s3/keys.h"
#include "tests/store/script.h"
#include "tests/support/testing.h"

#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

struct text {
    char text[512];
};

static struct script script;
static struct http *http;
static struct s3_keyring *ring;
static struct s3_keys keys;
static struct error error;
static int file;

static int set_up(void **state)
{
    (void)state;
    clearenv();
    setenv("HOME", "/nonexistent", 1);
    file = memfd_create("secret", MFD_CLOEXEC);
    return http_open(NULL, &http, &error);
}

static int tear_down(void **state)
{
    (void)state;
    http_close(http);
    return close(file);
}

/* Writes the test's one file, and names it in a variable. */
static void put_file(const char *variable, const char *text)
{
    char path[64];
    assert_int_equal(ftruncate(file, 0), 0);
    assert_int_equal(pwrite(file, text, strlen(text), 0), strlen(text));
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    setenv(variable, path, 1);
}

static recurd_status open_ring(void)
{
    struct s3_address address;
    assert_false(s3_address_parse("s3://b", "http://127.0.0.1:1", NULL, &address, &error));
    return s3_keyring_open(&address, http, &ring, &error);
}

static recurd_status find_keys(void)
{
    if (open_ring())
        return error.status;
    const recurd_status status = s3_keyring_get(ring, &keys, &error);
    s3_keyring_close(ring);
    return status;
}

static void await_keys(const char *id)
{
    for (int i = 0; s3_keyring_get(ring, &keys, &error) || strcmp(keys.id, id) != 0; i++) {
        assert_in_range(i, 0, 6000);
        poll(NULL, 0, 10);
    }
}

static void end(size_t requests)
{
    s3_keyring_close(ring);
    script_stop(&script);
    assert_int_equal(script.asked_count, requests);
}

static struct text time_text(time_t when)
{
    struct text out;
    strftime(out.text, sizeof out.text, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&when, &(struct tm){0}));
    return out;
}

static struct text sts_answer(const char *id, time_t expiry)
{
    struct text out;
    snprintf(out.text, sizeof out.text,
             "<AssumeRoleWithWebIdentityResponse xmlns=\"x\"><AssumeRoleWithWebIdentityResult>"
             "<Credentials><AccessKeyId>%s</AccessKeyId><SecretAccessKey>s</SecretAccessKey>"
             "<SessionToken>\n t\n</SessionToken><Expiration>%.32s</Expiration></Credentials>"
             "</AssumeRoleWithWebIdentityResult></AssumeRoleWithWebIdentityResponse>",
             id, time_text(expiry).text);
    return out;
}

static struct text container_answer(const char *id, time_t expiry)
{
    struct text out;
    snprintf(out.text, sizeof out.text,
             "{\"AccessKeyId\": \"%s\", \"SecretAccessKey\": \"s\", \"Token\": \"t\", "
             "\"Expiration\": \"%.32s\"}",
             id, time_text(expiry).text);
    return out;
}

static void begin_web_identity(const struct script_step *steps, size_t count)
{
    script_start(&script, steps, count);
    setenv("AWS_ENDPOINT_URL_STS", script.url, 1);
    setenv("AWS_ROLE_ARN", "arn:aws:iam::1:role/r", 1);
    put_file("AWS_WEB_IDENTITY_TOKEN_FILE", "one+&\n");
    assert_int_equal(open_ring(), RECURD_OK);
}

static void begin_container(const struct script_step *steps, size_t count)
{
    script_start(&script, steps, count);
    setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", script.url, 1);
    put_file("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "one\n");
    assert_int_equal(open_ring(), RECURD_OK);
}

static void keys_come_from_variables_or_a_profile(void **state)
{
    (void)state;
    assert_int_equal(find_keys(), RECURD_INVALID);
    assert_contains(error.message, "/nonexistent/.aws/credentials");
    put_file("AWS_SHARED_CREDENTIALS_FILE",
             "\ufeff[work]\r\nAWS_Access_Key_Id = a\r\n# aws_session_token=no\r\n\r\n"
             "aws_secret_access_key=b=\r\n[default]\r\naws_access_key_id=c\r\n"
             "[other]\r\ncredential_process = \"/a b\" --flag");
    assert_int_equal(find_keys(), RECURD_INVALID);
    assert_contains(error.message, "[default] needs");
    setenv("AWS_PROFILE", "work", 1);
    assert_int_equal(find_keys(), RECURD_OK);
    assert_true(!strcmp(keys.id, "a") && !strcmp(keys.secret, "b=") && !*keys.token);

    setenv("AWS_ACCESS_KEY_ID", "id", 1);
    assert_int_equal(find_keys(), RECURD_INVALID);
    assert_contains(error.message, "AWS_SECRET_ACCESS_KEY is not");
    setenv("AWS_SECRET_ACCESS_KEY", "pasted\n", 1);
    assert_int_equal(find_keys(), RECURD_OK);
    assert_string_equal(keys.secret, "pasted");
}

static void a_web_identity_is_renewed_with_the_new_token_before_its_keys_expire(void **state)
{
    (void)state;
    const time_t expiry = time(NULL) + 8;
    const struct text first = sts_answer("first", expiry);
    const struct text second = sts_answer("second", expiry + 3600);
    begin_web_identity((struct script_step[]){{200, first.text}, {200, second.text}}, 2);
    assert_int_equal(s3_keyring_get(ring, &keys, &error), RECURD_OK);
    assert_true(!strcmp(keys.id, "first") && !strcmp(keys.secret, "s") && !strcmp(keys.token, "t"));
    put_file("AWS_WEB_IDENTITY_TOKEN_FILE", "two");
    await_keys("second");
    assert_true(time(NULL) < expiry);
    end(2);
    assert_contains(script.asked[0], "Action=AssumeRoleWithWebIdentity&Version=2011-06-15&RoleArn="
                                     "arn%3Aaws%3Aiam%3A%3A1%3Arole%2Fr&RoleSessionName=recurd&"
                                     "WebIdentityToken=one%2B%26");
    assert_contains(script.asked[1], "WebIdentityToken=two");
}

static void a_refusal_by_sts_is_named_and_throttling_may_pass(void **state)
{
    (void)state;
    static const struct {
        struct script_step answer;
        recurd_status status;
        const char *cause;
    } cases[] = {
        {{403, "<ErrorResponse><Error><Code>AccessDenied</Code></Error></ErrorResponse>"},
         RECURD_STORAGE,
         "HTTP 403 AccessDenied"},
        {{400, "<ErrorResponse><Error><Code>Throttling</Code></Error></ErrorResponse>"},
         RECURD_BUSY,
         "Throttling"},
        {{200, "<html/>"}, RECURD_STORAGE, "the answer has no keys"},
        {{0}, RECURD_UNAVAILABLE, "no keys for the web identity"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        begin_web_identity(&cases[i].answer, 1);
        assert_int_equal(s3_keyring_get(ring, &keys, &error), cases[i].status);
        assert_contains(error.message, cases[i].cause);
        end(1);
    }
}

static void valid_keys_serve_while_the_container_endpoint_fails(void **state)
{
    (void)state;
    const struct text first = container_answer("first", time(NULL) + 3600);
    const struct text second = container_answer("second", time(NULL) + 7200);
    begin_container((struct script_step[]){{200, first.text}, {500}, {200, second.text}}, 3);
    assert_int_equal(s3_keyring_get(ring, &keys, &error), RECURD_OK);
    assert_true(!strcmp(keys.id, "first") && !strcmp(keys.token, "t"));
    put_file("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "two");
    for (int i = 0; strcmp(keys.id, "second") != 0; i++) {
        assert_in_range(i, 0, 6000);
        assert_true(s3_keyring_renew_soon(ring));
        assert_int_equal(s3_keyring_get(ring, &keys, &error), RECURD_OK);
        poll(NULL, 0, 10);
    }
    end(3);
    assert_contains(script.asked[0], "Authorization: one\r\n");
    assert_contains(script.asked[2], "Authorization: two\r\n");
}

static void expired_keys_and_a_token_of_two_lines_are_not_used(void **state)
{
    (void)state;
    const struct text old = container_answer("old", time(NULL) - 1);
    begin_container(&(struct script_step){200, old.text}, 1);
    assert_int_equal(s3_keyring_get(ring, &keys, &error), RECURD_UNAVAILABLE);
    assert_contains(error.message, "expired");
    put_file("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "one\nX-Other: two");
    struct s3_keyring *first = ring;
    assert_int_equal(find_keys(), RECURD_INVALID);
    assert_contains(error.message, "control character");
    ring = first;
    end(1);
}

static void the_address_of_sts_follows_the_variables_and_the_region(void **state)
{
    (void)state;
    struct s3_address address = {"https://b.s3.eu-west-1.amazonaws.com", .region = "eu-west-1"};
    char url[S3_PLACE_BYTES];
    bool loopback;
    assert_false(s3_address_of_sts(&address, url, &loopback, &error));
    assert_string_equal(url, "https://sts.eu-west-1.amazonaws.com/");
    address = (struct s3_address){"http://127.0.0.1:1/b"};
    assert_int_equal(s3_address_of_sts(&address, url, &loopback, &error), RECURD_INVALID);
    setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:2", 1);
    assert_false(s3_address_of_sts(&address, url, &loopback, &error));
    assert_true(loopback && strcmp(url, "http://127.0.0.1:2") == 0);
}

static void a_container_endpoint_off_this_host_needs_tls(void **state)
{
    (void)state;
    char url[S3_PLACE_BYTES];
    setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://keys.invalid/v1", 1);
    assert_int_equal(s3_address_of_container(url, &error), RECURD_INVALID);
    setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", "https://keys.invalid/v1", 1);
    assert_int_equal(s3_address_of_container(url, &error), RECURD_OK);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(keys_come_from_variables_or_a_profile),
        TEST(a_web_identity_is_renewed_with_the_new_token_before_its_keys_expire),
        TEST(a_refusal_by_sts_is_named_and_throttling_may_pass),
        TEST(valid_keys_serve_while_the_container_endpoint_fails),
        TEST(expired_keys_and_a_token_of_two_lines_are_not_used),
        TEST(the_address_of_sts_follows_the_variables_and_the_region),
        TEST(a_container_endpoint_off_this_host_needs_tls),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
