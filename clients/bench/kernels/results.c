#include "clients/bench/kernels/results.h"

#include "protocol/base/dtype.h"

#include <math.h>
#include <string.h>

enum {
    LABEL_BYTES = 64,
    MAX_COLUMNS = 12 + CASE_MAX_PEERS
};

static int32_t length_of(const struct lengths *lengths, int32_t sequence)
{
    return lengths->cu_seqlens[sequence + 1] - lengths->cu_seqlens[sequence];
}

/* Equal neighbours are joined, as in 8x1024+7. */
static json_t *label_lengths(const struct lengths *lengths)
{
    char label[LABEL_BYTES] = "";
    for (int32_t first = 0, end = 0, used = 0; first < lengths->sequences; first = end) {
        if (used > LABEL_BYTES - 24)
            return json_sprintf("%s+...", label + 1);
        while (end < lengths->sequences && length_of(lengths, end) == length_of(lengths, first))
            end++;
        used += end - first > 1 ? sprintf(label + used, "+%dx", end - first)
                                : sprintf(label + used, "+");
        used += sprintf(label + used, "%d", length_of(lengths, first));
    }
    return json_string(label + 1);
}

json_t *results_add_case(const struct report *report, const struct case_list *list,
                         const struct bench_case *added)
{
    const struct op_shape *shape = &added->shape;
    json_t *peers = json_object();
    json_t *lengths = json_array();
    for (int peer = 0; peer < list->peer_count; peer++)
        if (added->peer_us[peer] > 0)
            json_object_set_new(peers, list->peers[peer].text, json_real(added->peer_us[peer]));
    for (int32_t i = 0; i < added->lengths.sequences; i++)
        json_array_append_new(lengths, json_integer(length_of(&added->lengths, i)));
    json_t *row = json_pack(
        "{ss ss si si si si si si ss so so so}", "mode",
        added->decode_layers ? "decode" : "prefill", "op", op_describe(shape->kind)->name,
        "key_heads", shape->key_heads, "value_heads", shape->value_heads, "key_dim", shape->key_dim,
        "value_dim", shape->value_dim, "num_householder", op_default_options(shape).householders,
        "conv_width", shape->conv_width, "state_type", dtype_name(shape->state_type), "lengths",
        lengths, "label", label_lengths(&added->lengths), "peers_us", peers);
    if (added->decode_layers)
        report_add(row, "{si si}", "layers", added->decode_layers, "batch",
                   added->lengths.sequences);
    json_array_append_new(json_object_get(report->root, "cases"), row);
    return row;
}

/*
 * A chunk has two products with the state, one with its keys and one with its values. The delta
 * term adds one of each, and a second write of rank two as much again and a third pair.
 */
static double multiply_adds(const struct bench_case *prefill)
{
    const struct op_shape *shape = &prefill->shape;
    const struct op_descriptor *op = op_describe(shape->kind);
    const double chunk = ADVANCE_CHUNK_TOKENS;
    const double k = shape->key_dim;
    const double v = shape->value_dim;
    double chunks = 0;
    for (int32_t i = 0; i < prefill->lengths.sequences; i++)
        chunks += ceil(length_of(&prefill->lengths, i) / chunk);
    const double more = op->rank_two ? 2 : op->delta;
    const double pairs = 1 + more + op->rank_two;
    const double rows =
        chunks * chunk * shape->value_heads * op_default_options(shape).householders;
    return rows * ((2 + more) * k * v + pairs * chunk * (k + v));
}

static void add_ratios(const struct report *report, const struct kernel_settings *settings,
                       const struct bench_case *measured, json_t *row)
{
    const double time_us = report_figure(row, "time_us");
    const double copy_share =
        report_figure(row, "gb_per_s") / report_figure(report->root, "copy_gb_per_s");
    json_t *speedups = json_object();
    for (int peer = 0; peer < settings->list.peer_count; peer++)
        if (measured->peer_us[peer] > 0)
            json_object_set_new(speedups, settings->list.peers[peer].text,
                                report_real(measured->peer_us[peer] / time_us));
    report_add(row, "{so so}", "copy_share", report_real(copy_share), "speedups", speedups);
    if (settings->tflops == 0)
        return;
    const double products_us =
        measured->decode_layers ? 0 : 2e-6 * multiply_adds(measured) / settings->tflops;
    const double floor_us = fmax(copy_share * time_us, products_us);
    report_add(row, "{so so}", "floor_us", report_real(floor_us), "floor_share",
               report_real(floor_us / time_us));
}

