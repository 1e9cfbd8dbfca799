/*
 * `recurd-bench load` defines a model of its own in a running daemon, drives it, and reports. The
 * model and its sequences are removed at the end, also after a failure or a signal.
 */
#include "clients/bench/harness/program.h"
#include "clients/bench/load/overhead.h"
#include "clients/bench/load/page.h"
#include "clients/bench/load/summary.h"
#include "clients/bench/load/workload.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

static recurd_status cannot_write(const char *path, struct error *error)
{
    return error_set(error, RECURD_INVALID, "cannot write %.300s: %s", path, strerror(errno));
}

/* So that a long run does not end with nowhere to put its page. An earlier page stays till then. */
static recurd_status check_writable(const char *path, struct error *error)
{
    const bool existed = access(path, F_OK) == 0;
    const int file = open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NONBLOCK, 0666);
    if (file < 0)
        return cannot_write(path, error);
    close(file);
    if (!existed)
        unlink(path);
    return RECURD_OK;
}

static recurd_status publish(const struct load *load, const struct report *report,
                             struct error *error)
{
    (load->overhead ? summary_print_overhead : summary_print_workload)(report);
    report_print_json(report, true);
    if (load->html_path) {
        FILE *page = fopen(load->html_path, "we");
        if (!page)
            return cannot_write(load->html_path, error);
        page_write(page, report->root, load->options.words);
        if (fclose(page) != 0)
            return cannot_write(load->html_path, error);
    }
    if (json_is_false(json_object_get(report->root, "ok")))
        return error_set(error, RECURD_INVALID, "%s",
                         load->sweep ? "no rate meets the targets" : "requests failed");
    return RECURD_OK;
}

static recurd_status measure(const struct load *load, struct session *session, struct echo *echo,
                             const struct report *report, struct error *error)
{
    /* Each caller takes a few descriptors. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    program_catch_signals();
    if (session_connect(session, load->url, error))
        return error->status;
    const int32_t tokens = load->prefill_tokens > load->batch ? load->prefill_tokens : load->batch;
    inputs_generate(&session->inputs, &session->model, tokens, true);
    if (session_define(session, error))
        return error->status;
    session_describe(session, report);
    return load->overhead ? overhead_run(load, session, echo, report->root, error)
                          : workload_run(load, session, report->root, error);
}

static recurd_status run(void *context, struct error *error)
{
    const struct load *load = context;
    if (load->dry_run) {
        trace_print(&load->trace, stdout);
        return RECURD_OK;
    }
    const struct report report = report_create(load->options.json);
    struct session session = {load->options.model};
    struct echo echo = {0};
    bool failed = (load->html_path && check_writable(load->html_path, error)) ||
                  (load->overhead && echo_start(&echo, error)) ||
                  measure(load, &session, &echo, &report, error);
    session_close(&session, !failed || error->status != RECURD_TIMEOUT);
    echo_stop(&echo);
    failed = failed || publish(load, &report, error);
    json_decref(report.root);
    return failed ? error->status : RECURD_OK;
}

const struct subcommand subcommand_load = {
    "load",
    "drive a daemon, and time its replies",
    "Drives a running daemon, and reports its latency and throughput. A turn is a stream's step\n"
    "or chunk, or a conversation's prompt and reply. Times are like 500us, 20ms, 3 or 5m.\n"
    "The exit status is 1 if a request fails, an output is wrong, or no rate meets the targets.\n",
    load_flags,
    sizeof(struct load),
    load_prepare,
    run,
    load_release,
    load_init,
};
