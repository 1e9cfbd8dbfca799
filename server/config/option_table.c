/* After a change here, run: build/bin/recurd --reference >docs/reference/options.md */
#include "server/config/option_table.h"

#define FIELD(name) offsetof(struct options, name)

const struct option option_table[] = {
    {"listen", "URL", OPTION_TEXT, FIELD(listen), .heading = "Serving",
     .help = "ipc://PATH, tcp://HOST:PORT or tls://HOST:PORT; by default a socket private to this "
             "user"},
    {"device", "DEVICE", OPTION_TEXT, FIELD(device), "auto",
     .help = "auto, cpu or cuda:N; only auto falls back to the CPU"},
    {"stop-timeout", "TIME", OPTION_DURATION, FIELD(stop_timeout_ms), "30s", "1ms", "24h",
     .help = "how long accepted requests may take to finish after SIGTERM or SIGINT, and the saves "
             "that follow to make no progress"},

    {"device-memory", "SIZE", OPTION_BUDGET, FIELD(device_memory), "50%", .heading = "Memory",
     .help = "all that is allocated on the device: a size, or a share of its free memory"},
    {"host-memory", "SIZE", OPTION_BUDGET, FIELD(host_memory), "0",
     .help = "pinned host memory for states that the device has no room for: a size, or a share of "
             "the host's memory"},
    {"host-buffer-memory", "SIZE", OPTION_SIZE, FIELD(host_buffer_bytes), "4GiB", "0", "16TiB",
     .help = "pinned host memory for all callers' shared buffers; pending drafts, and attachments "
             "and files in transit, may each take as much again"},
    {"delete-after", "TIME", OPTION_DURATION, FIELD(delete_after_ms), "0", "0", "87600h",
     .help = "delete a sequence, with its saves, once it has been idle this long; 0 is never"},
    {"defer-writes", "", OPTION_SWITCH, FIELD(defer_writes), "yes",
     .help = "on a GPU, spare large batches of steps most writes to their states; a slot then "
             "takes a fifth to a third more device memory"},

    {"state-dir", "DIR", OPTION_PATH, FIELD(state_dir), .heading = "Storage",
     .help = "the folder for saves and for the disk tier; without one, nothing is stored"},
    {"disk-space", "SIZE", OPTION_BUDGET, FIELD(disk_space), "80%",
     .help = "what its files may take: a size, or a share of the free space"},
    {"keep-saves", "N", OPTION_COUNT, FIELD(keep_saves), "4", "1", "1024",
     .help = "saves kept for each sequence; automatic ones never push out those asked for"},
    {"save-tokens", "N", OPTION_COUNT, FIELD(save_tokens), "0", "0", "1099511627776",
     .help = "save a sequence once it has taken this many tokens since its last save; 0 is never"},
    {"save-interval", "TIME", OPTION_DURATION, FIELD(save_interval_ms), "0", "0", "8760h",
     .help = "save a sequence this long after its first unsaved change; 0 is never"},

    {"store", "URL", OPTION_TEXT, FIELD(store), .heading = "Object store",
     .help = "s3://BUCKET/PREFIX, which daemons share as the tier below their disks"},
    {"store-endpoint", "URL", OPTION_TEXT, FIELD(store_endpoint),
     .help = "its server, in place of AWS_ENDPOINT_URL"},
    {"store-addressing", "auto|path|virtual", OPTION_CHOICE, FIELD(store_addressing), "auto",
     .help =
         "whether the bucket is in the path or the host name; auto is virtual for Amazon alone"},
    {"store-timeout", "TIME", OPTION_DURATION, FIELD(store_timeout_ms), "20s", "100ms", "1h",
     .help = "how long a request that needs the store may wait, and a transfer may stall"},
    {"store-check-timeout", "TIME", OPTION_DURATION, FIELD(store_check_ms), "1s", "1ms", "1h",
     .help = "the same for a request that can do without, such as opening a sequence that is here"},
    {"store-after", "TIME", OPTION_DURATION, FIELD(store_after_ms), "0", "0", "8760h",
     .help = "move a sequence that has been idle this long to the store; 0 is never"},
    {"store-drain", "", OPTION_SWITCH, FIELD(store_drain), "yes",
     .help = "upload every sequence at a clean stop"},
    {"store-abandoned-after", "TIME", OPTION_DURATION, FIELD(store_abandoned_ms), "1h", "2s",
     "8760h", .help = "the age at which unfinished uploads are removed; the same on every daemon"},

    {"max-sequences", "N", OPTION_COUNT, FIELD(max_sequences), "65536", "1", "16777216",
     .heading = "Limits",
     .help = "slots on the device; with no other tier, sequences that may exist at once"},
    {"max-message-size", "SIZE", OPTION_SIZE, FIELD(max_message_bytes), "64MiB", "64KiB", "1GiB",
     .help = "the largest request; clients split longer chunks"},
    {"max-connections", "N", OPTION_COUNT, FIELD(max_connections), "4096", "1", "1048576",
     .help = "callers that may be connected at once"},
    {"max-in-flight", "N", OPTION_COUNT, FIELD(max_in_flight), "64", "1", "4096",
     .help = "requests that one caller may have unanswered"},
    {"max-queued-requests", "N", OPTION_COUNT, FIELD(max_queued_requests), "16384", "1", "16777216",
     .help = "unanswered requests of all callers; past it, those with more than an equal share get "
             "busy"},
    {"max-queued-size", "SIZE", OPTION_SIZE, FIELD(max_queued_bytes), "4GiB", "64KiB", "16TiB",
     .help = "the same for the requests' bytes"},
    {"max-queue-time", "TIME", OPTION_DURATION, FIELD(max_queue_ms), "20s", "1ms", "24h",
     .help = "an advance that has waited this long for room on the device gets busy"},
    {"reply-timeout", "TIME", OPTION_DURATION, FIELD(reply_timeout_ms), "30s", "1ms", "24h",
     .help = "a caller that leaves replies waiting this long is disconnected"},

    {"allow-users", "LIST", OPTION_TEXT, FIELD(allow_users), .heading = "Access",
     .help = "names or ids of further users who may connect to the Unix socket"},
    {"attach-users", "LIST", OPTION_TEXT, FIELD(attach_users),
     .help = "further users who may also attach, and so read and write every sequence"},
    {"token-file", "FILE", OPTION_PATH, FIELD(token_file),
     .help =
         "demand one of this file's tokens of every caller; a line is TOKEN, or TENANT = TOKEN"},
    {"attach-tenants", "LIST", OPTION_TEXT, FIELD(attach_tenants),
     .help = "named tenants that may attach, and so read and write every tenant's sequences"},
    {"tls-cert", "FILE", OPTION_PATH, FIELD(tls_cert),
     .help = "the certificate chain for tls://, in PEM form"},
    {"tls-key", "FILE", OPTION_PATH, FIELD(tls_key),
     .help = "its private key, unless that is in the same file"},
    {"insecure", "", OPTION_SWITCH, FIELD(insecure), "no",
     .help = "listen beyond loopback even without a token and TLS"},

    {"metrics", "HOST:PORT", OPTION_TEXT, FIELD(metrics), .heading = "Monitoring",
     .help = "serve /metrics, /healthz and /readyz over HTTP; PORT alone is loopback, and :PORT "
             "every interface"},
    {"slow-request", "TIME", OPTION_DURATION, FIELD(slow_request_ms), "1s", "0", "24h",
     .help = "log requests that take this long, up to 10 in a second"},
    {"log-format", "text|json", OPTION_CHOICE, FIELD(log_format), "text",
     .help = "of the lines on standard error"},
    {"log-level", "info|warning|error", OPTION_CHOICE, FIELD(log_level), "info",
     .help = "the least that is logged"},

    {"config", "FILE", OPTION_PATH, FIELD(config), .heading = "The program",
     .help = "read options from this file"},
    {"print-config", "", OPTION_ACTION, FIELD(print_config),
     .help = "check the options, print each with its source, and exit"},
    {"reference", "", OPTION_ACTION, FIELD(reference),
     .help = "print this reference as Markdown, and exit"},
    {"help", "", OPTION_ACTION, FIELD(help), .help = "print the options and exit"},
    {"version", "", OPTION_ACTION, FIELD(version), .help = "print the version and exit"},
};

const size_t option_table_length = sizeof option_table / sizeof option_table[0];
