#include "cache/remote/s3/keys.h"

#include "cache/remote/s3/xml.h"
#include "protocol/base/clock.h"
#include "protocol/base/text_file.h"
#include "settings/name_value.h"
#include "settings/spelling.h"

#include <ctype.h>
#include <jansson.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MS_NS INT64_C(1000000)

enum {
    MAX_FILE_BYTES = 1 << 20,
    FETCH_TIMEOUT_MS = 5000,
    REREAD_MS = 10000, /* between two reads of a file, or two failed renewals */
    MAX_PAUSE_MS = 6 * 3600 * 1000,
    LEAST_PAUSE_MS = 250, /* between two fetches, whatever asks for them */
};

typedef recurd_status fetch_fn(const struct s3_keyring *ring, struct s3_keys *keys,
                               struct error *error);

struct s3_keyring {
    fetch_fn *fetch;
    char place[S3_PLACE_BYTES]; /* the source's file or URL */
    bool direct;                /* that URL must not go through a proxy */
    struct http *http;

    pthread_mutex_t lock;    /* for what follows; it is not held during a fetch */
    pthread_cond_t on_fetch; /* threads without valid keys wait here for the one that fetches */
    bool is_fetching;
    struct s3_keys keys;
    struct error failure; /* what to report while the keys are not valid */
    int64_t fetched_ns;
    int64_t renew_at_ns;
};

static const struct field {
    const char *variable; /* a file has the same name in lower case */
    const char *in_sts;
    const char *in_container;
    size_t offset;
    size_t capacity;
} fields[] = {
    {"AWS_ACCESS_KEY_ID", "AccessKeyId", "AccessKeyId", offsetof(struct s3_keys, id), 256},
    {"AWS_SECRET_ACCESS_KEY", "SecretAccessKey", "SecretAccessKey",
     offsetof(struct s3_keys, secret), 256},
    {"AWS_SESSION_TOKEN", "SessionToken", "Token", offsetof(struct s3_keys, token), S3_TOKEN_BYTES},
    {0},
};

/* Secrets go into headers, where a line break would start another header. */
static recurd_status check_secret(const char *name, const char *text, size_t length,
                                  size_t capacity, struct error *error)
{
    if (length >= capacity)
        return error_set(error, RECURD_INVALID, "%s is longer than %zu bytes", name, capacity - 1);
    for (size_t i = 0; i < length; i++)
        if (iscntrl((unsigned char)text[i]))
            return error_set(error, RECURD_INVALID, "%s has a control character", name);
    return RECURD_OK;
}

/* Drops the space and the quotes around the value, such as the newline after a pasted secret. */
static recurd_status set(struct s3_keys *keys, const struct field *field, const char *value,
                         struct error *error)
{
    static const char padding[] = " \t\r\n\"'";
    value = value ? value + strspn(value, padding) : "";
    size_t length = strlen(value);
    while (length > 0 && strchr(padding, value[length - 1]))
        length--;
    snprintf((char *)keys + field->offset, field->capacity, "%.*s", (int)length, value);
    return check_secret(field->variable, value, length, field->capacity, error);
}

static recurd_status read_variables(const struct s3_keyring *ring, struct s3_keys *keys,
                                    struct error *error)
{
    (void)ring;
    for (const struct field *field = fields; field->variable; field++)
        if (set(keys, field, getenv(field->variable), error))
            return error->status;
    if (!*keys->id || !*keys->secret)
        return error_set(error, RECURD_INVALID, "%s is set, but %s is not",
                         fields[!*keys->id].variable, fields[!*keys->secret].variable);
    return RECURD_OK;
}

static recurd_status read_entry(const struct name_value *entry, void *keys, struct error *error)
{
    for (const struct field *field = fields; field->variable; field++)
        if (spelling_is_same(entry->name, entry->name_length, field->variable))
            return set(keys, field, entry->value, error);
    return RECURD_OK;
}

