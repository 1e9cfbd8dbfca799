/*
 * librecurd's calls on whole sequences: checkpoints, saves, forks, rewinds, prefixes, tiers and
 * files. <recurd/recurd.h> includes this, and its conventions hold. Each call first waits for the
 * client's requests in flight. Options, and pointers for results that are numbers, may be NULL.
 */
#ifndef RECURD_CACHE_H
#define RECURD_CACHE_H

#include <recurd/recurd.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Checkpoints */

#define RECURD_BLOB_MAX_RANK 8

/* An attachment: a tensor in host memory that travels with a checkpoint, such as the caller's
 * notes. */
typedef struct recurd_blob {
    size_t size;
    const char *name;
    const char *dtype; /* as safetensors spells it, such as "BF16"; NULL for plain bytes */
    int32_t rank;      /* with the shape, it is read only if there is a dtype */
    int64_t shape[RECURD_BLOB_MAX_RANK];
    const void *data;
    size_t bytes;
} recurd_blob;

/*
 * What shaped a state besides the ids of some tokens, such as an image's hash or an adapter's name.
 * A checkpoint matches only where the ranges, cut off at its position, are the same.
 */
typedef struct recurd_context {
    int64_t start;
    int64_t end; /* 0 means that it does not end */
    const void *value;
    size_t bytes; /* 1 to 128 */
} recurd_context;

typedef struct recurd_checkpoint_options {
    size_t size;

    /*
     * NULL means where the sequence is. A position ahead declares the checkpoint, and each layer
     * fills its part as it passes, also in the middle of a chunk. The position of a checkpoint
     * that exists gives it these tokens or attachments, or saves it.
     */
    const int64_t *at;

    const int32_t *tokens; /* all the ids up to the position; they let recurd_lookup() find it */
    size_t token_count;
    const char *salt; /* only a look-up with the same salt finds it */
    const recurd_blob *attachments;
    size_t attachment_count;
    const char *durability; /* of a save: "disk", the default, or "store" */
    void *stream; /* if this handle holds a lease: waited for first, as by recurd_end_lease() */
    bool publish; /* a save with tokens goes to the store, as a prefix for other daemons */

    /*
     * True or false: a checkpoint with tokens stays when its sequence is deleted. `publish` implies
     * it. It is wide, so that it lies past the padding of the struct that older programs pass.
     */
    int64_t share;

    const recurd_context *context; /* of the tokens, in any order */
    size_t context_count;
    const recurd_selection *pages; /* NULL, or those of all the tokens; only missing ones move */
} recurd_checkpoint_options;

/* Makes an immutable copy. RECURD_NOT_WHOLE while the layers disagree or a draft is pending. */
RECURD_API recurd_status recurd_checkpoint(recurd_sequence *sequence,
                                           const recurd_checkpoint_options *options,
                                           int64_t *position);

/* The same, but once it returns, the checkpoint survives a kill or a power cut. */
RECURD_API recurd_status recurd_save(recurd_sequence *sequence,
                                     const recurd_checkpoint_options *options, int64_t *position);

typedef struct recurd_checkpoint_info {
    size_t size;
    int64_t position;
    char tier[16]; /* the fastest that holds it: "device", "host", "disk" or "store" */
    bool saved;
    bool declared; /* some layer has not reached it yet */
    bool has_tokens;
    int64_t attachment_bytes;
    int64_t page_bytes;
} recurd_checkpoint_info;

/* Returns false to stop the listing. */
typedef bool recurd_checkpoint_fn(void *context, const recurd_checkpoint_info *info);

/* Visits the checkpoints that a rewind can reach, by position. */
RECURD_API recurd_status recurd_list_checkpoints(recurd_sequence *sequence,
                                                 recurd_checkpoint_fn *visit, void *context);

/* What a checkpoint carries besides the state. The library allocates it, with all it points to. */
typedef struct recurd_cargo {
    int64_t position;
    const int32_t *tokens; /* NULL if it has none */
    size_t token_count;
    const recurd_blob *const *attachments; /* the data of each is aligned to its element */
    size_t attachment_count;
    const char *salt;              /* that the tokens were stored under; empty if none */
    const recurd_context *context; /* likewise, cut off at the position */
    size_t context_count;
} recurd_cargo;

enum {
    RECURD_CARGO_TOKENS_ONLY = 1
};

/* Of the checkpoint at `position`, or of the latest if that is negative. */
RECURD_API recurd_status recurd_get_cargo(recurd_sequence *sequence, int64_t position,
                                          uint32_t flags, recurd_cargo **cargo);

