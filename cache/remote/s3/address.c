#include "cache/remote/s3/address.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

static const char name_characters[] =
    "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_";

struct endpoint {
    char *scheme;
    char *host;
    char *port; /* NULL for the scheme's own */
    char *path;
};

const char *s3_variable(const char *name, const char *other_name)
{
    const char *value = getenv(name);
    if (!(value && *value) && other_name)
        value = getenv(other_name);
    return value && *value ? value : NULL;
}

/* A bundled libcurl knows only where its builder kept certificates, so the system's are sought. */
static const char *find_authorities(void)
{
    static const char *const files[] = {"/etc/ssl/certs/ca-certificates.crt",
                                        "/etc/pki/tls/certs/ca-bundle.crt",
                                        "/etc/ssl/ca-bundle.pem", "/etc/ssl/cert.pem"};
    const char *found = s3_variable("AWS_CA_BUNDLE", "SSL_CERT_FILE");
    for (size_t i = 0; !found && i < sizeof files / sizeof *files; i++)
        if (access(files[i], R_OK) == 0)
            found = files[i];
    return found;
}

static recurd_status split_url(const char *url, char bucket[256], struct s3_address *address,
                               struct error *error)
{
    const char *rest = strncasecmp(url, "s3://", 5) == 0 ? url + 5 : "";
    const size_t bucket_bytes = strspn(rest, name_characters);
    if (bucket_bytes == 0 || bucket_bytes > 255 || !strchr("/", rest[bucket_bytes]))
        return error_set(error, RECURD_INVALID,
                         "it must have the form s3://BUCKET or s3://BUCKET/PREFIX; the server's "
                         "own URL goes in AWS_ENDPOINT_URL");
    snprintf(bucket, 256, "%.*s", (int)bucket_bytes, rest);

    size_t used = 0;
    for (rest += bucket_bytes; *(rest += strspn(rest, "/"));) {
        const size_t length = strcspn(rest, "/");
        if (length <= 2 && strspn(rest, ".") == length)
            return error_set(error, RECURD_INVALID, "a prefix cannot have . or .. in it");
        if (used + length + 2 > sizeof address->prefix)
            return error_set(error, RECURD_INVALID, "the prefix is longer than %d bytes",
                             S3_PREFIX_BYTES - 2);
        used += (size_t)sprintf(address->prefix + used, "%.*s/", (int)length, rest);
        rest += length;
    }
    return RECURD_OK;
}

/* The text is never quoted, since it may hold a password. */
static recurd_status split_endpoint(const char *text, struct endpoint *endpoint,
                                    struct error *error)
{
    CURLU *url = curl_url();
    const bool parsed =
        url &&
        !curl_url_set(url, CURLUPART_URL, text, CURLU_DISALLOW_USER | CURLU_DEFAULT_SCHEME) &&
        !curl_url_get(url, CURLUPART_SCHEME, &endpoint->scheme, 0) &&
        !curl_url_get(url, CURLUPART_HOST, &endpoint->host, 0) &&
        !curl_url_get(url, CURLUPART_PATH, &endpoint->path, 0);
    if (parsed)
        curl_url_get(url, CURLUPART_PORT, &endpoint->port, CURLU_NO_DEFAULT_PORT);
    curl_url_cleanup(url);
    for (char *at = endpoint->host; at && *at; at++)
        *at = (char)tolower((unsigned char)*at);
    if (parsed && (!strcmp(endpoint->scheme, "http") || !strcmp(endpoint->scheme, "https")))
        return RECURD_OK;
    error_set(error, RECURD_INVALID,
              "the endpoint must have the form https://HOST or http://HOST:PORT, with no user");
    return RECURD_INVALID;
}

static void free_endpoint(struct endpoint *endpoint)
{
    curl_free(endpoint->scheme);
    curl_free(endpoint->host);
    curl_free(endpoint->port);
    curl_free(endpoint->path);
}

static bool is_amazon(const char *host)
{
    return strcasestr(host, ".amazonaws.com") != NULL;
}

static bool is_loopback(const char *host)
{
    struct in_addr address;
    return strcasecmp(host, "localhost") == 0 || strcmp(host, "[::1]") == 0 ||
           (inet_pton(AF_INET, host, &address) == 1 && ntohl(address.s_addr) >> 24 == 127);
}

/*
 * The region is the label before "amazonaws", as in s3.dualstack.R, s3-fips.R, s3-R and
 * bucket.vpce-1a2b.s3.R.vpce. The global endpoints have none.
 */
static bool find_region(const char *host, char region[64])
{
    const char *end = strstr(host, ".vpce.amazonaws.com");
    end = end ? end : strstr(host, ".amazonaws.com");
    if (!end)
        return false;
    const char *dot = memrchr(host, '.', (size_t)(end - host));
    const char *label = dot ? dot + 1 : host;
    label += strncmp(label, "s3-", 3) == 0 ? 3 : 0;
    label += strncmp(label, "fips-", 5) == 0 ? 5 : 0;
    snprintf(region, 64, "%.*s", (int)(end - label), label);
    char next;
    return sscanf(region, "%*[a-z]-%*[a-z]-%c", &next) == 1;
}

