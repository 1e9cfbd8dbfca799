/* recurd-bench load: measures a running daemon through librecurd. */
#ifndef CLIENTS_BENCH_LOAD_LOAD_H
#define CLIENTS_BENCH_LOAD_LOAD_H

#include "clients/bench/harness/visit.h"
#include "clients/bench/load/trace/trace.h"

enum load_workload {
    LOAD_MIXED,
    LOAD_DECODE,
    LOAD_PREFILL,
    LOAD_CHAT,
    LOAD_TRACE
};

enum load_path {
    LOAD_INLINE,
    LOAD_SHARED,
    LOAD_SHARED_DEVICE,
    LOAD_ATTACHED
};

/* Each ends with NULL. */
extern const char *const load_workloads[];
extern const char *const load_paths[];

/* What the flags say. */
struct load {
    const char *url; /* NULL for the default */
    enum load_workload workload;
    enum load_path path;

    const char *preset;
    struct op_shape shape;
    recurd_dtype dtype;
    int32_t layers;
    int32_t seed;

    int32_t decode_streams;
    int32_t prefill_streams;
    int32_t batch;          /* sequences in a decode stream */
    int32_t prompt_tokens;  /* before such a stream decodes, and in each turn of a chat */
    int32_t prefill_tokens; /* the most that a request holds of one sequence */

    int32_t callers; /* of a chat or a trace */
    int32_t conversations;
    int32_t turns;
    int32_t prefix_tokens;
    int32_t reply_tokens;
    double idle_s;
    const char *durability; /* of a save after each turn, or NULL */

    const char *trace_path;
    double time_unit_s; /* 0 leaves it to the trace */
    double speed;
    struct trace trace;

    double rate; /* turns that arrive in a second; 0 is a closed loop */
    double seconds;
    int32_t requests;  /* turns for each caller, in place of `seconds` */
    double deadline_s; /* for a turn to begin, and for each request; or 0 */
    double step_target_s;
    double first_target_s;

    bool sweep;
    bool compare_alone;
    bool verify;
    bool overhead;
    bool dry_run;
    bool json;
    bool help;
    const char *html_path;
    char model[VISIT_NAME_BYTES]; /* this run's own, and the prefix of its sequences' ids */
};

extern const char load_help[];

/* Reads the flags, and the trace that they name, which is then the caller's to free. */
recurd_status load_parse(int argc, char **argv, struct load *load, struct error *error);

/* Whether callers serve turns of conversations, rather than keeping sequences of their own. */
static inline bool load_converses(const struct load *load)
{
    return load->workload == LOAD_CHAT || load->workload == LOAD_TRACE;
}

struct echo;
struct inputs;

/* Each adds its figures to `report`. The model is defined. */
recurd_status load_measure(struct inputs *inputs, recurd_client *client, json_t *report,
                           struct error *error);
recurd_status load_overhead(struct inputs *inputs, struct echo *echo, json_t *report,
                            struct error *error);
void load_print_overhead(const json_t *report);

#endif
