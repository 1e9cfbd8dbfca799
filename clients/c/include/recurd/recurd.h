/*
 * librecurd: the C client of the recurd daemon.
 *
 * Connect, define a model, open a sequence, and advance it chunk by chunk. Tensors travel inline,
 * in the messages; or lie in shared buffers; or stay with a caller that is attached to the pool.
 *
 * A function that can fail returns a status, and recurd_last_error() then gives the cause. Nothing
 * passed in is kept after a function returns, unless its comment says so. A struct that begins with
 * `size` must have it set to the struct's own size, also as an array element or to receive a
 * result; a field left zero takes its default. Threads may share a client, but then take turns:
 * give each its own to have them run at once.
 */
#ifndef RECURD_RECURD_H
#define RECURD_RECURD_H

#include <recurd/types.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define RECURD_API __attribute__((visibility("default")))

/* A C struct with its size set: RECURD_INIT(recurd_connect_options, .timeout_ms = 500). */
#define RECURD_INIT(type, ...) ((type){.size = sizeof(type), __VA_ARGS__})

typedef struct recurd_client recurd_client;
typedef struct recurd_model recurd_model;
typedef struct recurd_sequence recurd_sequence;
typedef struct recurd_call recurd_call;
typedef struct recurd_buffer recurd_buffer;
typedef struct recurd_attachment recurd_attachment;
typedef struct recurd_selection recurd_selection; /* of <recurd/transfer.h> */

RECURD_API const char *recurd_version(void);

/* The status as the protocol spells it, such as "not_found". */
RECURD_API const char *recurd_status_name(recurd_status status);

/* Why this thread's latest failed call failed. The next failure overwrites it. */
RECURD_API const char *recurd_last_error(void);

/* Clients */

typedef struct recurd_connect_options {
    size_t size;
    int64_t timeout_ms;  /* for connecting and for each request; 0 means 30 s, negative no limit */
    int64_t deadline_ms; /* as for recurd_set_deadline() */
    /* For a daemon that demands a token. With neither: RECURD_TOKEN, or else RECURD_TOKEN_FILE. */
    const char *token;
    const char *token_file;
    /* The PEM file of the authorities that tls:// trusts. NULL: RECURD_TLS_CA, or the system's. */
    const char *tls_ca;
} recurd_connect_options;

/*
 * `url` is "ipc://PATH", "tcp://HOST:PORT", either without its scheme, or "tls://HOST:PORT". NULL
 * means RECURD_URL from the environment, or else the daemon's default. `options` may be NULL. If
 * the connection breaks, the next call makes a new one; no request is ever sent twice.
 */
RECURD_API recurd_status recurd_connect(const char *url, const recurd_connect_options *options,
                                        recurd_client **client);

/* Handles and calls that remain stay usable, and keep the connection until the last has gone. */
RECURD_API void recurd_close(recurd_client *client);

RECURD_API void recurd_set_timeout(recurd_client *client, int64_t timeout_ms);

/*
 * From now on, an advance that cannot start within this time of reaching the daemon is refused with
 * RECURD_EXPIRED. 0 means no deadline. To repeat a call whose outcome is unknown, keep its
 * deadline.
 */
RECURD_API void recurd_set_deadline(recurd_client *client, int64_t deadline_ms);

RECURD_API const char *recurd_url(const recurd_client *client);
RECURD_API recurd_status recurd_ping(recurd_client *client);

typedef struct recurd_daemon_info {
    size_t size;
    char version[32];
    char device[16];          /* "cpu" or "cuda:N" */
    char device_name[128];    /* "NVIDIA H200" */
    char fallback_cause[160]; /* why the device is not a GPU, if that was left to the daemon */
    int64_t uptime_ms;
    int64_t connections;
    int64_t models;
    int64_t sequences;
    int64_t max_sequences;
    int64_t max_message_bytes;
    int64_t budget_bytes;   /* --device-memory: the next three, and device_buffer_bytes */
    int64_t overhead_bytes; /* the slot table, staging buffers and kernel workspace */
    int64_t slot_bytes;     /* held by sequences */
    int64_t free_bytes;
    int64_t requests; /* since the start, like those below */
    int64_t failures; /* replies whose status was not ok */
    int64_t launches;
    int64_t launched_rows; /* sequences, summed over launches */
    int64_t tokens;        /* summed over layers; attached callers' are not counted */
    int64_t leases;
    int64_t buffers;
    int64_t device_buffer_bytes;
    int64_t host_buffer_bytes;
    bool mps; /* the daemon is a client of NVIDIA's Multi-Process Service */
} recurd_daemon_info;

