/* The flags of `recurd-bench load`, and what follows from them. */
#ifndef CLIENTS_BENCH_LOAD_SETTINGS_H
#define CLIENTS_BENCH_LOAD_SETTINGS_H

#include "clients/bench/harness/connection.h"
#include "clients/bench/harness/subcommand.h"
#include "clients/bench/load/trace.h"

enum workload {
    WORKLOAD_MIXED,
    WORKLOAD_DECODE,
    WORKLOAD_PREFILL,
    WORKLOAD_CHAT,
    WORKLOAD_TRACE
};

enum save_level {
    SAVE_NONE,
    SAVE_DISK,
    SAVE_STORE
};

struct load {
    struct options options;
    const char *url; /* NULL for the default */
    enum workload workload;
    enum path path;

    double rate; /* turns that arrive in a second; 0 is a closed loop */
    double seconds;
    int32_t requests;  /* turns for each caller, in place of `seconds` */
    double deadline_s; /* for a turn to begin, and for each request; or 0 */
    bool sweep;
    double step_target_s;
    double first_target_s;
    bool compare_alone;
    bool verify;
    bool overhead;
    const char *html_path;

    int32_t decode_streams;
    int32_t prefill_streams;
    int32_t batch;          /* sequences in a decode stream */
    int32_t prompt_tokens;  /* before such a stream decodes, and in each turn of a chat */
    int32_t prefill_tokens; /* the most that a request holds of one sequence */

    int32_t callers; /* of a chat or a trace */
    int32_t conversations;
    int32_t turns;
    int32_t prefix_tokens;
    int32_t *prefix; /* the ids of those tokens, with which every conversation begins */
    int32_t reply_tokens;
    double idle_s;
    enum save_level save; /* after each turn */
    int64_t kv_bytes;     /* of a token; with any, each turn ends with a checkpoint */
    int32_t page_tokens;

    const char *trace_path;
    double time_unit_s; /* 0 leaves it to the trace */
    double speed;
    bool dry_run;
    struct trace trace;
};

extern const struct flag load_flags[];

/* Sets the fields that have no value until the other flags are known. Call it before parsing. */
void load_init(void *context);

/* Reads the trace. Fails if that is wrong, or if flags contradict each other. */
recurd_status load_prepare(void *context, struct error *error);
void load_release(void *context);

/* Whether callers serve turns of conversations, rather than keeping sequences of their own. */
static inline bool load_has_conversations(const struct load *load)
{
    return load->workload == WORKLOAD_CHAT || load->workload == WORKLOAD_TRACE;
}

#endif
