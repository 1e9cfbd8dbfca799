/*
 * `recurd-bench paths` measures every route at every size, on a daemon of its own or a running one.
 * A measurement that fails shows as a gap, and the others go on unless the daemon is gone.
 */
#include "clients/bench/harness/daemon_process.h"
#include "clients/bench/harness/program.h"
#include "clients/bench/harness/subcommand.h"
#include "clients/bench/load/routes.h"
#include "protocol/base/limits.h"
#include "protocol/base/text.h"

#include <math.h>

struct paths {
    struct options options;
    const char *device;
    const char *url;
    struct counts batches;  /* none leaves them to the kind of device */
    int32_t prefill_tokens; /* likewise if negative; 0 for no prefill */
    int32_t replays;

    struct session session;
    struct report report;
    json_t *failures;
    recurd_status fatal; /* a failure after which nothing more can be measured */
    double worst_error;
};

#define FIELD(member) FLAG_FIELD(struct paths, member)

static const struct flag flags[] = {
    {"device", "DEVICE", FLAG_TEXT, FIELD(device), .heading = "The run",
     .help = "for a daemon of its own: auto (the default), cpu or cuda:N"},
    {"url", "URL", FLAG_TEXT, FIELD(url), .help = "instead, a running daemon on this host"},
    {"batches", "N,N,...", FLAG_CUSTOM, FIELD(batches), .read = options_read_counts,
     .help = "sequences in a decode step (1,8,64,256; on the CPU 1,8)"},
    {"prefill-tokens", "N", FLAG_COUNT, FIELD(prefill_tokens), NULL, 0, 1 << 20,
     "0 for no prefill (8192; on the CPU 128)"},
    {"replays", "N", FLAG_COUNT, FIELD(replays), "1000", 0, INT32_MAX,
     "of the first batch's attached graph, before the daemon's positions are checked"},
    {"layers", "N", FLAG_COUNT, FIELD(options.model.layers), "24", 1, MODEL_MAX_LAYERS},
    {"dtype", "TYPE", FLAG_CUSTOM, FIELD(options.model.dtype), "bf16", .read = options_read_dtype,
     .help = "bf16, fp16 or fp32; gates and states are fp32"},
    {0},
};

static void init(void *context)
{
    ((struct paths *)context)->prefill_tokens = -1;
}

static recurd_status prepare(void *context, struct error *error)
{
    struct paths *self = context;
    if (self->url && self->device)
        return error_set(error, RECURD_INVALID,
                         "the daemon at --url has chosen its --device already");
    for (int32_t i = 0; i < self->batches.count; i++)
        if (self->batches.values[i] > LIMIT_ROWS)
            return error_set(error, RECURD_INVALID, "--batches: a request has at most %d sequences",
                             LIMIT_ROWS);
    return options_complete_model(&self->options, 0, error);
}

/* The time of a measurement that failed is NaN. */
static struct route_measurement measure(struct paths *self, struct route_measurement measurement)
{
    struct error error;
    if (self->fatal)
        return (struct route_measurement){.layer_us = NAN};
    const recurd_status status = route_measure(&self->session, &measurement, &error);
    if (status == RECURD_OK) {
        self->worst_error = fmax(self->worst_error, measurement.output_error);
        return measurement;
    }
    error_wrap(&error, "%s, %d x %d tokens", measurement.route->title, measurement.batch,
               measurement.length);
    text_make_printable(error.message);
    json_array_append_new(self->failures, json_string(error.message));
    if (status == RECURD_TIMEOUT || status == RECURD_UNAVAILABLE || status == RECURD_DISCONNECTED)
        self->fatal = status;
    return (struct route_measurement){.layer_us = NAN};
}

/* The JSON has an object for each batch, and the table a column. This prints one key of them all.
 */
static void print_decode_row(const struct paths *self, const char *title, const char *key,
                             const char *format)
{
    struct column columns[OPTIONS_MAX_COUNTS + 2] = {{"", -28}};
    snprintf(columns[0].pattern, sizeof columns->pattern, "%s", title);
    for (int32_t i = 0; i < self->batches.count; i++) {
        columns[i + 1].width = 9;
        snprintf(columns[i + 1].pattern, sizeof columns->pattern, "{decode/%d/%s:%s}", i, key,
                 format);
    }
    report_row(&self->report, columns, self->report.root, "");
}

static void measure_decodes(struct paths *self)
{
    json_t *rows = json_array();
    for (int32_t i = 0; i < self->batches.count; i++)
        json_array_append_new(rows, json_pack("{si}", "batch", self->batches.values[i]));
    json_object_set_new(self->report.root, "decode", rows);
    print_decode_row(self, "decode, us a layer; batch", "batch", ".0f");

    double layer_us[DECODE_ROUTE_COUNT][OPTIONS_MAX_COUNTS] = {0};
    for (int index = 0; index < DECODE_ROUTE_COUNT; index++) {
        const struct route *route = &decode_routes[index];
        for (int32_t i = 0; i < self->batches.count; i++) {
            const bool replays = index == DECODE_ATTACHED_GRAPH && i == 0;
            const struct route_measurement result =
                measure(self, (struct route_measurement){route, self->batches.values[i], 1,
                                                         replays ? self->replays : 0});
            layer_us[index][i] = result.layer_us;
            report_add(json_array_get(rows, i), "{so}", route->key, report_real(result.layer_us));
            if (replays)
                report_add(self->report.root, "{s{si sb sI}}", "replays", "count", self->replays,
                           "positions_right", result.position > 0, "position",
                           (json_int_t)result.position);
        }
        print_decode_row(self, route->title, route->key, ".2f");
    }
    for (int32_t i = 0; i < self->batches.count; i++)
        report_add(
            json_array_get(rows, i), "{so}", "ratio",
            report_real(layer_us[DECODE_ATTACHED_GRAPH][i] / layer_us[DECODE_PRIVATE_GRAPH][i]));
    print_decode_row(self, "attached over private", "ratio", ".3f");
}