/*
 * The same, but the daemon puts the attachments straight into a shared buffer, which may be on its
 * GPU. They lie there one after another from the start, with no padding to align them. Nothing else
 * may use that part meanwhile, and a failure may leave anything in the buffer.
 */
RECURD_API recurd_status recurd_get_cargo_into(recurd_sequence *sequence, int64_t position,
                                               recurd_buffer *buffer, recurd_cargo **cargo);

RECURD_API void recurd_cargo_free(recurd_cargo *cargo);

/* Forks, rewinds and prefixes */

typedef struct recurd_fork_options {
    size_t size;
    const int64_t *at; /* the position of a checkpoint; NULL means where the sequence is */
    void *stream;      /* as for a checkpoint */
    bool temporary;    /* as for RECURD_TEMPORARY */
} recurd_fork_options;

/* Creates the sequence `id`, which shares the state until it is advanced. */
RECURD_API recurd_status recurd_fork(recurd_sequence *sequence, const char *id,
                                     const recurd_fork_options *options, recurd_sequence **branch);

/*
 * Goes back to the latest checkpoint at or before `position`, or else to the start, and says which
 * it `reached`. That also drops drafts, and heals a poisoned or lost sequence. Its other handles
 * are then RECURD_STALE until they are refreshed.
 */
RECURD_API recurd_status recurd_rewind(recurd_sequence *sequence, int64_t position,
                                       int64_t *reached);

typedef struct recurd_prefix {
    size_t size;
    const int32_t *tokens;
    size_t token_count;
    const char *salt;
    const recurd_context *context;
    size_t context_count;
} recurd_prefix;

enum {
    RECURD_REPLACE = 1 /* a sequence of that id and model gives way; else it is RECURD_CONFLICT */
};

/*
 * Creates the sequence `id` at the longest checkpoint whose tokens the prefix begins with, or at 0.
 * `matched` receives that position. With `id` and `sequence` NULL, it only looks. The flags are
 * RECURD_REPLACE and RECURD_TEMPORARY.
 */
RECURD_API recurd_status recurd_lookup(recurd_model *model, const char *id,
                                       const recurd_prefix *prefix, uint32_t flags,
                                       recurd_sequence **sequence, int64_t *matched);

/* Tiers */

/* Where the state lay when this handle was opened, looked up or refreshed; "" if it was new. */
RECURD_API const char *recurd_sequence_tier(const recurd_sequence *sequence);

/* A pinned sequence stays on the device. */
RECURD_API recurd_status recurd_pin(recurd_sequence *sequence, bool pinned);

enum {
    RECURD_PREFETCH_WAIT = 1 /* return once they are on the device, not at once */
};

/* Starts to bring sequences to the device, ahead of their next advance. */
RECURD_API recurd_status recurd_prefetch(recurd_client *client, const char *const *ids,
                                         size_t count, uint32_t flags);

/* Moves a sequence down to "host" or "disk" now, rather than when its room is needed. */
RECURD_API recurd_status recurd_offload(recurd_sequence *sequence, const char *tier);

/* `name` lasts until it returns. */
typedef void recurd_counter_fn(void *context, const char *name, int64_t value);

/* Visits the cache's counters, such as "host_used_bytes". */
RECURD_API recurd_status recurd_stats(recurd_client *client, recurd_counter_fn *visit,
                                      void *context);

/* State files */

typedef struct recurd_export_options {
    size_t size;
    const int64_t *at; /* as for a fork */
    bool state_v_first;
    const char *dtype; /* "fp32", "fp16" or "bf16"; NULL keeps each layer's own, and every bit */
    void *stream;
} recurd_export_options;

/* Gives the bytes of a safetensors file, to be freed with recurd_file_free(). */
RECURD_API recurd_status recurd_export(recurd_sequence *sequence,
                                       const recurd_export_options *options, void **file,
                                       size_t *bytes);
RECURD_API void recurd_file_free(void *file);

/* Creates the sequence `id` from such a file, which must be of this model and revision. */
RECURD_API recurd_status recurd_import(recurd_model *model, const char *id, const void *file,
                                       size_t bytes, uint32_t flags, recurd_sequence **sequence);

/* Drafts: see `draft` in recurd_advance_args */

/* Each sequence keeps the first `counts[i]` drafted tokens in every layer, and drops the rest. */
RECURD_API recurd_status recurd_commit(recurd_sequence *const *sequences, const int32_t *counts,
                                       size_t count);

/* The tokens of a layer's pending draft when this handle last heard; -1 if there is no such layer.
 */
RECURD_API int32_t recurd_drafted(const recurd_sequence *sequence, size_t layer);

#ifdef __cplusplus
}
#endif

#endif
