#include "clients/bench/kernels/report.h"

#include "protocol/base/dtype.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

enum {
    LABEL_BYTES = 64,
    LEADING_COLUMNS = 67, /* the width of a table up to the floors */
    FLOOR_COLUMNS = 9
};

static int32_t length_of(const struct lengths *lengths, int32_t sequence)
{
    return lengths->cu_seqlens[sequence + 1] - lengths->cu_seqlens[sequence];
}

static double geometric_mean(const struct speedups *speedups)
{
    return exp(speedups->log_sum / speedups->count);
}

/*
 * A chunk has two products with the state, one with its keys and one with its values. The delta
 * term adds one of each, and rwkv7's second write as much again and a third pair.
 */
static double floor_us(const struct report *report, const struct bench_case *measured,
                       const struct measurement *measurement)
{
    const double moving_us = measurement->time_us * measurement->gb_per_s / report->copy_gb_per_s;
    if (measured->decode_layers > 0)
        return moving_us;
    const double chunk = ADVANCE_CHUNK_TOKENS;
    const double k = measured->shape.key_dim;
    const double v = measured->shape.value_dim;
    double chunks = 0;
    for (int32_t i = 0; i < measured->lengths.sequences; i++)
        chunks += ceil(length_of(&measured->lengths, i) / chunk);
    const struct op_shape *shape = &measured->shape;
    const double more = shape->kind == OP_RWKV7 ? 2 : op_describe(shape->kind)->delta;
    const double pairs = 1 + more + (shape->kind == OP_RWKV7);
    const double rows =
        chunks * chunk * shape->value_heads * op_default_options(shape).householders;
    const double multiply_adds = rows * ((2 + more) * k * v + pairs * chunk * (k + v));
    return fmax(moving_us, 2e-6 * multiply_adds / report->settings->tflops);
}

/* Tables. */

static int floor_width(const struct report *report)
{
    return report->settings->tflops > 0 ? FLOOR_COLUMNS : 0;
}

static int peer_width(const struct report *report, int peer)
{
    const int width = (int)strlen(report->settings->list.peers[peer]) + 1;
    return width > 7 ? width : 7;
}

static void print_summary_row(const struct report *report, bool least)
{
    printf("%*s", LEADING_COLUMNS + floor_width(report),
           least ? "least speedup" : "geometric mean speedup");
    for (int peer = 0; peer < report->settings->list.peer_count; peer++) {
        const struct speedups *speedups = &report->peers[peer];
        if (speedups->count == 0)
            printf("%*s", peer_width(report, peer), "-");
        else
            printf("%*.2fx", peer_width(report, peer) - 1,
                   least ? speedups->least : geometric_mean(speedups));
    }
    putchar('\n');
}

static void end_table(struct report *report)
{
    if (report->table == TABLE_PREFILL && report->settings->list.peer_count > 0) {
        print_summary_row(report, false);
        print_summary_row(report, true);
    }
}

static void enter_table(struct report *report, const struct bench_case *next)
{
    const bool decode = next->decode_layers > 0;
    if (report->table == (decode ? TABLE_DECODE : TABLE_PREFILL))
        return;
    end_table(report);
    report->table = decode ? TABLE_DECODE : TABLE_PREFILL;

    if (decode)
        printf("\ndecode, per layer of %d; a copy moves %.0f GB/s\n", next->decode_layers,
               report->copy_gb_per_s);
    else if (floor_width(report))
        printf("\nprefill; floors at %.0f GB/s and %g TFLOPS\n", report->copy_gb_per_s,
               report->settings->tflops);
    else
        puts("\nprefill");
    printf("%-7s %-18s %-12s %9s %8s %8s", "heads", decode ? "batch" : "lengths", "kernel", "us",
           "o error", "S error");
    if (floor_width(report))
        printf("%*s", FLOOR_COLUMNS, "of floor");
    if (decode)
        printf(" %7s %8s", "GB/s", "of copy");
    for (int peer = 0; !decode && peer < report->settings->list.peer_count; peer++)
        printf("%*s", peer_width(report, peer), report->settings->list.peers[peer]);
    putchar('\n');
}

/* Equal neighbours are joined, as in 8x1024. */
static void label_lengths(const struct lengths *lengths, char label[LABEL_BYTES])
{
    int used = 0;
    for (int32_t first = 0, end = 0; first < lengths->sequences; first = end) {
        if (used > LABEL_BYTES - 24) {
            snprintf(label + used, LABEL_BYTES - used, "+...");
            return;
        }
        while (end < lengths->sequences && length_of(lengths, end) == length_of(lengths, first))
            end++;
        if (first > 0)
            label[used++] = '+';
        if (end - first > 1)
            used += snprintf(label + used, LABEL_BYTES - used, "%dx", end - first);
        used += snprintf(label + used, LABEL_BYTES - used, "%d", length_of(lengths, first));
    }
}