static recurd_status read_file(const struct s3_keyring *ring, struct s3_keys *keys,
                               struct error *error)
{
    const char *profile = s3_variable("AWS_PROFILE", NULL);
    profile = profile ? profile : "default";
    char *text = NULL;
    if (text_file_read(ring->place, MAX_FILE_BYTES, &text, error))
        return error_wrap(error,
                          "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or put them in %s",
                          ring->place);
    recurd_status status = name_value_read(text, profile, read_entry, keys, error);
    free(text);
    if (!status && !(*keys->id && *keys->secret))
        status = error_set(error, RECURD_INVALID,
                           "[%.64s] needs aws_access_key_id and aws_secret_access_key", profile);
    return status ? error_wrap(error, "%s", ring->place) : RECURD_OK;
}

/* Kubernetes replaces a token file before it expires, so each fetch reads it again. */
static recurd_status read_token(const char *path, char **text, const char **token,
                                struct error *error)
{
    if (text_file_read(path, MAX_FILE_BYTES, text, error))
        return error_wrap(error, "%s", path);
    *token = text_file_trim(*text);
    return RECURD_OK;
}

static recurd_status judge_answer(long code, const struct http_body *body, struct error *error)
{
    char name[64];
    if (code == 200)
        return RECURD_OK;
    xml_find(body->bytes, body->length, "ErrorResponse/Error/Code", name, sizeof name);
    const bool passing = code >= 500 || code == 429 || strcmp(name, "Throttling") == 0 ||
                         strcmp(name, "IDPCommunicationError") == 0;
    return error_set(error, passing ? RECURD_BUSY : RECURD_STORAGE, "HTTP %ld %s", code, name);
}

