/*
 * `recurd-bench kernels` measures its cases in turn, on a device of its own. A case that fails is
 * reported in its row, and the others go on unless the device is lost.
 */
#include "clients/bench/kernels/measure.h"
#include "clients/bench/kernels/results.h"
#include "protocol/base/dtype.h"
#include "protocol/base/text.h"

#include <limits.h>
#include <malloc.h>
#include <stdlib.h>

static recurd_status begin_report(struct tensors *tensors, const struct report *report,
                                  struct error *error)
{
    const struct kernel_settings *settings = tensors->settings;
    const struct model *model = &settings->options.model;
    const struct device_info *device = device_describe(tensors->queue.device);
    report_add(report->root, "{ss ss ss sf sb si}", "device", device->id, "device_name",
               device->name, "dtype", dtype_name(model->dtype), "forgetting", settings->forgetting,
               "l2norm", settings->l2norm, "seed", model->seed);
    if (*device->fallback_cause)
        report_add(report->root, "{ss}", "fallback_cause", device->fallback_cause);
    if (settings->tflops > 0)
        report_add(report->root, "{sf}", "tflops", settings->tflops);
    if (settings->decode || settings->tflops > 0) {
        double copy_gb_per_s;
        if (measure_copy_rate(tensors, &copy_gb_per_s, error))
            return error->status;
        report_add(report->root, "{sf}", "copy_gb_per_s", copy_gb_per_s);
    }
    static const struct report_line lines[] = {
        {"device", "{device} ({device_name})"},
        {"no GPU", "{fallback_cause}"},
        {"inputs", "{dtype}; {forgetting:.0%} of heads forget; L2 norm in the kernel: {l2norm}"},
        {"a copy moves", "{copy_gb_per_s:.0f} GB/s"},
        {"floors at", "{tflops} TFLOPS"},
        {0}};
    report_lines(report, lines, report->root);
    return RECURD_OK;
}

static recurd_status run_cases(struct tensors *tensors, const struct report *report,
                               struct error *error)
{
    const struct case_list *list = &tensors->settings->list;
    size_t failures = 0;
    bool is_lost = false;
    for (size_t i = 0; i < list->count && !is_lost; i++) {
        json_t *row = results_add_case(report, list, &list->cases[i]);
        const recurd_status status = measure_case(tensors, &list->cases[i], row, error);
        if (status) {
            text_make_printable(error->message);
            report_add(row, "{ss}", "failure", error->message);
        }
        results_finish_case(report, tensors->settings, &list->cases[i], row);
        failures += status || json_is_false(report_find(row, "check/within_bounds"));
        is_lost = status == RECURD_DEVICE || status == RECURD_TIMEOUT;
    }
    results_summarise(report, list);
    report_print_json(report, false);
    if (is_lost)
        _Exit(EXIT_FAILURE); /* closing the device might wait for ever */
    return failures
               ? error_set(error, RECURD_INVALID, "%zu of %zu cases failed", failures, list->count)
               : RECURD_OK;
}

static recurd_status run_on_device(const struct kernel_settings *settings,
                                   const struct report *report, struct error *error)
{
    /* Each check would otherwise spend longer on fresh pages than on float64. */
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, INT_MAX);

    struct device *device;
    struct tensors tensors = {settings};
    const bool failed = device_open(settings->device, &device, error) ||
                        queue_open(&tensors.queue, device, error) ||
                        begin_report(&tensors, report, error) || run_cases(&tensors, report, error);
    tensors_free(&tensors);
    device_close(device);
    return failed ? error->status : RECURD_OK;
}

static recurd_status run(void *context, struct error *error)
{
    const struct kernel_settings *settings = context;
    const struct report report = report_create(settings->options.json || settings->list_only);
    recurd_status status = RECURD_OK;
    report_add(report.root, "{s[]}", "cases");
    if (settings->list_only) {
        for (size_t i = 0; i < settings->list.count; i++)
            results_add_case(&report, &settings->list, &settings->list.cases[i]);
        report_print_json(&report, false);
    } else {
        status = run_on_device(settings, &report, error);
    }
    json_decref(report.root);
    return status;
}

const struct subcommand subcommand_kernels = {
    "kernels",
    "time the kernels alone, and check them against float64",
    "Times the kernels without a daemon, and checks them against float64.\n"
    "The exit status is 1 if a case cannot run or an error is out of bounds.\n",
    kernel_flags,
    sizeof(struct kernel_settings),
    kernel_settings_prepare,
    run,
    kernel_settings_release,
};