static recurd_status settle_region(const char *host, struct s3_address *address,
                                   struct error *error)
{
    const char *region = s3_variable("AWS_REGION", "AWS_DEFAULT_REGION");
    if (!region && find_region(host, address->region))
        return RECURD_OK;
    region = region ? region : "us-east-1";
    if (region[strspn(region, name_characters)] || strlen(region) >= sizeof address->region)
        return error_set(error, RECURD_INVALID,
                         "AWS_REGION is \"%.64s\", not a name like eu-west-1", region);
    snprintf(address->region, sizeof address->region, "%s", region);
    return RECURD_OK;
}

static recurd_status join(const struct endpoint *endpoint, const char *bucket, const char *style,
                          struct s3_address *address, struct error *error)
{
    /* A dot in a bucket's name would not match Amazon's wildcard certificate. */
    bool in_host = is_amazon(endpoint->host) && !strchr(bucket, '.');
    if (style && strcasecmp(style, "auto") != 0) {
        in_host = strcasecmp(style, "virtual") == 0;
        if (!in_host && strcasecmp(style, "path") != 0)
            return error_set(error, RECURD_INVALID,
                             "the addressing \"%.40s\" is not auto, path or virtual", style);
    }
    int path_bytes = (int)strlen(endpoint->path);
    while (path_bytes > 0 && endpoint->path[path_bytes - 1] == '/')
        path_bytes--;
    const int length =
        snprintf(address->bucket_url, sizeof address->bucket_url, "%s://%s%s%s%s%s%.*s%s%s",
                 endpoint->scheme, in_host ? bucket : "", in_host ? "." : "", endpoint->host,
                 endpoint->port ? ":" : "", endpoint->port ? endpoint->port : "", path_bytes,
                 endpoint->path, in_host ? "" : "/", in_host ? "" : bucket);
    if ((size_t)length >= sizeof address->bucket_url)
        return error_set(error, RECURD_INVALID, "the endpoint's URL is too long");
    address->loopback = is_loopback(endpoint->host);
    return settle_region(endpoint->host, address, error);
}

recurd_status s3_address_parse(const char *url, const char *endpoint_text, const char *style,
                               struct s3_address *address, struct error *error)
{
    char bucket[256] = "";
    *address = (struct s3_address){.authorities = find_authorities()};
    if (split_url(url, bucket, address, error))
        return error->status;
    if (!endpoint_text || !*endpoint_text)
        endpoint_text = s3_variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL");
    if (!endpoint_text)
        return error_set(error, RECURD_INVALID,
                         "name the server in AWS_ENDPOINT_URL or --store-endpoint; Amazon's is "
                         "https://s3.REGION.amazonaws.com");
    struct endpoint endpoint = {0};
    recurd_status status = split_endpoint(endpoint_text, &endpoint, error);
    if (!status)
        status = join(&endpoint, bucket, style, address, error);
    free_endpoint(&endpoint);
    return status;
}

recurd_status s3_address_of_sts(const struct s3_address *address, char url[S3_PLACE_BYTES],
                                bool *loopback, struct error *error)
{
    const char *named = s3_variable("AWS_ENDPOINT_URL_STS", NULL);
    const char *general = s3_variable("AWS_ENDPOINT_URL", NULL);
    named = named || !general || is_amazon(general) ? named : general;
    if (named)
        snprintf(url, S3_PLACE_BYTES, "%s%s", strstr(named, "://") ? "" : "https://", named);
    else if (is_amazon(address->bucket_url))
        snprintf(url, S3_PLACE_BYTES, "https://sts.%s.amazonaws.com%s/", address->region,
                 strncmp(address->region, "cn-", 3) == 0 ? ".cn" : "");
    else
        return error_set(error, RECURD_INVALID,
                         "name the STS that takes the web identity in AWS_ENDPOINT_URL_STS");
    struct endpoint endpoint = {0};
    const recurd_status status = split_endpoint(url, &endpoint, error);
    *loopback = !status && is_loopback(endpoint.host);
    free_endpoint(&endpoint);
    return status ? error_wrap(error, "AWS_ENDPOINT_URL_STS") : RECURD_OK;
}

static bool is_container_agent(const char *host)
{
    return strcmp(host, "169.254.170.2") == 0 || strcmp(host, "169.254.170.23") == 0 ||
           strcmp(host, "[fd00:ec2::23]") == 0;
}

recurd_status s3_address_of_container(char url[S3_PLACE_BYTES], struct error *error)
{
    const char *relative = s3_variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", NULL);
    const char *full = s3_variable("AWS_CONTAINER_CREDENTIALS_FULL_URI", NULL);
    if (relative)
        snprintf(url, S3_PLACE_BYTES, "http://169.254.170.2/%s", relative + (*relative == '/'));
    else
        snprintf(url, S3_PLACE_BYTES, "%s", full ? full : "");
    struct endpoint endpoint = {0};
    const bool allowed = strstr(url, "://") && !split_endpoint(url, &endpoint, error) &&
                         (strcmp(endpoint.scheme, "https") == 0 || is_loopback(endpoint.host) ||
                          is_container_agent(endpoint.host));
    free_endpoint(&endpoint);
    return allowed ? RECURD_OK
                   : error_set(error, RECURD_INVALID,
                               "AWS_CONTAINER_CREDENTIALS_FULL_URI must be https://, or http:// on "
                               "loopback or at the agent of ECS or EKS");
}
