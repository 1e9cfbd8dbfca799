/*
 * The requests and replies of the commands that work on whole sequences, and of drafts. Include
 * protocol/wire/command.h, not this file.
 *
 * A `sequence` here is a claim on every layer at once: its `changes` is the sum over the layers,
 * and all but its id is optional. A command that gives a sequence a new epoch is a repeat if the
 * same bytes gave it the present one; a `tag` tells two such requests apart.
 */
#ifndef PROTOCOL_WIRE_COMMAND_CACHE_H
#define PROTOCOL_WIRE_COMMAND_CACHE_H

/* Bytes in the message itself, or in a parcel: a piece of the daemon's memory of any size. */
struct payload {
    struct wire_bytes data;
    uint64_t parcel;
    int64_t bytes; /* of the parcel, or of what was written into a shared buffer */
};

/* The first upload under a number, which the caller chooses, makes the parcel. */
struct upload_request {
    uint64_t parcel;
    int64_t bytes; /* of the whole parcel */
    int64_t offset;
    struct wire_bytes data;
};

struct download_request {
    uint64_t parcel;
    int64_t offset;
    int64_t bytes;
};

struct download_reply {
    struct wire_bytes data;
};

struct discard_request {
    uint64_t parcel;
};

/* A tensor that travels with a checkpoint. Its type is spelt as in safetensors: "BF16", "U8". */
struct attachment_spec {
    const char *name;
    const char *dtype;
    struct wire_list shape; /* int64_t */
};

/* What a checkpoint carries besides the state. */
struct cargo {
    struct wire_bytes tokens; /* little-endian int32_t, one for each position */
    const char *salt;
    struct wire_list attachments; /* struct attachment_spec */
    struct payload payload;       /* their bytes, one after another */
};

/*
 * The request of `checkpoint` and of `save`. An `at` that lies ahead declares the checkpoint. One
 * that names a checkpoint adds to it: tokens or attachments that are given replace those it had.
 */
struct checkpoint_request {
    struct claim sequence;
    uint64_t tether; /* of the lease's holder, whose work on the slot is over */
    struct wire_optional at;
    struct cargo cargo;
    const char *durability; /* of a save: "disk", the default, or "store" */
    bool publish; /* a save with tokens goes to the store, as a prefix for other daemons */
};

struct checkpoint_reply {
    int64_t position;
    bool declared; /* it is filled as the layers pass the position */
};

struct fork_request {
    struct claim sequence;
    uint64_t tether;
    const char *id;          /* of the branch, which must not exist */
    struct wire_optional at; /* the position of one of the sequence's checkpoints */
};

/* Goes back to the latest checkpoint at or before `position`, or else to the start. */
struct rewind_request {
    struct claim sequence; /* must have the epoch */
    int64_t position;
};

/* Creates `id` at the longest checkpoint that `tokens` begins with. Without an id, only looks. */
struct lookup_request {
    const char *model;
    const char *revision;
    struct wire_bytes tokens;
    const char *salt;
    const char *id;
    uint64_t replaces; /* the epoch of a sequence of that id, which then gives way */
    uint64_t tag;
};

/* The reply of `fork`, `rewind`, `lookup` and `import`: where the sequence now stands. */
struct epoch_reply {
    uint64_t epoch;
    int64_t position;
    struct wire_list layers; /* struct standing */
    const char *tier;        /* where a checkpoint that `lookup` found lay */
};

/* The request of `checkpoints` and of `get_cargo`, whose reply is a struct cargo_reply. */
struct cargo_request {
    const char *id;
    uint64_t epoch;
    struct wire_optional at; /* absent means the latest checkpoint */
    bool tokens_only;
    uint64_t tether;
    int64_t buffer; /* 0, or one of the tether's buffers, into which the attachments are written */
};

struct cargo_reply {
    int64_t position;
    struct cargo cargo;
};

struct checkpoint_entry {
    int64_t position;
    const char *tier; /* the fastest that holds it: "device", "host", "disk" or "store" */
    bool saved;
    bool declared;
    bool has_tokens;
    int64_t attachment_bytes;
};

struct checkpoints_reply {
    struct wire_list checkpoints; /* struct checkpoint_entry, by position */
};

struct pin_request {
    const char *id;
    uint64_t epoch;
    bool pinned;
};

struct prefetch_request {
    struct wire_list ids; /* const char * */
    bool wait;            /* answer once they are on the device, not at once */
};

/* Answers once the sequence is in `tier`, "host" or "disk", and in no faster one. */
struct offload_request {
    const char *id;
    uint64_t epoch;
    const char *tier;
};

struct export_request {
    struct claim sequence;
    uint64_t tether;
    struct wire_optional at; /* a checkpoint's position; absent means the sequence as it is */
    bool state_v_first;
    const char *dtype; /* absent keeps each layer's own */
};

struct export_reply {
    int64_t position;
    struct payload file;
};

struct import_request {
    const char *model;
    const char *revision;
    const char *id;
    struct payload file;
    uint64_t replaces;
    uint64_t tag;
};

/* Keeps the first `tokens` of every layer's draft. The claim must have its epoch and changes. */
struct commit_entry {
    struct claim sequence;
    int32_t tokens;
};

/* Its reply has no outputs, and one result for each entry, with a standing for each layer. */
struct commit_request {
    struct wire_list commits; /* struct commit_entry */
};

struct stats_reply {
    struct wire_list counters; /* named int64_t */
};

#endif
