#include "clients/bench/paths/survey.h"

#include "clients/bench/paths/routes.h"
#include "protocol/base/text.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>

struct progress {
    const struct survey *survey;
    struct stage *stage;
    json_t *report;
    json_t *failures;
    double worst_error;
    recurd_status fatal; /* a failure after which nothing more can be measured */
};

__attribute__((format(printf, 2, 3))) static void show(const struct progress *progress,
                                                       const char *format, ...)
{
    if (progress->survey->json)
        return;
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    fflush(stdout);
}

/* A figure that could not be had is NaN, which shows as "-" and is null in JSON. */
static void put(const struct progress *progress, json_t *object, const char *key, double figure,
                int decimals)
{
    json_object_set_new(object, key, isnan(figure) ? json_null() : json_real(figure));
    if (isnan(figure))
        show(progress, " %9s", "-");
    else
        show(progress, " %9.*f", decimals, figure);
}

static struct run_result measure(struct progress *progress, struct run run)
{
    struct run_result result;
    struct error error;
    run.stage = progress->stage;
    if (progress->fatal)
        return (struct run_result){.layer_us = NAN};
    const recurd_status status = run_measure(&run, &result, &error);
    if (status == RECURD_OK) {
        progress->worst_error = fmax(progress->worst_error, result.output_error);
        return result;
    }
    error_wrap(&error, "%s, %d x %d tokens", run.route->title, run.batch, run.length);
    text_make_printable(error.message);
    json_array_append_new(progress->failures, json_string(error.message));
    if (status == RECURD_TIMEOUT || status == RECURD_UNAVAILABLE || status == RECURD_DISCONNECTED)
        progress->fatal = status;
    return (struct run_result){.layer_us = NAN};
}

/* Returns the position of the first batch's sequences after the replays, or 0. */
static int64_t survey_decode(struct progress *progress)
{
    const struct survey *survey = progress->survey;
    json_t *rows = json_array();
    json_object_set_new(progress->report, "decode", rows);
    show(progress, "\n%-28s", "decode, us a layer; batch");
    for (int32_t i = 0; i < survey->batch_count; i++) {
        json_array_append_new(rows, json_pack("{si}", "batch", survey->batches[i]));
        show(progress, " %9d", survey->batches[i]);
    }

    struct run_result results[DECODE_ROUTE_COUNT][SURVEY_MAX_BATCHES] = {0};
    for (int route = 0; route < DECODE_ROUTE_COUNT; route++) {
        show(progress, "\n%-28s", decode_routes[route].title);
        for (int32_t i = 0; i < survey->batch_count; i++) {
            const bool replays = route == DECODE_ATTACHED_GRAPH && i == 0;
            results[route][i] =
                measure(progress, (struct run){.route = &decode_routes[route],
                                               .batch = survey->batches[i],
                                               .length = 1,
                                               .extra_steps = replays ? survey->replays : 0});
            put(progress, json_array_get(rows, i), decode_routes[route].key,
                results[route][i].layer_us, 2);
        }
    }
    show(progress, "\n%-28s", "attached over private");
    for (int32_t i = 0; i < survey->batch_count; i++)
        put(progress, json_array_get(rows, i), "ratio",
            results[DECODE_ATTACHED_GRAPH][i].layer_us / results[DECODE_PRIVATE_GRAPH][i].layer_us,
            3);
    show(progress, "\n");
    return results[DECODE_ATTACHED_GRAPH][0].position;
}

static void survey_prefill(struct progress *progress)
{
    const int32_t tokens = progress->survey->prefill_tokens;
    json_t *prefill = json_pack("{si}", "tokens", tokens);
    json_object_set_new(progress->report, "prefill", prefill);
    show(progress, "\nprefill of %-17d %9s %9s\n", tokens, "us/layer", "ratio");
    double kernels_us = NAN;
    for (int i = 0; i < PREFILL_ROUTE_COUNT; i++) {
        const struct route *route = &prefill_routes[i];
        json_t *row = json_object();
        json_object_set_new(prefill, route->key, row);
        show(progress, "%-28s", route->title);
        const double layer_us =
            measure(progress, (struct run){.route = route, .batch = 1, .length = tokens}).layer_us;
        if (i == PREFILL_PRIVATE_GRAPH)
            kernels_us = layer_us;
        put(progress, row, "layer_us", layer_us, 1);
        put(progress, row, "ratio", layer_us / kernels_us, 3);
        show(progress, "\n");
    }
}