/* Posts `form` to the source's URL, or gets that URL with `header`. The caller frees the body. */
static recurd_status ask(const struct s3_keyring *ring, const char *form, const char *header,
                         struct http_body *body, struct error *error)
{
    CURL *transfer = http_create_transfer(ring->http, FETCH_TIMEOUT_MS, ring->direct);
    CURLM *session = curl_multi_init();
    struct curl_slist *headers = header ? curl_slist_append(NULL, header) : NULL;
    CURLcode result = CURLE_OPERATION_TIMEDOUT;
    curl_easy_setopt(transfer, CURLOPT_URL, ring->place);
    curl_easy_setopt(transfer, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(transfer, CURLOPT_WRITEFUNCTION, http_append);
    curl_easy_setopt(transfer, CURLOPT_WRITEDATA, body);
    if (form)
        curl_easy_setopt(transfer, CURLOPT_POSTFIELDS, form);
    if (curl_multi_add_handle(session, transfer) == CURLM_OK)
        http_wait(ring->http, session, clock_now_ns() + FETCH_TIMEOUT_MS * MS_NS, &result);
    const recurd_status status =
        result ? error_set(error, RECURD_UNAVAILABLE, "%s", curl_easy_strerror(result))
               : judge_answer(http_code(transfer), body, error);
    curl_multi_remove_handle(session, transfer);
    curl_easy_cleanup(transfer);
    curl_multi_cleanup(session);
    curl_slist_free_all(headers);
    return status;
}

static recurd_status set_expiry(struct s3_keys *keys, const char *text, struct error *error)
{
    keys->expires_at_s = text ? xml_parse_time(text) : 0;
    if (!*keys->id || !*keys->secret || (text && keys->expires_at_s == 0))
        return error_set(error, RECURD_STORAGE, "the answer has no keys with a time of expiry");
    if (text && keys->expires_at_s <= time(NULL))
        return error_set(error, RECURD_UNAVAILABLE, "the keys have expired by this host's clock");
    return RECURD_OK;
}

static recurd_status read_sts_answer(const struct http_body *body, struct s3_keys *keys,
                                     struct error *error)
{
#define CREDENTIALS "AssumeRoleWithWebIdentityResponse/AssumeRoleWithWebIdentityResult/Credentials/"
    char text[S3_TOKEN_BYTES + 1];
    for (const struct field *field = fields; field->variable; field++) {
        char path[128];
        snprintf(path, sizeof path, CREDENTIALS "%s", field->in_sts);
        xml_find(body->bytes, body->length, path, text, sizeof text);
        if (set(keys, field, text, error))
            return error->status;
    }
    xml_find(body->bytes, body->length, CREDENTIALS "Expiration", text, sizeof text);
    return set_expiry(keys, text, error);
}

/* This call of STS is not signed: the token is the proof. */
static recurd_status assume_role(const struct s3_keyring *ring, struct s3_keys *keys,
                                 struct error *error)
{
    char *text = NULL;
    const char *token = NULL;
    if (read_token(getenv("AWS_WEB_IDENTITY_TOKEN_FILE"), &text, &token, error))
        return error->status;
    const char *name = s3_variable("AWS_ROLE_SESSION_NAME", NULL);
    const char *const pairs[][2] = {{"Action", "AssumeRoleWithWebIdentity"},
                                    {"Version", "2011-06-15"},
                                    {"RoleArn", getenv("AWS_ROLE_ARN")},
                                    {"RoleSessionName", name ? name : "recurd"},
                                    {"WebIdentityToken", token}};
    char *form = NULL;
    size_t length;
    FILE *out = open_memstream(&form, &length);
    for (size_t i = 0; out && i < sizeof pairs / sizeof *pairs; i++) {
        fprintf(out, "%s%s=", i > 0 ? "&" : "", pairs[i][0]);
        http_write_escaped(out, pairs[i][1], "");
    }
    struct http_body body = {0};
    const bool failed =
        out && fclose(out) == 0
            ? ask(ring, form, NULL, &body, error) || read_sts_answer(&body, keys, error)
            : error_set(error, RECURD_NO_MEMORY, "no memory for a request") != RECURD_OK;
    free(body.bytes);
    free(form);
    free(text);
    return failed ? error_wrap(error, "no keys for the web identity from %s", ring->place)
                  : RECURD_OK;
}

static recurd_status read_container_answer(const struct http_body *body, struct s3_keys *keys,
                                           struct error *error)
{
    json_t *answer = json_loadb(body->bytes, body->length, 0, NULL);
    recurd_status status = RECURD_OK;
    for (const struct field *field = fields; !status && field->variable; field++)
        status = set(keys, field, json_string_value(json_object_get(answer, field->in_container)),
                     error);
    if (!status)
        status = set_expiry(keys, json_string_value(json_object_get(answer, "Expiration")), error);
    json_decref(answer);
    return status;
}

static recurd_status ask_container(const struct s3_keyring *ring, struct s3_keys *keys,
                                   struct error *error)
{
    const char *path = s3_variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", NULL);
    const char *token = s3_variable("AWS_CONTAINER_AUTHORIZATION_TOKEN", NULL);
    char *text = NULL;
    if (path && read_token(path, &text, &token, error))
        return error->status;
    char header[S3_TOKEN_BYTES + 32];
    snprintf(header, sizeof header, "Authorization: %s", token ? token : "");
    struct http_body body = {0};
    const bool failed =
        (token && check_secret("the token", token, strlen(token), S3_TOKEN_BYTES, error)) ||
        ask(ring, NULL, token ? header : NULL, &body, error) ||
        read_container_answer(&body, keys, error);
    free(body.bytes);
    free(text);
    return failed ? error_wrap(error, "no keys from the container's credentials endpoint")
                  : RECURD_OK;
}

static recurd_status choose_source(struct s3_keyring *ring, const struct s3_address *address,
                                   struct error *error)
{
    const char *file = s3_variable("AWS_SHARED_CREDENTIALS_FILE", NULL);
    const char *home = s3_variable("HOME", NULL);
    const bool is_named = file || s3_variable("AWS_PROFILE", NULL);
    snprintf(ring->place, sizeof ring->place, "%s%s",
             file   ? file
             : home ? home
                    : "",
             file ? "" : "/.aws/credentials");
    const bool has_file = access(ring->place, F_OK) == 0;
    ring->fetch = s3_variable(fields[0].variable, fields[1].variable) ? read_variables : read_file;
    if (ring->fetch == read_variables || (is_named && has_file))
        return RECURD_OK;
    if (s3_variable("AWS_WEB_IDENTITY_TOKEN_FILE", NULL)) {
        ring->fetch = assume_role;
        return s3_variable("AWS_ROLE_ARN", NULL)
                   ? s3_address_of_sts(address, ring->place, &ring->direct, error)
                   : error_set(error, RECURD_INVALID,
                               "AWS_WEB_IDENTITY_TOKEN_FILE is set, but AWS_ROLE_ARN is not");
    }
    if (has_file || !s3_variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
                                 "AWS_CONTAINER_CREDENTIALS_FULL_URI"))
        return RECURD_OK;
    ring->fetch = ask_container;
    ring->direct = true;
    return s3_address_of_container(ring->place, error);
}

