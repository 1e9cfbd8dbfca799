/*
 * The daemon's options, a row for each field of struct options. After a change here, run:
 * build/bin/recurd --reference >docs/reference/options.md
 */
#include "protocol/base/size.h"
#include "server/config/options.h"

#define FIELD(name) FLAG_FIELD(struct options, name)
#define SECOND 1e3
#define HOUR (3600 * SECOND)
#define DAY (24 * HOUR)
#define KIB 0x1p10
#define GIB 0x1p30
#define TIB 0x1p40

/* A budget may be a share, so it stays text until the daemon knows the whole. */
static recurd_status read_budget(const char *text, void *field, struct error *error)
{
    size_t bytes = 0;
    *(const char **)field = text;
    return size_parse(text, 1, &bytes, error);
}

const struct flag option_table[] = {
    {"listen", "URL", FLAG_TEXT, FIELD(listen), .heading = "Serving",
     .help = "ipc://PATH, tcp://HOST:PORT or tls://HOST:PORT; by default a socket private to this "
             "user"},
    {"device", "DEVICE", FLAG_TEXT, FIELD(device), "auto",
     .help = "auto, cpu or cuda:N; only auto falls back to the CPU"},
    {"stop-timeout", "TIME", FLAG_MILLISECONDS, FIELD(stop_timeout_ms), "30s", 1, DAY,
     .help = "how long accepted requests may take to finish after SIGTERM or SIGINT, and the saves "
             "that follow to make no progress"},

    {"device-memory", "SIZE", FLAG_CUSTOM, FIELD(device_memory), "50%", .read = read_budget,
     .heading = "Memory",
     .help = "all that is allocated on the device: a size, or a share of its free memory"},
    {"host-memory", "SIZE", FLAG_CUSTOM, FIELD(host_memory), "0", .read = read_budget,
     .help = "pinned host memory for states that the device has no room for: a size, or a share of "
             "the host's memory"},
    {"host-buffer-memory", "SIZE", FLAG_SIZE, FIELD(host_buffer_bytes), "4GiB", 0, 16 * TIB,
     .help = "pinned host memory for all callers' shared buffers; models, pending drafts, and "
             "attachments and files in transit, may each take as much again"},
    {"delete-after", "TIME", FLAG_MILLISECONDS, FIELD(delete_after_ms), "0", 0, 3650 * DAY,
     .help = "delete a sequence with its saves, or a shared prefix, once it has been idle this "
             "long; 0 is never"},
    {"defer-writes", NULL, FLAG_SWITCH, FIELD(defer_writes), "yes",
     .help = "on a GPU, spare large batches of steps most writes to their states; a slot then "
             "takes a fifth to a third more device memory"},

    {"state-dir", "DIR", FLAG_PATH, FIELD(state_dir), .heading = "Storage",
     .help = "the folder for saves and for the disk tier; without one, nothing is stored"},
    {"disk-space", "SIZE", FLAG_CUSTOM, FIELD(disk_space), "80%", .read = read_budget,
     .help = "what its files may take: a size, or a share of the free space"},
    {"keep-saves", "N", FLAG_COUNT, FIELD(keep_saves), "4", 1, 1024,
     .help = "saves kept for each sequence; automatic ones never push out those asked for"},
    {"auto-save", NULL, FLAG_SWITCH, FIELD(auto_save), "yes",
     .help = "save a changed sequence within 10 s of coming to rest, and every minute while it is "
             "busy"},
    {"save-tokens", "N", FLAG_COUNT, FIELD(save_tokens), "0", 0, 0x1p40,
     .help = "save a sequence once it has taken this many tokens since its last save; 0 is never"},
    {"save-interval", "TIME", FLAG_MILLISECONDS, FIELD(save_interval_ms), "0", 0, 365 * DAY,
     .help = "save a sequence this long after its first unsaved change; 0 is never"},

    {"store", "URL", FLAG_TEXT, FIELD(store), .heading = "Object store",
     .help = "s3://BUCKET/PREFIX, which daemons share as the tier below their disks"},
    {"store-endpoint", "URL", FLAG_TEXT, FIELD(store_endpoint),
     .help = "its server, in place of AWS_ENDPOINT_URL"},
    {"store-addressing", "auto|path|virtual", FLAG_CHOICE, FIELD(store_addressing), "auto",
     .help =
         "whether the bucket is in the path or the host name; auto is virtual for Amazon alone"},
    {"store-timeout", "TIME", FLAG_MILLISECONDS, FIELD(store_timeout_ms), "20s", 100, HOUR,
     .help = "how long a request that needs the store may wait, and a transfer may stall"},
    {"store-check-timeout", "TIME", FLAG_MILLISECONDS, FIELD(store_check_ms), "0", 0, HOUR,
     .help = "after this, go on without the store when opening a sequence that is here or making a "
             "new one, though the store may have a newer state; 0 is never"},
    {"store-after", "TIME", FLAG_MILLISECONDS, FIELD(store_after_ms), "0", 0, 365 * DAY,
     .help = "move a sequence that has been idle this long to the store; 0 is never"},
    {"store-drain", NULL, FLAG_SWITCH, FIELD(store_drain), "yes",
     .help = "upload every sequence at a clean stop"},
    {"store-abandoned-after", "TIME", FLAG_MILLISECONDS, FIELD(store_abandoned_ms), "1h",
     2 * SECOND, 365 * DAY,
     .help = "the age at which unfinished uploads are removed; the same on every daemon"},

    {"max-sequences", "N", FLAG_COUNT, FIELD(max_sequences), "65536", 1, 16777216,
     .heading = "Limits",
     .help = "slots on the device; with no other tier, sequences that may exist at once"},
    {"max-message-size", "SIZE", FLAG_SIZE, FIELD(max_message_bytes), "64MiB", 64 * KIB, GIB,
     .help = "the largest request; clients split longer chunks"},
    {"max-connections", "N", FLAG_COUNT, FIELD(max_connections), "4096", 1, 1048576,
     .help = "callers that may be connected at once"},
    {"max-in-flight", "N", FLAG_COUNT, FIELD(max_in_flight), "64", 1, 4096,
     .help = "requests that one caller may have unanswered"},
    {"max-queued-requests", "N", FLAG_COUNT, FIELD(max_queued_requests), "16384", 1, 16777216,
     .help = "unanswered requests of all callers; past it, those with more than an equal share get "
             "busy"},
    {"max-queued-size", "SIZE", FLAG_SIZE, FIELD(max_queued_bytes), "4GiB", 64 * KIB, 16 * TIB,
     .help = "the same for the requests' bytes"},
    {"max-queue-time", "TIME", FLAG_MILLISECONDS, FIELD(max_queue_ms), "20s", 1, DAY,
     .help = "an advance that has waited this long for room on the device gets busy"},
    {"reply-timeout", "TIME", FLAG_MILLISECONDS, FIELD(reply_timeout_ms), "30s", 1, DAY,
     .help = "a caller that leaves replies waiting this long is disconnected"},

    {"allow-users", "LIST", FLAG_TEXT, FIELD(allow_users), .heading = "Access",
     .help = "names or ids of further users who may connect to the Unix socket"},
    {"attach-users", "LIST", FLAG_TEXT, FIELD(attach_users),
     .help = "further users who may also attach, and so read and write every sequence"},
    {"token-file", "FILE", FLAG_PATH, FIELD(token_file),
     .help =
         "demand one of this file's tokens of every caller; a line is TOKEN, or TENANT = TOKEN"},
    {"attach-tenants", "LIST", FLAG_TEXT, FIELD(attach_tenants),
     .help = "named tenants that may attach, and so read and write every tenant's sequences"},
    {"tls-cert", "FILE", FLAG_PATH, FIELD(tls_cert),
     .help = "the certificate chain for tls://, in PEM form"},
    {"tls-key", "FILE", FLAG_PATH, FIELD(tls_key),
     .help = "its private key, unless that is in the same file"},
    {"insecure", NULL, FLAG_SWITCH, FIELD(insecure), "no",
     .help = "listen beyond loopback even without a token and TLS"},

    {"metrics", "HOST:PORT", FLAG_TEXT, FIELD(metrics), .heading = "Monitoring",
     .help = "serve /metrics, /healthz and /readyz over HTTP; PORT alone is loopback, and :PORT "
             "every interface"},
    {"slow-request", "TIME", FLAG_MILLISECONDS, FIELD(slow_request_ms), "1s", 0, DAY,
     .help = "log requests that take this long, up to 10 in a second"},
    {"log-format", "text|json", FLAG_CHOICE, FIELD(log_format), "text",
     .help = "of the lines on standard error"},
    {"log-level", "info|warning|error", FLAG_CHOICE, FIELD(log_level), "info",
     .help = "the least that is logged"},

    {"config", "FILE", FLAG_PATH, FIELD(config), .heading = "The program",
     .help = "read options from this file"},
    {"print-config", NULL, FLAG_ACTION, FIELD(print_config),
     .help = "check the options, the token file and the certificate, print each option with its "
             "source, and exit"},
    {"reference", NULL, FLAG_ACTION, FIELD(reference),
     .help = "print this reference as Markdown, and exit"},
    {"help", NULL, FLAG_ACTION, FIELD(help), .help = "print the options and exit"},
    {"version", NULL, FLAG_ACTION, FIELD(version), .help = "print the version and exit"},
    {0},
};
