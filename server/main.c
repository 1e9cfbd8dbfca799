/* The daemon's entry point. It exits with 0 after a clean stop, 1 after a failure, or as below. */
#include "server/observe/log.h"
#include "server/preflight.h"
#include "server/server.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    EXIT_USAGE = 2,
    EXIT_DEVICE_LOST = 3
};

static void prepare_process(void)
{
    signal(SIGPIPE, SIG_IGN);

    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
        files.rlim_cur = files.rlim_max;
        setrlimit(RLIMIT_NOFILE, &files);
    }
    heap_configure();
}

static int serve(const struct options *options)
{
    static struct server server;
    struct error error;
    log_configure(options->log_format, options->log_level);
    prepare_process();
    if (server_open(&server, options, &error)) {
        log_line(LOG_LEVEL_ERROR, "%s", error.message);
        server_close(&server);
        return EXIT_FAILURE;
    }
    /* As with the log, a full pipe that nobody reads must not keep the daemon from serving. */
    if (poll(&(struct pollfd){STDOUT_FILENO, POLLOUT}, 1, 1000) > 0)
        printf("listening on %s\n", server.address.url);
    fflush(stdout);

    if (server_run(&server, &error)) {
        log_line(LOG_LEVEL_ERROR, "%s", error.message);
        /* Exit handlers could wait for a device that hangs. */
        _Exit(error.status == RECURD_DEVICE ? EXIT_DEVICE_LOST : EXIT_FAILURE);
    }
    server_close(&server);
    return EXIT_SUCCESS;
}

static int run(const struct options *options)
{
    if (options->help)
        options_print_help(stdout);
    else if (options->version)
        puts("recurd " RECURD_VERSION);
    else if (options->reference)
        options_print_reference(stdout);
    else if (options->print_config)
        options_print_config(options, stdout);
    else
        return serve(options);
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    struct options options;
    struct error error;
    int status = EXIT_USAGE;
    if (options_parse(argv + (argc > 0), environ, &options, &error) ||
        (options.print_config && preflight_check(&options, &error)))
        log_line(LOG_LEVEL_ERROR, "%s", error.message);
    else
        status = run(&options);
    options_destroy(&options);
    return status;
}
