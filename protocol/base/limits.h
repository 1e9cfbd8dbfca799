/* The protocol's fixed limits. A daemon announces its configurable ones in its greeting. */
#ifndef PROTOCOL_BASE_LIMITS_H
#define PROTOCOL_BASE_LIMITS_H

enum {
    PROTOCOL_VERSION = 1,
    POOL_LAYOUT_VERSION = 1, /* of a slot, which an attached caller's kernels must know */
    POOL_LAYOUT_WITH_RINGS = 2,
    LIMIT_TEXT_BYTES = 4096, /* any string */
    LIMIT_ID_BYTES = 1024,
    LIMIT_NAME_BYTES = 256, /* a model's name, and its revision */
    LIMIT_TOKEN_BYTES = 1024,
    LIMIT_TENANT_BYTES = 64,
    LIMIT_GREETING_BYTES = 4096, /* of any message before a token is accepted */
    LIMIT_LAYERS = 1024,
    LIMIT_ADVANCES = 256,          /* in one request */
    LIMIT_ROWS = 4096,             /* entries of `sequences`, summed over one request */
    LIMIT_BUFFERS = 1024,          /* of one tether */
    LIMIT_ATTACHMENTS = 1024,      /* of one checkpoint */
    LIMIT_PAGES = 8192,            /* likewise */
    LIMIT_CONTEXT_RANGES = 1024,   /* likewise */
    LIMIT_CONTEXT_BYTES = 128,     /* the value of one range */
    LIMIT_HOLDS = 4096,            /* of one connection */
    LIMIT_RANKS = 64,              /* models in one `match` */
    LIMIT_PIECE_BYTES = 192 << 10, /* of a parcel, and of a payload without one */
    LIMIT_DRAFT_TOKENS = 16,
    LIMIT_COMMIT_LAYERS = 16384, /* summed over the sequences of one commit */
    LIMIT_READY_TIMEOUT_MS = 600000,
    LIMIT_LIST_PAGE = 256,
    LIMIT_DEPTH = 16,       /* arrays and maps inside each other */
    LIMIT_VALUES = 1 << 17, /* msgpack values in one message */
};

#endif