recurd_status s3_keyring_open(const struct s3_address *address, struct http *http,
                              struct s3_keyring **opened, struct error *error)
{
    struct s3_keyring *ring = *opened = calloc(1, sizeof *ring);
    if (!ring)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the store's keys");
    ring->http = http;
    pthread_mutex_init(&ring->lock, NULL);
    pthread_cond_init(&ring->on_fetch, NULL);
    struct s3_keys keys;
    if (choose_source(ring, address, error) ||
        ((ring->fetch == read_variables || ring->fetch == read_file) &&
         s3_keyring_get(ring, &keys, error))) {
        s3_keyring_close(ring);
        return error->status;
    }
    return RECURD_OK;
}

void s3_keyring_close(struct s3_keyring *ring)
{
    pthread_cond_destroy(&ring->on_fetch);
    pthread_mutex_destroy(&ring->lock);
    explicit_bzero(ring, sizeof *ring);
    free(ring);
}

static bool are_valid(const struct s3_keys *keys)
{
    return *keys->id && (keys->expires_at_s == 0 || time(NULL) < keys->expires_at_s);
}

/* Called with the lock, which it lets go of while it fetches. */
static void renew(struct s3_keyring *ring)
{
    struct s3_keys keys = {0};
    struct error failure = {0};
    ring->is_fetching = true;
    pthread_mutex_unlock(&ring->lock);
    const recurd_status status = ring->fetch(ring, &keys, &failure);
    pthread_mutex_lock(&ring->lock);
    ring->is_fetching = false;
    pthread_cond_broadcast(&ring->on_fetch);

    if (!status) {
        ring->keys = keys;
        error_set(&failure, RECURD_UNAVAILABLE, "the keys expired as soon as they came");
    }
    ring->failure = failure;
    /* Halfway to the expiry: 500 ms for each second that is left. */
    int64_t pause_ms =
        ring->keys.expires_at_s ? (ring->keys.expires_at_s - time(NULL)) * 500 : REREAD_MS;
    if (status && pause_ms > REREAD_MS)
        pause_ms = REREAD_MS;
    ring->fetched_ns = clock_now_ns();
    ring->renew_at_ns =
        ring->fetched_ns + (pause_ms < MAX_PAUSE_MS ? pause_ms : MAX_PAUSE_MS) * MS_NS;
}

recurd_status s3_keyring_get(struct s3_keyring *ring, struct s3_keys *keys, struct error *error)
{
    pthread_mutex_lock(&ring->lock);
    while (ring->is_fetching && !are_valid(&ring->keys))
        pthread_cond_wait(&ring->on_fetch, &ring->lock);
    const int64_t now_ns = clock_now_ns();
    const bool is_due = now_ns >= ring->renew_at_ns || !are_valid(&ring->keys);
    if (is_due && !ring->is_fetching &&
        (ring->fetched_ns == 0 || now_ns - ring->fetched_ns >= LEAST_PAUSE_MS * MS_NS))
        renew(ring);
    *keys = ring->keys;
    const bool valid = are_valid(keys);
    if (!valid)
        *error = ring->failure;
    pthread_mutex_unlock(&ring->lock);
    return valid ? RECURD_OK : error->status;
}

bool s3_keyring_renew_soon(struct s3_keyring *ring)
{
    pthread_mutex_lock(&ring->lock);
    ring->renew_at_ns = 0;
    pthread_mutex_unlock(&ring->lock);
    return ring->fetch != read_variables;
}
