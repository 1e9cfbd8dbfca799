/* The S3 client, against answers that a healthy server does not give. Addresses are only parsed. */
#include "cache/remote/s3/s3.h"
#include "protocol/base/clock.h"
#include "tests/store/script.h"
#include "tests/support/testing.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define REFUSAL(code, name)                                                                        \
    {                                                                                              \
        code, "<Error><Code>" name "</Code><Message>Why.</Message></Error>"                        \
    }
#define ANSWER(...)                                                                                \
    begin((const struct script_step[]){__VA_ARGS__},                                               \
          COUNT(((const struct script_step[]){__VA_ARGS__})))

static const char started[] =
    "<InitiateMultipartUploadResult><UploadId>u/1</UploadId></InitiateMultipartUploadResult>";
static const char completed[] =
    " \n<?xml version=\"1.0\"?>"
    "<CompleteMultipartUploadResult><ETag>x</ETag></CompleteMultipartUploadResult>";

static struct script script;
static struct s3 *s3;
static struct error error;
static int64_t timeout_ms;

static int set_up(void **state)
{
    (void)state;
    timeout_ms = 60000;
    clearenv();
    setenv("AWS_ACCESS_KEY_ID", "id", 1);
    setenv("AWS_SECRET_ACCESS_KEY", "secret", 1);
    setenv("HOME", "/nonexistent", 1);
    return 0;
}

static void begin(const struct script_step *steps, size_t count)
{
    struct s3_address address;
    script_start(&script, steps, count);
    assert_int_equal(s3_address_parse("s3://b/p q", script.url, NULL, &address, &error), RECURD_OK);
    assert_int_equal(s3_open(&address, timeout_ms, &s3, &error), RECURD_OK);
}

static void end(size_t requests)
{
    s3_close(s3);
    script_stop(&script);
    assert_int_equal(script.asked_count, requests);
}

static int file_of(off_t bytes)
{
    const int file = memfd_create("state", MFD_CLOEXEC);
    assert_int_equal(ftruncate(file, bytes), 0);
    return file;
}

static void addresses_follow_the_endpoint(void **state)
{
    (void)state;
    static const char *const cases[][6] = {
        {"s3://b", "http://host:9000/", NULL, "http://host:9000/b", "", "us-east-1"},
        {"S3://b//x/y/", "host/s3", "auto", "https://host/s3/b", "x/y/", "us-east-1"},
        {"s3://b/x", "https://host:443", "Virtual", "https://b.host", "x/", "us-east-1"},
        {"s3://b", "https://s3.eu-west-1.amazonaws.com", NULL,
         "https://b.s3.eu-west-1.amazonaws.com", "", "eu-west-1"},
        {"s3://b.c", "https://s3.amazonaws.com", NULL, "https://s3.amazonaws.com/b.c", "",
         "us-east-1"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct s3_address address;
        assert_false(s3_address_parse(cases[i][0], cases[i][1], cases[i][2], &address, &error));
        assert_string_equal(address.bucket_url, cases[i][3]);
        assert_string_equal(address.prefix, cases[i][4]);
        assert_string_equal(address.region, cases[i][5]);
    }
}

static void an_amazon_endpoint_is_signed_for_its_own_region(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"s3.dualstack.eu-west-1.amazonaws.com", "eu-west-1"},
        {"s3-fips.us-gov-west-1.amazonaws.com", "us-gov-west-1"},
        {"S3-FIPS.DualStack.us-east-2.AmazonAWS.com", "us-east-2"},
        {"s3-ap-southeast-2.amazonaws.com", "ap-southeast-2"},
        {"s3-fips-us-gov-west-1.amazonaws.com", "us-gov-west-1"},
        {"s3.dualstack.cn-north-1.amazonaws.com.cn", "cn-north-1"},
        {"bucket.vpce-1a2b-3c.s3.eu-north-1.vpce.amazonaws.com", "eu-north-1"},
        {"s3-external-1.amazonaws.com", "us-east-1"},
        {"s3-accelerate.dualstack.amazonaws.com", "us-east-1"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct s3_address address;
        assert_false(s3_address_parse("s3://b", cases[i][0], NULL, &address, &error));
        assert_string_equal(address.region, cases[i][1]);
    }
}