RECURD_API recurd_status recurd_info(recurd_client *client, recurd_daemon_info *info);

typedef void recurd_sample_fn(void *context, const char *name, double value);

/* Visits what /metrics shows. A name has its labels: recurd_errors_total{status="busy"}. */
RECURD_API recurd_status recurd_metrics(recurd_client *client, recurd_sample_fn *visit,
                                        void *context);

/* Tensors and options, by flash-linear-attention's names */

#define RECURD_MAX_RANK 4

/* Row-major, and in host memory unless the path says otherwise. No batch axis: [T, H, D]. */
typedef struct recurd_tensor {
    size_t size;
    const char *name; /* one of the operator's, such as "q" or "A_log" */
    recurd_dtype dtype;
    int32_t rank;
    int64_t shape[RECURD_MAX_RANK];
    const void *data;
    int64_t token_stride; /* elements from one token to the next; 0 is dense, as inline must be */
} recurd_tensor;

typedef struct recurd_option {
    const char *name; /* "scale", "use_qk_l2norm_in_kernel", ... */
    double value;     /* 0 or 1 for a flag */
} recurd_option;

/* Models */

typedef struct recurd_layer {
    size_t size;
    const char *op; /* "gated_delta_rule", "kda", "mamba2", "rwkv7", ... */
    int32_t key_heads;
    int32_t value_heads;
    int32_t key_dim;
    int32_t value_dim;
    const recurd_tensor *parameters; /* learned tensors, used where an advance sends none */
    size_t parameter_count;
    int32_t num_householder; /* of gated_delta_product; 0 leaves it to each advance */
    int32_t conv_width;      /* 0, or 2 to 4: a causal convolution with SiLU over q, k and v */
    int32_t spare_bytes;     /* kept with the state, as for RWKV's token shift; a multiple of 4 */
    recurd_dtype state_type; /* RECURD_F32, or RECURD_BF16 for half the memory and some drift */
} recurd_layer;

typedef struct recurd_model_definition {
    size_t size;
    const char *name;
    const char *revision; /* NULL means "" */
    const recurd_layer *layers;
    size_t layer_count;
    bool deterministic; /* results are bit-equal whatever the batch and the path */
} recurd_model_definition;

enum {
    RECURD_PRESET_BARE = 1 /* the recurrence alone: no convolution and no spare bytes */
};

/*
 * Describes a model's recurrent layers, `*count` alike, without asking a daemon. `source` is a
 * known model, such as "qwen3.5-9b"; or the path of a Hugging Face config.json or of its folder;
 * or, if it begins with '{', that file's text. The layer has no parameters, and its strings last
 * for good.
 */
RECURD_API recurd_status recurd_preset(const char *source, uint32_t flags, recurd_layer *layer,
                                       size_t *count);

/* The names of the known models, from index 0, and then NULL. */
RECURD_API const char *recurd_preset_name(size_t index);

/* Defining the same model again is harmless; a different one under its name is RECURD_CONFLICT. */
RECURD_API recurd_status recurd_define(recurd_client *client,
                                       const recurd_model_definition *definition,
                                       recurd_model **model);

/* A handle to a model that is defined already. */
RECURD_API recurd_status recurd_find_model(recurd_client *client, const char *name,
                                           recurd_model **model);

/* Makes the daemon forget a model. RECURD_CONFLICT while it has sequences. */
RECURD_API recurd_status recurd_undefine(recurd_client *client, const char *name);

/* The strings last as long as the handle. A layer's parameters are not reported. */
RECURD_API const char *recurd_model_name(const recurd_model *model);
RECURD_API const char *recurd_model_revision(const recurd_model *model);
RECURD_API bool recurd_model_deterministic(const recurd_model *model);
RECURD_API size_t recurd_model_layer_count(const recurd_model *model);
RECURD_API recurd_status recurd_model_layer(const recurd_model *model, size_t index,
                                            recurd_layer *layer);

