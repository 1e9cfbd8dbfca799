/* Turns a request into a libcurl transfer, which libcurl signs. */
#include "cache/remote/s3/request.h"

#include <errno.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    BUFFER_BYTES = 512 << 10,
    DIGEST_BUFFER_BYTES = 64 << 10
};

static int64_t body_bytes(const struct s3_request *request)
{
    return request->text ? (int64_t)strlen(request->text) : request->bytes;
}

static size_t send_body(char *buffer, size_t size, size_t count, void *context)
{
    struct s3_attempt *attempt = context;
    const struct s3_request *request = attempt->request;
    const size_t left = (size_t)(body_bytes(request) - attempt->sent_bytes);
    ssize_t length = (ssize_t)(size * count < left ? size * count : left);
    if (request->text) {
        memcpy(buffer, request->text + attempt->sent_bytes, (size_t)length);
    } else if (left > 0) {
        length =
            pread(request->file, buffer, (size_t)length, request->offset + attempt->sent_bytes);
        if (length <= 0) {
            attempt->file_errno = length < 0 ? errno : ENODATA;
            return CURL_READFUNC_ABORT;
        }
    }
    attempt->sent_bytes += length;
    return (size_t)length;
}

/* libcurl starts again by itself when a connection that it reused turns out to be closed. */
static int rewind_body(void *context, curl_off_t offset, int origin)
{
    (void)origin;
    ((struct s3_attempt *)context)->sent_bytes = offset;
    return CURL_SEEKFUNC_OK;
}

static size_t receive_span(struct s3_attempt *attempt, const char *bytes, size_t length)
{
    const struct s3_request *request = attempt->request;
    if ((int64_t)length > request->bytes - attempt->received_bytes)
        return 0;
    for (size_t done = 0; done < length;) {
        const ssize_t written = pwrite(request->file, bytes + done, length - done,
                                       request->offset + attempt->received_bytes);
        if (written < 0) {
            attempt->file_errno = errno;
            return 0;
        }
        done += (size_t)written;
        attempt->received_bytes += written;
    }
    return length;
}

static size_t receive_body(char *bytes, size_t size, size_t count, void *context)
{
    struct s3_attempt *attempt = context;
    const struct s3_request *request = attempt->request;
    if (request->bytes && strcmp(request->method, "GET") == 0 && http_code(attempt->transfer) < 300)
        return receive_span(attempt, bytes, size * count);
    attempt->received_bytes += (int64_t)(size * count);
    return http_append(bytes, size, count, &attempt->body);
}

/*
 * S3 verifies an upload only against a checksum that comes with it. Content-MD5 is the one that all
 * servers verify: SeaweedFS, for one, accepts a body whose signed SHA-256 is wrong.
 */
static recurd_status compute_md5(struct s3_request *request, struct error *error)
{
    struct s3_attempt reader = {request};
    char buffer[DIGEST_BUFFER_BYTES];
    unsigned char digest[EVP_MAX_MD_SIZE];
    EVP_MD *md5 = EVP_MD_fetch(NULL, "MD5", "-fips"); /* it guards against accidents only */
    EVP_MD_CTX *state = EVP_MD_CTX_new();
    bool good = md5 && state && EVP_DigestInit(state, md5);
    for (size_t length; good && (length = send_body(buffer, 1, sizeof buffer, &reader)) > 0;)
        good = !reader.file_errno && EVP_DigestUpdate(state, buffer, length);
    good = good && EVP_DigestFinal(state, digest, NULL);
    if (good)
        EVP_EncodeBlock((unsigned char *)request->md5, digest, EVP_MD_get_size(md5));
    EVP_MD_CTX_free(state);
    EVP_MD_free(md5);
    if (reader.file_errno)
        return error_set(error, RECURD_STORAGE, "the local file: %s", strerror(reader.file_errno));
    return good ? RECURD_OK
                : error_set(
                      error, RECURD_STORAGE,
                      "OpenSSL offers no MD5 for the upload's checksum; load its default provider");
}

/* The URL is written in the signature's canonical form, so that every libcurl signs it alike. */
static bool set_url(CURL *easy, const struct s3_address *address, const struct s3_request *request)
{
    char *text = NULL;
    size_t length;
    FILE *url = open_memstream(&text, &length);
    if (!url)
        return false;
    fprintf(url, "%s/", address->bucket_url);
    if (request->key) {
        http_write_escaped(url, address->prefix, "/");
        http_write_escaped(url, request->key, "/");
    }
    char separator = '?';
    for (size_t i = 0; i < sizeof request->query / sizeof *request->query; i++) {
        if (!request->query[i].value)
            continue;
        fprintf(url, "%c%s=", separator, request->query[i].name);
        http_write_escaped(url, request->query[i].value, "");
        separator = '&';
    }
    const bool set = fclose(url) == 0 && curl_easy_setopt(easy, CURLOPT_URL, text) == CURLE_OK;
    free(text);
    return set;
}