static void choose_columns(const struct kernel_settings *settings, bool decode,
                           struct column columns[MAX_COLUMNS])
{
    *columns++ = (struct column){"heads", -7, "{key_heads:.0f}/{value_heads:.0f}"};
    *columns++ = decode ? (struct column){"batch", -18, "{batch:.0f}"}
                        : (struct column){"lengths", -18, "{label}"};
    *columns++ = (struct column){"kernel", -12, "{kernel}"};
    *columns++ = (struct column){"us", 9, "{time_us:.2f}"};
    *columns++ = (struct column){"o error", 8, "{check/output_error:.2e}"};
    *columns++ = (struct column){"S error", 8, "{check/state_error:.2e}"};
    if (settings->tflops > 0)
        *columns++ = (struct column){"of floor", 8, "{floor_share:.1%}"};
    if (decode) {
        *columns++ = (struct column){"GB/s", 7, "{gb_per_s:.0f}"};
        *columns++ = (struct column){"of copy", 8, "{copy_share:.1%}"};
    }
    for (int peer = 0; !decode && peer < settings->list.peer_count; peer++, columns++) {
        const char *name = settings->list.peers[peer].text;
        columns->width = (int)fmax(6, (double)strlen(name));
        snprintf(columns->heading, sizeof columns->heading, "%s", name);
        snprintf(columns->pattern, sizeof columns->pattern, "{speedups/%s:.2f}x", name);
    }
}

/* Whatever sets a row apart from the gated delta rule at 128 x 128, and what went wrong with it. */
static struct report_text remark_on(const struct op_shape *shape, const json_t *row)
{
    char pattern[256];
    snprintf(pattern, sizeof pattern, "%s%s%s%s%s%s%s",
             shape->kind != OP_GATED_DELTA_RULE ? "  {op}" : "",
             shape->householders ? " x{num_householder}" : "",
             shape->key_dim != 128 || shape->value_dim != 128 ? " K={key_dim} V={value_dim}" : "",
             shape->conv_width ? " conv={conv_width}" : "",
             shape->state_type != RECURD_F32 ? " {state_type} state" : "",
             json_is_false(report_find(row, "check/within_bounds")) ? "  OUT OF BOUNDS" : "",
             json_object_get(row, "failure") ? "  FAILED: {failure}" : "");
    return report_format(row, pattern);
}

void results_finish_case(const struct report *report, const struct kernel_settings *settings,
                         const struct bench_case *finished, json_t *row)
{
    const bool decode = finished->decode_layers > 0;
    struct column columns[MAX_COLUMNS] = {0};
    choose_columns(settings, decode, columns);
    if (finished == settings->list.cases || decode != (finished[-1].decode_layers > 0)) {
        report_print(report, row, decode ? "\ndecode, per layer of {layers}" : "\nprefill");
        report_headings(report, columns);
    }
    if (json_object_get(row, "time_us"))
        add_ratios(report, settings, finished, row);
    report_row(report, columns, row, remark_on(&finished->shape, row).text);

    const json_t *profile = json_object_get(row, "profile");
    const json_t *stages = json_object_get(profile, "stages");
    if (!profile)
        return;
    report_print(report, NULL, "       ");
    for (size_t i = 0; i < json_array_size(stages); i++)
        report_print(report, json_array_get(stages, i), " {name} {time_us:.1f} us,");
    report_print(report, profile,
                 " warmed up {warmed_up}, corrected {corrected}, careful {careful_chunks}\n");
}

void results_summarise(const struct report *report, const struct case_list *list)
{
    const json_t *rows = json_object_get(report->root, "cases");
    json_t *summaries = json_object();
    json_object_set_new(report->root, "speedups", summaries);
    for (const struct csv_name *peer = list->peers; peer < list->peers + list->peer_count; peer++) {
        double log_sum = 0;
        double least = INFINITY;
        int count = 0;
        for (size_t i = 0; i < json_array_size(rows); i++) {
            const double speedup =
                report_figure(json_object_get(json_array_get(rows, i), "speedups"), peer->text);
            if (speedup > 0) {
                log_sum += log(speedup);
                least = fmin(least, speedup);
                count++;
            }
        }
        if (count == 0)
            continue;
        report_add(summaries, "{s{ss sf sf si}}", peer->text, "peer", peer->text, "geometric_mean",
                   exp(log_sum / count), "least", least, "cases", count);
        report_print(report, json_object_get(summaries, peer->text),
                     "over {peer}: geometric mean speedup {geometric_mean:.2f}x, least "
                     "{least:.2f}x, in {cases} cases\n");
    }
}