static void begin_row(struct report *report, const struct bench_case *next)
{
    char heads[LABEL_BYTES];
    char lengths[LABEL_BYTES];
    snprintf(heads, sizeof heads, "%d/%d", next->shape.key_heads, next->shape.value_heads);
    if (next->decode_layers > 0)
        snprintf(lengths, sizeof lengths, "%d", next->lengths.sequences);
    else
        label_lengths(&next->lengths, lengths);
    enter_table(report, next);
    printf("%-7s %-18s ", heads, lengths);
}

static void print_stages(const struct advance_profile *profile)
{
    printf("       ");
    for (int i = 0; i < profile->stage_count; i++)
        printf(" %s %.1f us,", profile->stages[i].name, profile->stages[i].elapsed_us);
    printf(" warmed up %d, corrected %d, careful %d\n", profile->warmed_up, profile->corrected,
           profile->careful_chunks);
}

/* Whatever sets it apart from the gated delta rule at 128 x 128. */
static void print_shape(const struct op_shape *shape)
{
    const bool square = shape->key_dim == 128 && shape->value_dim == 128;
    if (shape->kind != OP_GATED_DELTA_RULE)
        printf("  %s", op_describe(shape->kind)->name);
    else if (!square)
        putchar(' ');
    if (shape->householders > 0)
        printf(" x%d", shape->householders);
    if (!square)
        printf(" K=%d V=%d", shape->key_dim, shape->value_dim);
    if (shape->conv_width > 0)
        printf(" conv=%d", shape->conv_width);
    if (shape->state_type != RECURD_F32)
        printf(" %s state", dtype_name(shape->state_type));
}

static void print_row(struct report *report, const struct bench_case *measured,
                      const struct measurement *measurement)
{
    const struct check *check = &measurement->check;
    begin_row(report, measured);
    printf("%-12s %9.*f", measurement->kernel, measurement->time_us < 10 ? 2 : 1,
           measurement->time_us);
    if (check->head_count > 0)
        printf(" %8.2e %8.2e", check->output_error, check->state_error);
    else
        printf(" %8s %8s", "-", "-");

    if (floor_width(report))
        printf("%*.1f%%", FLOOR_COLUMNS - 1,
               100 * floor_us(report, measured, measurement) / measurement->time_us);
    if (report->table == TABLE_DECODE)
        printf(" %7.0f %7.1f%%", measurement->gb_per_s,
               100 * measurement->gb_per_s / report->copy_gb_per_s);
    for (int i = 0; report->table == TABLE_PREFILL && i < report->settings->list.peer_count; i++) {
        if (measured->peer_us[i] > 0)
            printf("%*.2fx", peer_width(report, i) - 1,
                   measured->peer_us[i] / measurement->time_us);
        else
            printf("%*s", peer_width(report, i), "-");
    }
    print_shape(&measured->shape);
    puts(check->head_count > 0 && !check->within_bounds ? "  OUT OF BOUNDS" : "");
    if (report->settings->stages)
        print_stages(&measurement->profile);
}

/* JSON. */

static json_t *number_or_null(double value)
{
    return isfinite(value) ? json_real(value) : json_null();
}

static json_t *append_case(json_t *root, const struct case_list *list,
                           const struct bench_case *next)
{
    json_t *peers = json_object();
    for (int peer = 0; peer < list->peer_count; peer++)
        if (next->peer_us[peer] > 0)
            json_object_set_new(peers, list->peers[peer], json_real(next->peer_us[peer]));

    const struct op_shape *shape = &next->shape;
    json_t *lengths = json_array();
    for (int32_t i = 0; i < next->lengths.sequences; i++)
        json_array_append_new(lengths, json_integer(length_of(&next->lengths, i)));
    json_t *row =
        json_pack("{ss si si si si so}", "mode", next->decode_layers ? "decode" : "prefill",
                  "key_heads", shape->key_heads, "value_heads", shape->value_heads, "key_dim",
                  shape->key_dim, "value_dim", shape->value_dim, "lengths", lengths);
    json_object_update_new(row, json_pack("{ss si si ss}", "op", op_describe(shape->kind)->name,
                                          "num_householder", op_default_options(shape).householders,
                                          "conv_width", shape->conv_width, "state_type",
                                          dtype_name(shape->state_type)));
    if (next->decode_layers > 0)
        json_object_set_new(row, "layers", json_integer(next->decode_layers));
    json_object_set_new(row, "peers_us", peers);
    json_array_append_new(json_object_get(root, "cases"), row);
    return row;
}