static void a_wrong_address_is_explained_and_none_is_assumed(void **state)
{
    (void)state;
    static const char *const cases[][3] = {
        {"s3://b", NULL, "AWS_ENDPOINT_URL"}, {"http://host/b", "host", "s3://BUCKET"},
        {"s3://", "host", "s3://BUCKET"},     {"s3://b/../c", "host", ".."},
        {"s3://b", "ftp://host", "https://"}, {"s3://b", "http://me:hunter2@host", "no user"},
    };
    for (size_t i = 0; i < COUNT(cases); i++) {
        struct s3_address address;
        assert_int_equal(s3_address_parse(cases[i][0], cases[i][1], NULL, &address, &error),
                         RECURD_INVALID);
        assert_contains(error.message, cases[i][2]);
        assert_null(strstr(error.message, "hunter2"));
    }
}

static void passing_failures_are_retried_with_the_whole_request(void **state)
{
    (void)state;
    setenv("AWS_SESSION_TOKEN", "temporary", 1);
    ANSWER(REFUSAL(503, "SlowDown"), {0}, {429}, REFUSAL(409, "ConditionalRequestConflict"), {200});
    assert_int_equal(s3_put(s3, "k", "the body", "", &error), RECURD_OK);
    assert_int_equal(s3_count(s3).retries, 4);
    end(5);
    assert_contains(script.asked[4], "PUT /b/p%20q/k ");
    assert_contains(script.asked[4], "If-None-Match: *");
    assert_contains(script.asked[4], "/us-east-1/s3/aws4_request");
    assert_contains(script.asked[4], "x-amz-security-token: temporary");
    assert_contains(script.asked[4], "the body");
}

static void refusals_are_not_retried(void **state)
{
    (void)state;
    struct s3_object object;
    ANSWER(REFUSAL(403, "AccessDenied"), REFUSAL(404, "NoSuchBucket"), REFUSAL(404, "NoSuchKey"),
           REFUSAL(404, "NoSuchKey"), {412},
           {301, NULL, "x-amz-bucket-region: eu-north-1\r\nLocation: /elsewhere\r\n"});
    assert_int_equal(s3_get(s3, "k", &object, &error), RECURD_STORAGE);
    assert_contains(error.message, "AccessDenied: Why.");
    assert_int_equal(s3_get(s3, "k", &object, &error), RECURD_STORAGE);
    assert_int_equal(s3_get(s3, "k", &object, &error), RECURD_NOT_FOUND);
    assert_int_equal(s3_put(s3, "k", "x", "\"e\"", &error), RECURD_CONFLICT);
    assert_int_equal(s3_put(s3, "k", "x", "\"e\"", &error), RECURD_CONFLICT);
    assert_int_equal(s3_get(s3, "k", &object, &error), RECURD_STORAGE);
    assert_contains(error.message, "eu-north-1");
    end(6);
}

static void retries_go_on_until_the_timeout(void **state)
{
    (void)state;
    struct s3_object object;
    ANSWER({503}, {503}, {503}, {503}, {503}, {503}, {503}, {200, "late"});
    assert_int_equal(s3_get(s3, "k", &object, &error), RECURD_OK);
    assert_string_equal(object.bytes, "late");
    free(object.bytes);
    end(8);

    timeout_ms = 300;
    ANSWER({502}, {502}, {502}, {502}, {502}, {502}, {502}, {502});
    const int64_t start_ns = clock_now_ns();
    assert_int_equal(s3_get(s3, "k", &object, &error), RECURD_STORAGE);
    assert_true(clock_now_ns() - start_ns >= timeout_ms * 1000000);
    end((size_t)s3_count(s3).requests);
}

static void an_upload_that_was_damaged_is_sent_again_with_its_checksum(void **state)
{
    (void)state;
    const int file = file_of(S3_PART_BYTES + 3);
    assert_int_equal(pwrite(file, "abc", 3, S3_PART_BYTES), 3);
    ANSWER(REFUSAL(400, "BadDigest"), {200}, {200, started}, {200}, {200}, {200, completed});
    assert_int_equal(s3_put(s3, "k", "abc", NULL, &error), RECURD_OK);
    assert_int_equal(s3_upload(s3, "k", file, S3_PART_BYTES + 3, &error), RECURD_OK);
    end(6);
    const size_t second = strstr(script.asked[3], "partNumber=2") ? 3 : 4;
    assert_contains(script.asked[1], "Content-MD5: kAFQmDzST7DWlj99KOF/cg==");
    assert_contains(script.asked[second], "Content-MD5: kAFQmDzST7DWlj99KOF/cg==");
    assert_contains(script.asked[7 - second], "Content-MD5: lplbWNTL9qqpBBtPAMf2rg==");
    close(file);
}