/* Drops the handle, not the model. Its sequences' handles stay usable. */
RECURD_API void recurd_model_release(recurd_model *model);

/* Sequences */

enum {
    RECURD_OPEN_EXISTING = 1, /* RECURD_NOT_FOUND rather than create it */
    RECURD_OPEN_NEW = 2,      /* RECURD_CONFLICT rather than resume it */

    /*
     * If the call creates the sequence, the daemon never saves it by itself, and deletes it when
     * this client's connection closes, also because the process was killed.
     */
    RECURD_TEMPORARY = 4
};

/* Creates the sequence with a zero state, or resumes it. `id` is 1 to 1,024 bytes of UTF-8. */
RECURD_API recurd_status recurd_open(recurd_model *model, const char *id, uint32_t flags,
                                     recurd_sequence **sequence);

/* Drops the handle, not the sequence. */
RECURD_API void recurd_sequence_release(recurd_sequence *sequence);

RECURD_API const char *recurd_sequence_id(const recurd_sequence *sequence);

/* A layer's position when this handle last heard from the daemon; -1 for no such layer. */
RECURD_API int64_t recurd_position(const recurd_sequence *sequence, size_t layer);

/*
 * Asks the daemon where the sequence is, once the requests that it has accepted are done. This is
 * the way on from RECURD_TIMEOUT, RECURD_DISCONNECTED, RECURD_STALE and RECURD_ALREADY_APPLIED.
 * A leased sequence's positions are read from the device, and count the launches that have run.
 */
RECURD_API recurd_status recurd_refresh(recurd_sequence *sequence);

RECURD_API recurd_status recurd_delete(recurd_client *client, const char *id);

typedef struct recurd_sequence_info {
    size_t size;
    const char *id;
    const char *model;
    int64_t position; /* of the layer that is furthest behind */
    int64_t bytes;
    bool whole; /* every layer is at that position */
    bool poisoned;
    bool leased;
    bool lost;
    bool pinned;
    int32_t drafted;     /* the most tokens that wait for a commit in any layer */
    int64_t checkpoints; /* that a rewind can reach */
    int64_t saved;       /* the position of its latest save, or -1 */
    char tier[16];       /* the fastest that holds it: "device", "host", "disk" or "store" */
    int64_t held_bytes;  /* its state and all its checkpoints, with what it shares with others */
    int64_t idle_ms;     /* since its last use, or the daemon's start */
} recurd_sequence_info;

/* Returns false to stop the listing. `info` and its strings last until it returns. */
typedef bool recurd_list_fn(void *context, const recurd_sequence_info *info);

/* Visits the sequences of `model`, or all if that is NULL, in no particular order. */
RECURD_API recurd_status recurd_list(recurd_client *client, const char *model,
                                     recurd_list_fn *visit, void *context);

/* States */

enum {
    RECURD_STATE_V_FIRST = 1, /* [value_heads, V, K] rather than [value_heads, K, V] */
    RECURD_STATE_WINDOW = 2,  /* instead, the convolution's inputs: [conv_width - 1, channels] */
    RECURD_STATE_SPARE = 4    /* instead, the spare bytes, as the bits of [spare_bytes / 4] fp32 */
};

/* Copies a layer's state into `state`, which has room for `capacity` floats. */
RECURD_API recurd_status recurd_get_state(recurd_sequence *sequence, size_t layer, uint32_t flags,
                                          float *state, size_t capacity);

/* Replaces a layer's state, and its position unless that is negative. The name may be NULL. */
RECURD_API recurd_status recurd_set_state(recurd_sequence *sequence, size_t layer, uint32_t flags,
                                          const recurd_tensor *state, int64_t position);

/* Shared buffers: memory that the daemon allocates and this process maps. They need ipc. */

typedef enum recurd_memory {
    RECURD_MEMORY_HOST = 0,
    RECURD_MEMORY_DEVICE = 1 /* on the daemon's device; with a CPU daemon, host memory again */
} recurd_memory;

/* The buffer is all zero, and aligned to a page. It lasts until it is freed or the process ends. */
RECURD_API recurd_status recurd_buffer_create(recurd_client *client, recurd_memory memory,
                                              size_t bytes, recurd_buffer **buffer);

