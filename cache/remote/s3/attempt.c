/* Turns a request into a libcurl transfer, which libcurl signs. */
#include "cache/remote/s3/request.h"
#include "protocol/base/clock.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_ANSWER_BYTES = 16 << 20,
    BUFFER_BYTES = 512 << 10,
    KEYS_LAST_S = 10 /* then a file of temporary keys is read again */
};

long s3_attempt_code(const struct s3_attempt *attempt)
{
    long code = 0;
    curl_easy_getinfo(attempt->exchange.easy, CURLINFO_RESPONSE_CODE, &code);
    return code;
}

const char *s3_attempt_header(const struct s3_attempt *attempt, const char *name)
{
    struct curl_header *header;
    return curl_easy_header(attempt->exchange.easy, name, 0, CURLH_HEADER, -1, &header)
               ? ""
               : header->value;
}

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
    struct s3_request *request = attempt->request;
    struct s3_object *answer = &request->answer;
    const size_t length = size * count;
    if (request->bytes && strcmp(request->method, "GET") == 0 && s3_attempt_code(attempt) < 300)
        return receive_span(attempt, bytes, length);
    char *grown = answer->length + length <= MAX_ANSWER_BYTES
                      ? realloc(answer->bytes, answer->length + length + 1)
                      : NULL;
    if (!grown)
        return 0;
    answer->bytes = grown;
    memcpy(grown + answer->length, bytes, length);
    answer->length += length;
    grown[answer->length] = '\0';
    attempt->received_bytes += (int64_t)length;
    return length;
}

static void write_escaped(FILE *url, const char *text, const char *unescaped)
{
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if ((*at < 128 && isalnum(*at)) || strchr(unescaped, *at))
            fputc(*at, url);
        else
            fprintf(url, "%%%02X", *at);
    }
}

/* The URL is in the signature's canonical form already, which every libcurl then agrees on. */
static bool set_url(CURL *easy, const struct s3_address *address, const struct s3_request *request)
{
    char *text = NULL;
    size_t length;
    FILE *url = open_memstream(&text, &length);
    if (!url)
        return false;
    fprintf(url, "%s/", address->bucket_url);
    if (request->key) {
        write_escaped(url, address->prefix, "-._~/");
        write_escaped(url, request->key, "-._~/");
    }
    char separator = '?';
    for (size_t i = 0; i < sizeof request->query / sizeof *request->query; i++) {
        if (!request->query[i].value)
            continue;
        fprintf(url, "%c%s=", separator, request->query[i].name);
        write_escaped(url, request->query[i].value, "-._~");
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

static bool set_keys(struct s3_attempt *attempt, struct s3 *s3)
{
    CURL *easy = attempt->exchange.easy;
    char signing[sizeof s3->address.region + 16];
    snprintf(signing, sizeof signing, "aws:amz:%s:s3", s3->address.region);
    uv_mutex_lock(&s3->keys_lock);
    if (clock_now_ns() - s3->keys_read_ns > KEYS_LAST_S * INT64_C(1000000000)) {
        struct s3_keys keys;
        struct error half_written;
        if (s3_keys_find(&keys, &half_written) == RECURD_OK)
            s3->keys = keys;
        s3->keys_read_ns = clock_now_ns();
    }
    const bool set =
        !curl_easy_setopt(easy, CURLOPT_AWS_SIGV4, signing) &&
        !curl_easy_setopt(easy, CURLOPT_USERNAME, s3->keys.id) &&
        !curl_easy_setopt(easy, CURLOPT_PASSWORD, s3->keys.secret) &&
        (!*s3->keys.token || add_header(attempt, "x-amz-security-token: %s", s3->keys.token));
    uv_mutex_unlock(&s3->keys_lock);
    return set;
}

/* Bodies are not hashed for the signature: state files carry checksums of their own. */
static bool set_headers(struct s3_attempt *attempt)
{
    const struct s3_request *request = attempt->request;
    const char *expected = request->expected;
    return add_header(attempt, "x-amz-content-sha256: UNSIGNED-PAYLOAD") &&
           (!expected || (*expected ? add_header(attempt, "If-Match: %s", expected)
                                    : add_header(attempt, "If-None-Match: *"))) &&
           !curl_easy_setopt(attempt->exchange.easy, CURLOPT_HTTPHEADER, attempt->headers);
}

static void set_bodies(struct s3_attempt *attempt)
{
    CURL *easy = attempt->exchange.easy;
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

/* HTTP/2 would put parallel parts back on one connection. Redirects are not followed. */
static void set_connection(CURL *easy, const struct s3 *s3)
{
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT_MS, (long)s3->timeout_ms);
    curl_easy_setopt(easy, CURLOPT_LOW_SPEED_LIMIT, 1L);
    curl_easy_setopt(easy, CURLOPT_LOW_SPEED_TIME, (long)(s3->timeout_ms + 999) / 1000);
    if (s3->address.authorities)
        curl_easy_setopt(easy, CURLOPT_CAINFO, s3->address.authorities);
    if (s3->address.loopback)
        curl_easy_setopt(easy, CURLOPT_PROXY, "");
}

recurd_status s3_attempt_begin(struct s3_attempt *attempt, struct s3 *s3,
                               struct s3_request *request, struct error *error)
{
    CURL *easy = curl_easy_init();
    *attempt = (struct s3_attempt){.exchange.easy = easy, .request = request};
    if (!easy || !set_url(easy, &s3->address, request) || !set_keys(attempt, s3) ||
        !set_headers(attempt))
        return error_set(error, RECURD_NO_MEMORY, "libcurl cannot make a signed request");
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, attempt->problem);
    set_bodies(attempt);
    set_connection(easy, s3);
    return RECURD_OK;
}

void s3_attempt_end(struct s3_attempt *attempt)
{
    curl_easy_cleanup(attempt->exchange.easy);
    curl_slist_free_all(attempt->headers);
}