static void keys_that_the_store_calls_expired_are_renewed(void **state)
{
    (void)state;
    static struct script source;
    static const struct script_step keys[] = {
        {200, "{\"AccessKeyId\": \"old\", \"SecretAccessKey\": \"s\", \"Token\": \"t\"}"},
        {200, "{\"AccessKeyId\": \"new\", \"SecretAccessKey\": \"s\", \"Token\": \"u\"}"}};
    script_start(&source, keys, COUNT(keys));
    clearenv();
    setenv("HOME", "/nonexistent", 1);
    setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", source.url, 1);
#define EXPIRED REFUSAL(400, "ExpiredToken")
    ANSWER({200}, EXPIRED, EXPIRED, EXPIRED, EXPIRED, {200}); /* four pauses outlast a fetch's */
    assert_int_equal(s3_put(s3, "k", "x", NULL, &error), RECURD_OK);
    assert_int_equal(s3_put(s3, "k", "x", NULL, &error), RECURD_OK);
    end(6);
    script_stop(&source);
    assert_contains(script.asked[0], "Credential=old/");
    assert_contains(script.asked[5], "Credential=new/");
    assert_contains(script.asked[5], "x-amz-security-token: u");
}

static void an_error_inside_a_200_is_an_error(void **state)
{
    (void)state;
    const int file = file_of(S3_PART_BYTES + 1);
    ANSWER({200, started}, {200}, {200}, REFUSAL(200, "InternalError"), {200, completed});
    assert_int_equal(s3_upload(s3, "k", file, S3_PART_BYTES + 1, &error), RECURD_OK);
    end(5);
    assert_contains(script.asked[4], "POST /b/p%20q/k?uploadId=u%2F1 ");
    assert_contains(script.asked[4], "<PartNumber>2</PartNumber><ETag>\"e");

    ANSWER({200, started}, {200}, {200}, REFUSAL(200, "InvalidPart"), {204});
    assert_int_equal(s3_upload(s3, "k", file, S3_PART_BYTES + 1, &error), RECURD_STORAGE);
    end(5);
    assert_contains(script.asked[4], "DELETE /b/p%20q/k?uploadId=u%2F1 ");

    ANSWER({200, started}, {200}, {200}, {0}, REFUSAL(404, "NoSuchUpload"), {200});
    assert_int_equal(s3_upload(s3, "k", file, S3_PART_BYTES + 1, &error), RECURD_OK);
    end(6);
    assert_contains(script.asked[5], "HEAD /b/p%20q/k ");
    close(file);
}

static void a_download_of_another_length_fails(void **state)
{
    (void)state;
    char bytes[5] = "";
    const int file = file_of(0);
    ANSWER({206, "abc"}, {200, "abcde"}, REFUSAL(500, "InternalError"), {206, "wxyz"});
    assert_int_equal(s3_download(s3, "k", file, 4, &error), RECURD_STORAGE);
    assert_int_equal(s3_download(s3, "k", file, 4, &error), RECURD_STORAGE);
    assert_int_equal(s3_download(s3, "k", file, 4, &error), RECURD_OK);
    end(4);
    assert_int_equal(pread(file, bytes, sizeof bytes, 0), 4);
    assert_string_equal(bytes, "wxyz");
    close(file);
}

static recurd_status note_entry(void *context, const struct s3_entry *entry, struct error *unused)
{
    (void)unused;
    char *seen = context;
    sprintf(seen + strlen(seen), "%s,%s,%d,%d;", entry->key, entry->upload_id, (int)entry->bytes,
            (int)entry->age_s);
    return RECURD_OK;
}