/* This process's own work on the buffer must be over. Calls that were submitted still finish. */
RECURD_API void recurd_buffer_free(recurd_buffer *buffer);

RECURD_API void *recurd_buffer_data(const recurd_buffer *buffer);
RECURD_API size_t recurd_buffer_bytes(const recurd_buffer *buffer);

/* "cpu", or "cuda:N" as this process numbers its GPUs. The string lasts as long as the buffer. */
RECURD_API const char *recurd_buffer_device(const recurd_buffer *buffer);

/* Advancing */

typedef enum recurd_path {
    RECURD_PATH_INLINE = 0,

    /*
     * The inputs and the output lie in the client's buffers, and belong to the daemon until
     * recurd_wait(); then any stream may use them. Parameters may be in ordinary host memory
     * instead, as cu_seqlens always is. No input is scanned: a NaN poisons its sequence.
     */
    RECURD_PATH_SHARED = 1
} recurd_path;

typedef struct recurd_advance_report {
    size_t size;
    char kernel[32];  /* what ran the longest slice, such as "hopper+cp"; empty if nothing ran */
    int64_t requests; /* more than 1 if the chunk was split to fit the message limit */
} recurd_advance_report;

typedef struct recurd_advance_args {
    size_t size;
    size_t layer;
    recurd_sequence *const
        *sequences; /* of one model; NULL marks padding, whose outputs are zero */
    size_t sequence_count;
    const int32_t *cu_seqlens; /* [sequence_count + 1]; may be NULL for one sequence */
    const recurd_tensor *inputs;
    size_t input_count;
    const recurd_option *options;
    size_t option_count;
    const char *kernel;           /* NULL or "auto", "cpu", "recurrent", "portable", "hopper" */
    const char *context_parallel; /* NULL or "auto", "on", "off" */

    void *output; /* receives [T, value_heads, V], of q's type */
    size_t output_bytes;
    recurd_status *statuses;       /* NULL, or receives one for each sequence */
    recurd_advance_report *report; /* may be NULL */

    recurd_path path;

    /*
     * Shared path: NULL if the inputs are ready, or the CUDA stream that is still writing them. The
     * call does not wait for that stream, but the daemon launches only when it has got this far.
     */
    void *stream;

    /*
     * Gives the outputs of up to 16 tokens for each sequence, but leaves the states and positions
     * as they are. The layer then takes nothing more until recurd_commit().
     */
    bool draft;
} recurd_advance_args;

/* CUDA's default stream, where NULL would mean none. */
#define RECURD_DEFAULT_STREAM ((void *)1)

/*
 * Advances one layer of the sequences by their packed tokens. A refused call changes nothing. If a
 * sequence fails later, that is the call's status, and `statuses` tells whose outputs are good.
 */
RECURD_API recurd_status recurd_advance(const recurd_advance_args *args);

/*
 * Sends an advance without waiting for its reply, though it may wait for earlier replies if the
 * daemon's limit on requests in flight is reached. The inputs are free again when it returns;
 * `output`, `statuses` and `report` must stay valid until recurd_wait(). Calls on one sequence and
 * layer run in order, and if one fails, so do those submitted behind it. Until it
 * has been waited for, a commit, checkpoint, save, fork, export or lease is RECURD_STALE too.
 */
RECURD_API recurd_status recurd_submit(const recurd_advance_args *args, recurd_call **call);

/*
 * Several advances of one client, such as a model's layers, in one request: all are accepted or
 * none. They are never split, so inline tensors must fit one message. All that name a stream must
 * name the same.
 */
RECURD_API recurd_status recurd_submit_many(const recurd_advance_args *args, size_t count,
                                            recurd_call **call);

/* Whether recurd_wait() would return at once. */
RECURD_API bool recurd_call_done(recurd_call *call);

/* Waits for the call, frees it and returns its status. Every call needs this, in any order. */
RECURD_API recurd_status recurd_wait(recurd_call *call);

/*
 * The attached path: this process maps the daemon's pool, leases sequences, and runs the kernels
 * itself. It needs ipc, and the daemon's user. A `stream` here is a cudaStream_t of the
 * attachment's device, NULL being the default one. On the CPU it is NULL, and work is done when its
 * call returns.
 */