/* A CPU takes a smaller survey, which needs neither minutes nor 24 GiB. Returns the most tokens. */
static int32_t settle_sizes(struct survey *survey, bool on_gpu)
{
    static const int32_t usual[] = {1, 8, 64, 256};
    if (survey->batch_count == 0) {
        memcpy(survey->batches, usual, sizeof usual);
        survey->batch_count = on_gpu ? 4 : 2;
    }
    if (survey->prefill_tokens < 0)
        survey->prefill_tokens = on_gpu ? 8192 : 128;
    int32_t most = survey->prefill_tokens;
    for (int32_t i = 0; i < survey->batch_count; i++)
        most = survey->batches[i] > most ? survey->batches[i] : most;
    return most;
}

static void describe_mps(struct progress *progress, bool daemon, bool caller)
{
    json_object_set_new(progress->report, "mps", json_boolean(daemon && caller));
    show(progress, "%d layers; MPS is %s\n", progress->stage->layers,
         daemon != caller ? "in use by only one of the daemon and this process"
         : daemon         ? "in use"
                          : "not in use");
}

static recurd_status conclude(struct progress *progress, int64_t position, struct error *error)
{
    const struct survey *survey = progress->survey;
    json_object_set_new(progress->report, "replays",
                        json_pack("{si sb sI}", "count", survey->replays, "positions_right",
                                  position > 0, "position", (json_int_t)position));
    json_object_set_new(progress->report, "output_error", json_real(progress->worst_error));
    json_object_set(progress->report, "failures", progress->failures);
    if (position > 0)
        show(progress,
             "\nafter %d more replays at batch %d, the daemon has every layer at %" PRId64
             ", as it should\n",
             survey->replays, survey->batches[0], position);
    show(progress, "the worst error of the outputs that passed is %.2g\n", progress->worst_error);
    if (survey->json) {
        json_dumpf(progress->report, stdout, JSON_REAL_PRECISION(7));
        putchar('\n');
    }
    const size_t count = json_array_size(progress->failures);
    for (size_t i = 0; i < count; i++)
        fprintf(stderr, "%s\n", json_string_value(json_array_get(progress->failures, i)));
    if (count == 0)
        return RECURD_OK;
    return error_set(error, progress->fatal ? progress->fatal : RECURD_INVALID,
                     "%zu measurement%s failed", count, count == 1 ? "" : "s");
}

recurd_status survey_run(struct survey survey, struct stage *stage, struct error *error)
{
    const struct device_info *device = device_describe(stage->device);
    recurd_daemon_info daemon = {.size = sizeof daemon};
    if (visit_check(recurd_info(stage->client, &daemon), error) ||
        stage_generate(stage, settle_sizes(&survey, device->kind == DEVICE_CUDA), error))
        return error->status;
    struct progress progress = {
        .survey = &survey,
        .stage = stage,
        .report =
            visit_begin_report(&daemon, &stage->shape, stage->dtype, stage->layers, !survey.json),
        .failures = json_array(),
    };
    recurd_status status;
    if (progress.report && progress.failures) {
        describe_mps(&progress, daemon.mps, device->mps);
        const int64_t position = survey_decode(&progress);
        if (survey.prefill_tokens > 0)
            survey_prefill(&progress);
        status = conclude(&progress, position, error);
    } else {
        status = error_set(error, RECURD_NO_MEMORY, "no memory for the report");
    }
    json_decref(progress.report);
    json_decref(progress.failures);
    return status;
}