static void listings_are_followed_to_their_end(void **state)
{
    (void)state;
    char seen[256] = "";
    ANSWER({200, "<ListBucketResult><IsTruncated>true</IsTruncated><Contents><Key>p q/a&amp;</Key>"
                 "<Size>7</Size><LastModified>2026-01-01T11:59:00.000Z</LastModified></Contents>"
                 "<NextContinuationToken>t+=</NextContinuationToken></ListBucketResult>"},
           {200, "<ListBucketResult><Contents><Key>p q/ab</Key></Contents></ListBucketResult>"},
           {200, "<ListMultipartUploadsResult><IsTruncated>true</IsTruncated><NextKeyMarker>m"
                 "</NextKeyMarker><NextUploadIdMarker>n</NextUploadIdMarker><Upload><Key>p q/ac"
                 "</Key><UploadId>u</UploadId></Upload></ListMultipartUploadsResult>"},
           {200, "<ListMultipartUploadsResult/>"}, {200, "<html/>"},
           {200, "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"});
    assert_int_equal(s3_list(s3, "a", note_entry, seen, &error), RECURD_OK);
    assert_int_equal(s3_list_uploads(s3, "a", note_entry, seen, &error), RECURD_OK);
    assert_int_equal(s3_list(s3, "a", note_entry, seen, &error), RECURD_STORAGE);
    assert_int_equal(s3_list(s3, "a", note_entry, seen, &error), RECURD_STORAGE);
    end(6);
    assert_string_equal(seen, "a&,,7,60;ab,,0,-1;ac,u,0,-1;");
    assert_contains(script.asked[1], "?continuation-token=t%2B%3D&list-type=2&prefix=p%20q%2Fa ");
    assert_contains(script.asked[3], "?key-marker=m&prefix=p%20q%2Fa&upload-id-marker=n&uploads= ");
}

static void the_probe_names_the_condition_that_is_ignored(void **state)
{
    (void)state;
    ANSWER({200}, {200, "first"}, {200}, {204});
    assert_int_equal(s3_probe(s3, "k", &error), RECURD_UNSUPPORTED);
    assert_contains(error.message, "ignores If-None-Match");
    end(4);
    ANSWER({200}, {200, "first"}, {412}, {200}, {200, "second"}, {200}, {204});
    assert_int_equal(s3_probe(s3, "k", &error), RECURD_UNSUPPORTED);
    assert_contains(error.message, "ignores If-Match");
    end(7);
}

static void a_condition_on_deletes_is_sent_only_where_it_is_taken(void **state)
{
    (void)state;
#define PROBED_WRITES {200}, {200, "first"}, {412}, {200}, {200, "second"}, {412}
    ANSWER(PROBED_WRITES, {204}, {412});
    assert_int_equal(s3_probe(s3, "k", &error), RECURD_OK);
    assert_int_equal(s3_delete(s3, "k", "\"old\"", &error), RECURD_CONFLICT);
    end(8);
    assert_contains(script.asked[7], "If-Match: \"old\"");

    ANSWER(PROBED_WRITES, REFUSAL(501, "NotImplemented"), {204}, {204});
    assert_int_equal(s3_probe(s3, "k", &error), RECURD_OK);
    assert_int_equal(s3_delete(s3, "k", "\"old\"", &error), RECURD_OK);
    end(9);
    assert_null(strstr(script.asked[8], "If-Match"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(addresses_follow_the_endpoint, set_up),
        cmocka_unit_test_setup(a_wrong_address_is_explained_and_none_is_assumed, set_up),
        cmocka_unit_test_setup(an_amazon_endpoint_is_signed_for_its_own_region, set_up),
        cmocka_unit_test_setup(retries_go_on_until_the_timeout, set_up),
        cmocka_unit_test_setup(an_upload_that_was_damaged_is_sent_again_with_its_checksum, set_up),
        cmocka_unit_test_setup(keys_that_the_store_calls_expired_are_renewed, set_up),
        cmocka_unit_test_setup(a_condition_on_deletes_is_sent_only_where_it_is_taken, set_up),
        cmocka_unit_test_setup(passing_failures_are_retried_with_the_whole_request, set_up),
        cmocka_unit_test_setup(refusals_are_not_retried, set_up),
        cmocka_unit_test_setup(an_error_inside_a_200_is_an_error, set_up),
        cmocka_unit_test_setup(a_download_of_another_length_fails, set_up),
        cmocka_unit_test_setup(listings_are_followed_to_their_end, set_up),
        cmocka_unit_test_setup(the_probe_names_the_condition_that_is_ignored, set_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
