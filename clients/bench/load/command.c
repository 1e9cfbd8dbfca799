/* `recurd-bench load`: the model that a run defines for itself, and where the report goes. */
#include "clients/bench/commands.h"
#include "clients/bench/load/echo.h"
#include "clients/bench/load/inputs.h"
#include "clients/bench/load/page.h"
#include "clients/bench/load/tables.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

struct run {
    struct load load;
    struct inputs inputs;
    struct echo *echo;
    json_t *report;
    int argc;
    char **argv;
};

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

static recurd_status publish(const struct run *run, struct error *error)
{
    const struct load *load = &run->load;
    if (load->json) {
        json_dumpf(run->report, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(6));
        putchar('\n');
    } else {
        (load->overhead ? load_print_overhead : tables_print)(run->report);
    }
    if (load->html_path) {
        FILE *page = fopen(load->html_path, "we");
        if (!page)
            return cannot_write(load->html_path, error);
        page_write(page, run->report, run->argc, run->argv);
        if (fclose(page) != 0)
            return cannot_write(load->html_path, error);
    }
    if (json_is_false(json_object_get(run->report, "ok")))
        return error_set(error, RECURD_INVALID, "%s",
                         load->sweep ? "no rate meets the targets" : "requests failed");
    return RECURD_OK;
}

static recurd_status measure(struct run *run, recurd_client *client, struct error *error)
{
    const struct load *load = &run->load;
    recurd_daemon_info daemon = {.size = sizeof daemon};
    if (visit_check(recurd_info(client, &daemon), error) ||
        inputs_make(&run->inputs, load, error) || inputs_define(&run->inputs, client, error))
        return error->status;
    run->report = visit_begin_report(&daemon, &load->shape, load->dtype, load->layers, !load->json);
    json_object_set_new(run->report, "op", json_string(op_describe(load->shape.kind)->name));
    const recurd_status status = load->overhead
                                     ? load_overhead(&run->inputs, run->echo, run->report, error)
                                     : load_measure(&run->inputs, client, run->report, error);
    if (status != RECURD_TIMEOUT)
        recurd_undefine(client, load->model);
    return status ? status : publish(run, error);
}

/* Each caller takes a few. */
static void allow_more_descriptors(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

static recurd_status visit(struct run *run, struct error *error)
{
    struct load *load = &run->load;
    if ((load->html_path && check_writable(load->html_path, error)) ||
        (load->overhead && echo_start(&run->echo, error)))
        return error->status;
    visit_begin(load->model);
    allow_more_descriptors();

    recurd_client *client;
    recurd_status status = visit_check(recurd_connect(load->url, NULL, &client), error);
    if (!status) {
        status = measure(run, client, error);
        recurd_close(client);
    }
    json_decref(run->report);
    inputs_free(&run->inputs);
    echo_stop(run->echo);
    return status;
}

int bench_load(int argc, char **argv)
{
    struct run run = {.argc = argc, .argv = argv};
    struct error error;
    int exit_status = EXIT_SUCCESS;
    if (load_parse(argc, argv, &run.load, &error))
        exit_status = bench_complain("load", &error, BENCH_EXIT_USAGE);
    else if (run.load.help)
        fputs(load_help, stdout);
    else if (run.load.dry_run)
        trace_print(&run.load.trace, stdout);
    else if (visit(&run, &error))
        exit_status = bench_complain("load", &error, EXIT_FAILURE);
    trace_free(&run.load.trace);
    return exit_status;
}