__attribute__((format(printf, 2, 3))) static bool add_header(struct s3_attempt *attempt,
                                                             const char *format, ...)
{
    char line[S3_TOKEN_BYTES + 64];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    struct curl_slist *headers = curl_slist_append(attempt->headers, line);
    attempt->headers = headers ? headers : attempt->headers;
    return headers != NULL;
}

static bool set_keys(struct s3_attempt *attempt, const char *region, const struct s3_keys *keys)
{
    char signing[128];
    snprintf(signing, sizeof signing, "aws:amz:%s:s3", region);
    return !curl_easy_setopt(attempt->transfer, CURLOPT_AWS_SIGV4, signing) &&
           !curl_easy_setopt(attempt->transfer, CURLOPT_USERNAME, keys->id) &&
           !curl_easy_setopt(attempt->transfer, CURLOPT_PASSWORD, keys->secret) &&
           (!*keys->token || add_header(attempt, "x-amz-security-token: %s", keys->token));
}

/* The signature covers Content-MD5, so the body needs no second hash for it. */
static bool set_headers(struct s3_attempt *attempt)
{
    const struct s3_request *request = attempt->request;
    const char *expected = request->expected;
    return add_header(attempt, "x-amz-content-sha256: UNSIGNED-PAYLOAD") &&
           (!*request->md5 || add_header(attempt, "Content-MD5: %s", request->md5)) &&
           (!expected || (*expected ? add_header(attempt, "If-Match: %s", expected)
                                    : add_header(attempt, "If-None-Match: *"))) &&
           !curl_easy_setopt(attempt->transfer, CURLOPT_HTTPHEADER, attempt->headers);
}

static void set_bodies(struct s3_attempt *attempt)
{
    CURL *easy = attempt->transfer;
    const struct s3_request *request = attempt->request;
    curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request->method);
    curl_easy_setopt(easy, CURLOPT_NOBODY, (long)(strcmp(request->method, "HEAD") == 0));
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, receive_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, attempt);
    if (strcmp(request->method, "PUT") == 0 || strcmp(request->method, "POST") == 0) {
        curl_easy_setopt(easy, CURLOPT_UPLOAD, 1L);
        curl_easy_setopt(easy, CURLOPT_INFILESIZE_LARGE, (curl_off_t)body_bytes(request));
        curl_easy_setopt(easy, CURLOPT_READFUNCTION, send_body);
        curl_easy_setopt(easy, CURLOPT_READDATA, attempt);
        curl_easy_setopt(easy, CURLOPT_SEEKFUNCTION, rewind_body);
        curl_easy_setopt(easy, CURLOPT_SEEKDATA, attempt);
        curl_easy_setopt(easy, CURLOPT_EXPECT_100_TIMEOUT_MS, 0L);
        if (request->bytes)
            curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, (long)BUFFER_BYTES);
    } else if (request->bytes) {
        char range[48];
        snprintf(range, sizeof range, "%" PRId64 "-%" PRId64, request->offset,
                 request->offset + request->bytes - 1);
        curl_easy_setopt(easy, CURLOPT_RANGE, range);
        curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, (long)BUFFER_BYTES);
    }
}

recurd_status s3_attempt_begin(struct s3_attempt *attempt, struct s3 *s3,
                               struct s3_request *request, CURLM *session, struct error *error)
{
    struct s3_keys keys;
    *attempt = (struct s3_attempt){request};
    if ((strcmp(request->method, "PUT") == 0 && !*request->md5 && compute_md5(request, error)) ||
        s3_keyring_get(s3->keyring, &keys, error))
        return error->status;
    CURL *easy = attempt->transfer =
        http_create_transfer(s3->http, s3->timeout_ms, s3->address.loopback);
    if (!easy || !set_url(easy, &s3->address, request) ||
        !set_keys(attempt, s3->address.region, &keys) || !set_headers(attempt))
        return error_set(error, RECURD_NO_MEMORY, "libcurl cannot make a signed request");
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, attempt->problem);
    set_bodies(attempt);
    attempt->session = session;
    return curl_multi_add_handle(session, easy) == CURLM_OK
               ? RECURD_OK
               : error_set(error, RECURD_NO_MEMORY, "libcurl cannot start a request");
}

void s3_attempt_end(struct s3_attempt *attempt)
{
    if (attempt->session)
        curl_multi_remove_handle(attempt->session, attempt->transfer);
    curl_easy_cleanup(attempt->transfer);
    curl_slist_free_all(attempt->headers);
    free(attempt->body.bytes);
    *attempt = (struct s3_attempt){0};
}
