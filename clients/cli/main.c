/* recurd-cli: parses the command line, connects, runs one command and prints its result. */
#include "clients/cli/arguments.h"
#include "clients/cli/print.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    EXIT_USAGE = 2
};

static recurd_status read_timeout(const struct invocation *invocation, int64_t *timeout_ms,
                                  struct error *error)
{
    double seconds = 30;
    if (arguments_number(invocation, "timeout", &seconds, error))
        return error->status;
    if (seconds <= 0)
        return error_set(error, RECURD_INVALID, "--timeout is %g, but must be above 0", seconds);
    *timeout_ms = (int64_t)ceil(fmin(seconds * 1000, INT32_MAX));
    return RECURD_OK;
}

static int run(struct invocation *invocation, const recurd_connect_options *options)
{
    const bool json = arguments_switch(invocation, "json");
    const char *url = arguments_value(invocation, "url");
    struct error error;
    invocation->connect = options;
    const bool failed =
        (!invocation->command->offline &&
         command_check(recurd_connect(url, options, &invocation->client), &error)) ||
        invocation->command->run(invocation, &error);
    if (failed)
        print_error(&error, json);
    else if (invocation->result)
        print_result(invocation->result, json);
    json_decref(invocation->result);
    if (invocation->client)
        recurd_close(invocation->client);
    return failed || invocation->failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    setlocale(LC_CTYPE, ""); /* for the widths of characters */
    struct invocation invocation = {0};
    recurd_connect_options options = {.size = sizeof options};
    struct error error;
    int code = EXIT_SUCCESS;
    if (arguments_parse(argc, argv, &invocation, &error) ||
        read_timeout(&invocation, &options.timeout_ms, &error)) {
        print_error(&error, arguments_switch(&invocation, "json"));
        fprintf(stderr, "See recurd-cli %s%s--help.\n",
                invocation.command ? invocation.command->name : "", invocation.command ? " " : "");
        code = EXIT_USAGE;
    } else if (arguments_switch(&invocation, "help")) {
        arguments_help(invocation.command);
    } else if (arguments_switch(&invocation, "version")) {
        printf("recurd-cli %s\n", recurd_version());
    } else {
        options.token_file = arguments_value(&invocation, "token-file");
        options.tls_ca = arguments_value(&invocation, "tls-ca");
        code = run(&invocation, &options);
    }
    free(invocation.arguments);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        fprintf(stderr, "recurd-cli: cannot write the result: %s\n", strerror(errno));
        return EXIT_FAILURE;
    }
    return code;
}