static json_t *describe_check(const struct check *check)
{
    json_t *heads = json_array();
    for (int32_t i = 0; i < check->head_count; i++)
        json_array_append_new(heads, json_integer(check->heads[i]));
    return json_pack("{so so so sb}", "heads", heads, "output_error",
                     number_or_null(check->output_error), "state_error",
                     number_or_null(check->state_error), "within_bounds", check->within_bounds);
}

static json_t *describe_profile(const struct advance_profile *profile)
{
    json_t *stages = json_array();
    for (int i = 0; i < profile->stage_count; i++)
        json_array_append_new(stages, json_pack("{ss sf}", "name", profile->stages[i].name,
                                                "time_us", profile->stages[i].elapsed_us));
    return json_pack("{so si si si}", "stages", stages, "warmed_up", profile->warmed_up,
                     "corrected", profile->corrected, "careful_chunks", profile->careful_chunks);
}

static void append_row(const struct report *report, const struct bench_case *measured,
                       const struct measurement *measurement)
{
    json_t *row = append_case(report->json, &report->settings->list, measured);
    json_object_set_new(row, "kernel", json_string(measurement->kernel));
    json_object_set_new(row, "time_us", number_or_null(measurement->time_us));
    json_object_set_new(row, "gb_per_s", number_or_null(measurement->gb_per_s));
    if (report->settings->tflops > 0)
        json_object_set_new(row, "floor_us",
                            number_or_null(floor_us(report, measured, measurement)));
    if (measurement->check.head_count > 0)
        json_object_set_new(row, "check", describe_check(&measurement->check));
    if (report->settings->stages)
        json_object_set_new(row, "profile", describe_profile(&measurement->profile));
}

static void print_and_free(json_t *root)
{
    json_dumpf(root, stdout, JSON_REAL_PRECISION(7));
    putchar('\n');
    json_decref(root);
}

static void print_json(struct report *report)
{
    const struct case_list *list = &report->settings->list;
    json_t *speedups = json_object();
    for (int i = 0; i < list->peer_count; i++)
        if (report->peers[i].count > 0)
            json_object_set_new(speedups, list->peers[i],
                                json_pack("{sf sf si}", "geometric_mean",
                                          geometric_mean(&report->peers[i]), "least",
                                          report->peers[i].least, "cases", report->peers[i].count));
    json_object_set_new(report->json, "speedups", speedups);
    print_and_free(report->json);
}

void report_list(const struct case_list *list)
{
    json_t *root = json_pack("{s[]}", "cases");
    for (size_t i = 0; i < list->count; i++)
        append_case(root, list, &list->cases[i]);
    print_and_free(root);
}

/* Either. */

void report_begin(struct report *report, const struct kernel_settings *settings,
                  const struct device_info *device, double copy_gb_per_s)
{
    *report = (struct report){.settings = settings, .copy_gb_per_s = copy_gb_per_s};
    if (settings->json) {
        report->json =
            json_pack("{ss ss ss sf sb si s[]}", "device", device->id, "device_name", device->name,
                      "dtype", dtype_name(settings->dtype), "forgetting", settings->forgetting,
                      "l2norm", settings->l2norm, "seed", settings->seed, "cases");
        if (copy_gb_per_s > 0)
            json_object_set_new(report->json, "copy_gb_per_s", json_real(copy_gb_per_s));
        return;
    }
    printf("%s (%s), %s, %.4g%% of heads forget%s\n", device->id, device->name,
           dtype_name(settings->dtype), 100 * settings->forgetting,
           settings->l2norm ? ", L2 norm in the kernel" : "");
    if (*device->fallback_cause)
        printf("no GPU: %s\n", device->fallback_cause);
}

void report_case(struct report *report, const struct bench_case *measured,
                 const struct measurement *measurement)
{
    for (int peer = 0; peer < CASE_MAX_PEERS; peer++) {
        struct speedups *speedups = &report->peers[peer];
        const double speedup = measured->peer_us[peer] / measurement->time_us;
        if (speedup > 0) {
            speedups->log_sum += log(speedup);
            speedups->least = speedups->count++ ? fmin(speedups->least, speedup) : speedup;
        }
    }
    if (report->json)
        append_row(report, measured, measurement);
    else
        print_row(report, measured, measurement);
    fflush(stdout);
}

void report_failure(struct report *report, const struct bench_case *failed, const char *cause)
{
    if (report->json) {
        json_t *text = json_string(cause);
        json_object_set_new(append_case(report->json, &report->settings->list, failed), "failure",
                            text ? text : json_string("the cause is not UTF-8"));
        return;
    }
    begin_row(report, failed);
    printf("FAILED: %s", cause);
    print_shape(&failed->shape);
    putchar('\n');
    fflush(stdout);
}

void report_end(struct report *report)
{
    if (report->json)
        print_json(report);
    else
        end_table(report);
    fflush(stdout);
}
