#include "clients/bench/load/summary.h"

/* `rows` are labels and the keys of their percentiles. A row that has no samples is left out. */
static void print_latencies(const struct report *report, const struct report_line *rows)
{
    static const struct column columns[] = {{"latency", -12, "{0}"},
                                            {"p50", 9, "{1/p50:us}"},
                                            {"p90", 9, "{1/p90:us}"},
                                            {"p99", 9, "{1/p99:us}"},
                                            {"p99.9", 9, "{1/p99.9:us}"},
                                            {"max", 9, "{1/max:us}"},
                                            {""}};
    json_t *table = json_array();
    for (; rows->label; rows++) {
        json_t *percentiles = json_object_get(report->root, rows->pattern);
        if (json_is_object(percentiles))
            json_array_append_new(table, json_pack("[sO]", rows->label, percentiles));
    }
    report_table(report, columns, table);
    json_decref(table);
}

void summary_print_workload(const struct report *report)
{
    static const struct report_line lines[] = {
        {"workload", "{workload}, {path}, {callers} callers, open loop of {rate} turns/s"},
        {"workload", "{workload}, {path}, {callers} callers, closed loop"},
        {"highest rate",
         "{sweep/rate} turns/s meets the targets; a closed loop takes {sweep/capacity}"},
        {"highest rate",
         "none that was tried meets the targets; a closed loop takes {sweep/capacity}"},
        {"overload", "at twice that capacity, goodput is {sweep/overload_goodput_share:.0%} of its "
                     "peak of {sweep/peak_goodput} tokens/s"},
        {"prefills add", "{added_p99_us:us} to the p99 of a step"},
        {"turns",
         "{turns} in {seconds} s, {turns_per_s} a second; {unserved} more arrived and were "
         "not served"},
        {"tokens/s", "{decode_tokens_per_s} decode, {prefill_tokens_per_s} prefill"},
        {"opened from", "{tiers}"},
        {"prefix", "{prefixes}"},
        {"tokens saved", "{saved_tokens}"},
        {"stored", "{written_bytes:bytes} written, {uploaded_bytes:bytes} uploaded, at most "
                   "{peak_held_bytes:bytes} held; a token has {kv_bytes:bytes} of KV"},
        {"sequences", "at most {peak_sequences} in the daemon"},
        {"daemon",
         "at most {peak_resident_bytes:bytes} resident, and {peak_descriptors} descriptors"},
        {"daemon", "at most {peak_resident_bytes:bytes} resident"},
        {"errors", "{errors}"},
        {"errors", "none"},
        {"causes", "{causes}"},
        {"verified",
         "{verified/outputs} outputs against float64: error {verified/output_error:.2g}, "
         "bound {verified/output_bound}"},
        {0}};
    static const struct report_line latencies[] = {
        {"first output", "first_output_us"}, {"step", "step_us"}, {0}};
    static const struct column stage_columns[] = {{"stage", -8, "{name}"},
                                                  {"offered/s", 10, "{rate}"},
                                                  {"turns/s", 9, "{turns_per_s}"},
                                                  {"goodput", 10, "{goodput}"},
                                                  {"first p99", 10, "{first_output_us/p99:us}"},
                                                  {"step p50", 9, "{step_us/p50:us}"},
                                                  {"step p99", 9, "{step_us/p99:us}"},
                                                  {"memory", 10, "{peak_resident_bytes:bytes}"},
                                                  {"on target", 10, "{meets_targets}"},
                                                  {"errors", 8, "{errors}"},
                                                  {""}};
    const json_t *stages = json_object_get(report->root, "stages");
    report_lines(report, lines, report->root);
    print_latencies(report, latencies);
    if (json_array_size(stages) > 1)
        report_table(report, stage_columns, stages);
}

void summary_print_overhead(const struct report *report)
{
    static const struct report_line lines[] = {
        {"samples",
         "{samples} of each; a request has {request_bytes} bytes and its reply {reply_bytes}"},
        {"overhead", "request / (echo + kernel) is {ratio:.2f}, and (request - kernel) / echo is "
                     "{ratio_without_kernel:.2f}"},
        {"idle daemon", "{idle_cpu_percent:.3f}% of a core"},
        {"idle daemon", "not measured: that needs an ipc:// address"},
        {0}};
    static const struct report_line latencies[] = {
        {"request", "request_us"}, {"bare echo", "echo_us"}, {"kernel alone", "kernel_us"}, {0}};
    report_lines(report, lines, report->root);
    print_latencies(report, latencies);
}