static void measure_prefills(struct paths *self)
{
    struct column columns[] = {
        {"", -28, "{title}"}, {"us/layer", 9, "{layer_us:.1f}"}, {"ratio", 9, "{ratio:.3f}"}, {""}};
    snprintf(columns->heading, sizeof columns->heading, "prefill of %d", self->prefill_tokens);
    report_headings(&self->report, columns);
    json_t *prefill = json_pack("{si}", "tokens", self->prefill_tokens);
    json_object_set_new(self->report.root, "prefill", prefill);
    double kernels_us = NAN;
    for (int i = 0; i < PREFILL_ROUTE_COUNT; i++) {
        const struct route *route = &prefill_routes[i];
        const double layer_us =
            measure(self, (struct route_measurement){route, 1, self->prefill_tokens}).layer_us;
        kernels_us = i == 0 ? layer_us : kernels_us;
        report_add(prefill, "{s{ss so so}}", route->key, "title", route->title, "layer_us",
                   report_real(layer_us), "ratio", report_real(layer_us / kernels_us));
        report_row(&self->report, columns, json_object_get(prefill, route->key), "");
    }
}

/* Only an attachment tells what this process calls the daemon's device. */
static recurd_status open_device(struct session *session, struct error *error)
{
    recurd_attachment *attachment;
    if (check_call(recurd_attach(session->handle, NULL, &attachment), error))
        return error->status;
    const recurd_status status =
        session_open_device(session, recurd_attachment_device(attachment), error);
    recurd_detach(attachment, NULL);
    return status;
}

/* A CPU gets smaller sizes, which need neither minutes nor 24 GiB. Returns the most tokens. */
static int32_t choose_sizes(struct paths *self, bool on_gpu)
{
    if (self->batches.count == 0)
        self->batches = (struct counts){on_gpu ? 4 : 2, {1, 8, 64, 256}};
    if (self->prefill_tokens < 0)
        self->prefill_tokens = on_gpu ? 8192 : 128;
    int32_t most = self->prefill_tokens;
    for (int32_t i = 0; i < self->batches.count; i++)
        most = self->batches.values[i] > most ? self->batches.values[i] : most;
    return most;
}

static recurd_status measure_all(struct paths *self, struct error *error)
{
    struct session *session = &self->session;
    const struct report *report = &self->report;
    const struct device_info *device = device_describe(session->device);
    inputs_generate(&session->inputs, &session->model,
                    choose_sizes(self, device->kind == DEVICE_CUDA), false);
    session_describe(session, report);
    report_add(report->root, "{sb}", "mps", session->daemon.mps && device->mps);
    report_print(report, NULL,
                 session->daemon.mps != device->mps
                     ? "MPS is in use by only one of the daemon and this process\n\n"
                 : device->mps ? "MPS is in use\n\n"
                               : "MPS is not in use\n\n");
    measure_decodes(self);
    if (self->prefill_tokens > 0)
        measure_prefills(self);

    report_add(report->root, "{sf sO}", "output_error", self->worst_error, "failures",
               self->failures);
    if (report_figure(report->root, "replays/position") > 0)
        report_print(
            report, report->root,
            "\nafter {replays/count} more replays at batch {decode/0/batch}, the daemon has every "
            "layer at {replays/position}, as it should\n");
    report_print(report, report->root,
                 "the worst error of the outputs that passed is {output_error:.2g}\n");
    report_print_json(report, false);
    const size_t count = json_array_size(self->failures);
    for (size_t i = 0; i < count; i++)
        fprintf(stderr, "%s\n", json_string_value(json_array_get(self->failures, i)));
    if (count == 0)
        return RECURD_OK;
    return error_set(error, self->fatal ? self->fatal : RECURD_INVALID, "%zu measurement%s failed",
                     count, count == 1 ? "" : "s");
}

static recurd_status run(void *context, struct error *error)
{
    struct paths *self = context;
    struct daemon_process daemon = {0};
    const char *const daemon_flags[] = {"--device", self->device ? self->device : "auto", NULL};
    self->session.model = self->options.model;
    self->report = report_create(self->options.json);
    self->failures = json_array();
    program_catch_signals();
    const bool failed =
        (!self->url && daemon_process_start(&daemon, daemon_flags, error)) ||
        session_connect(&self->session, self->url ? self->url : daemon.url, error) ||
        session_define(&self->session, error) || open_device(&self->session, error) ||
        measure_all(self, error);
    if (!failed || error->status != RECURD_TIMEOUT) /* after that, closing might wait for ever */
        session_close(&self->session, true);
    daemon_process_kill(&daemon);
    json_decref(self->report.root);
    json_decref(self->failures);
    return failed ? error->status : RECURD_OK;
}

const struct subcommand subcommand_paths = {
    "paths",
    "compare the inline, shared and attached paths",
    "Times a model's decode step by each path, and its prefill in shared buffers, beside the\n"
    "same kernels on private memory.\n"
    "The exit status is 1 if a call fails, or an output or a position is wrong.\n",
    flags,
    sizeof(struct paths),
    prepare,
    run,
    .init = init,
};
