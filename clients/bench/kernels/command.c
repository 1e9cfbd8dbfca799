/* `recurd-bench kernels` */
#include "clients/bench/commands.h"
#include "clients/bench/kernels/report.h"
#include "clients/bench/kernels/timing.h"

#include <limits.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int run_cases(struct workbench *bench)
{
    const struct case_list *list = &bench->settings->list;
    struct error error;
    double copy_gb_per_s = 0;
    if ((list->cases[list->count - 1].decode_layers > 0 || bench->settings->tflops > 0) &&
        timing_copy_rate(bench, &copy_gb_per_s, &error) != RECURD_OK)
        return bench_complain("kernels", &error, EXIT_FAILURE);

    struct report report;
    report_begin(&report, bench->settings, device_describe(bench->device), copy_gb_per_s);
    int exit_status = EXIT_SUCCESS;
    for (size_t i = 0; i < list->count; i++) {
        struct measurement measurement;
        const recurd_status status = measure_case(bench, &list->cases[i], &measurement, &error);
        if (status == RECURD_OK)
            report_case(&report, &list->cases[i], &measurement);
        else
            report_failure(&report, &list->cases[i], error.message);

        if (status == RECURD_DEVICE || status == RECURD_TIMEOUT) {
            report_end(&report);
            _exit(EXIT_FAILURE); /* the device is lost, and closing it might wait for ever */
        }
        if (status != RECURD_OK ||
            (measurement.check.head_count > 0 && !measurement.check.within_bounds))
            exit_status = EXIT_FAILURE;
    }
    report_end(&report);
    return exit_status;
}

static int run(const struct kernel_settings *settings)
{
    /* Each check would otherwise spend longer on fresh pages than on float64. */
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, INT_MAX);

    struct workbench bench;
    struct error error;
    const int exit_status = workbench_open(&bench, settings, &error) == RECURD_OK
                                ? run_cases(&bench)
                                : bench_complain("kernels", &error, EXIT_FAILURE);
    workbench_close(&bench);
    return exit_status;
}

int bench_kernels(int argc, char **argv)
{
    struct kernel_settings settings;
    struct error error;
    int exit_status = EXIT_SUCCESS;
    if (kernel_settings_parse(argc, argv, &settings, &error) != RECURD_OK)
        exit_status = bench_complain("kernels", &error, BENCH_EXIT_USAGE);
    else if (settings.help)
        fputs(kernel_settings_help, stdout);
    else if (settings.list_only)
        report_list(&settings.list);
    else
        exit_status = run(&settings);
    case_list_free(&settings.list);
    return exit_status;
}