typedef struct recurd_attach_options {
    size_t size;

    /* 0 means enough for context parallelism, and to convolve 8,192 tokens; negative means none. */
    int64_t workspace_bytes;
} recurd_attach_options;

/* `options` may be NULL. All that launches need is allocated here, in this process. */
RECURD_API recurd_status recurd_attach(recurd_model *model, const recurd_attach_options *options,
                                       recurd_attachment **attachment);

/*
 * Waits for `stream`, ends the leases that remain, and frees the handle whatever it returns.
 * If the stream cannot be waited for, the leases and the mapping last until the process ends.
 * Graphs that were captured through it must not be replayed afterwards.
 */
RECURD_API recurd_status recurd_detach(recurd_attachment *attachment, void *stream);

/* "cpu", or "cuda:N" as this process numbers its GPUs. It lasts as long as the attachment. */
RECURD_API const char *recurd_attachment_device(const recurd_attachment *attachment);

/*
 * Takes the sole right to change a sequence, once what was sent for it is done, and gives its slot.
 * Until the lease ends, the daemon answers RECURD_LEASED to whatever would read or change its
 * state, but for this handle's checkpoints, saves, forks and exports. If this process ends first,
 * the sequence falls back to its last checkpoint, or else is RECURD_LOST. Leasing again gives the
 * same slot.
 */
RECURD_API recurd_status recurd_lease(recurd_attachment *attachment, recurd_sequence *sequence,
                                      int32_t *slot);

/*
 * Waits for `stream`, which must hold or follow all work on the slot, and gives the sequence back.
 * The handle then has its positions. RECURD_POISONED ends the lease too.
 */
RECURD_API recurd_status recurd_end_lease(recurd_attachment *attachment, recurd_sequence *sequence,
                                          void *stream);

/* Tensors, slots, cu_seqlens and the workspace are on the attachment's device. */
typedef struct recurd_launch_args {
    size_t size;
    size_t layer;

    /*
     * [sequence_count], read when the kernel runs. No slot may appear twice. One that is not leased
     * through this attachment by then, such as -1, is padding, whose outputs are zero.
     */
    const int32_t *slots;
    size_t sequence_count;

    /*
     * [sequence_count + 1], read when the kernel runs: from 0, never falling, and at most T. NULL
     * gives each sequence one token.
     */
    const int32_t *cu_seqlens;
    int32_t shortest; /* bounds on the lengths, which help to pick the kernel; 0 if unknown */
    int32_t longest;

    const recurd_tensor *inputs;
    size_t input_count;
    const recurd_option *options;
    size_t option_count;
    const char *kernel; /* as in recurd_advance_args, like the next */
    const char *context_parallel;

    void *output; /* receives [T, value_heads, V], dense and of q's type */
    size_t output_bytes;
    void *stream;

    /* NULL takes the attachment's, which serves one stream at a time. Aligned to 256 bytes. */
    void *workspace;
    size_t workspace_bytes;

    recurd_advance_report *report; /* may be NULL */

    /*
     * A draft gives the outputs of up to 16 tokens for each sequence, and changes no slot. To
     * commit it, launch the same inputs again with `kept`: [sequence_count] on the device, read
     * when the kernel runs. Each sequence then takes that many of its tokens, and `output` may be
     * NULL.
     */
    bool draft;
    const int32_t *kept;
} recurd_launch_args;

/*
 * Queues one layer's kernels on the stream. It sends nothing, allocates no device memory, takes no
 * lock of the client's and does not wait, so it can be captured in a CUDA graph.
 */
RECURD_API recurd_status recurd_launch(recurd_attachment *attachment,
                                       const recurd_launch_args *args);

/*
 * The workspace that this launch needs for its fastest plan, or 0 if the one that it would take is
 * large enough. It queues nothing.
 */
RECURD_API recurd_status recurd_launch_workspace_bytes(const recurd_attachment *attachment,
                                                       const recurd_launch_args *args,
                                                       size_t *bytes);

#ifdef __cplusplus
}
#endif

#include <recurd/cache.h>
#include <recurd/manage.h>

#endif
