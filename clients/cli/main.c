/* recurd-cli: parses the command line, connects, runs one command and prints its result. */
#include "clients/cli/arguments.h"
#include "clients/cli/print.h"

#include <errno.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>

enum {
    EXIT_USAGE = 2
};

static int run(struct invocation *invocation)
{
    const struct arguments *args = &invocation->args;
    struct error error = {0};
    const bool failed =
        (!invocation->command->offline &&
         command_check(recurd_connect(args->url, &args->connect, &invocation->client), &error)) ||
        invocation->command->run(invocation, &error);
    if (failed)
        print_error(&error, args->json);
    else if (invocation->result)
        print_result(invocation->result, args->json);
    json_decref(invocation->result);
    recurd_sequence_release(invocation->sequence);
    recurd_model_release(invocation->model);
    if (invocation->client)
        recurd_close(invocation->client);
    return failed || invocation->failed ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    setlocale(LC_CTYPE, ""); /* for the widths of characters */
    json_set_alloc_funcs(print_allocate, free);
    struct invocation invocation = {0};
    struct error error;
    int code = EXIT_SUCCESS;
    if (arguments_parse(argc, argv, &invocation, &error)) {
        print_error(&error, invocation.args.json);
        fprintf(stderr, "See recurd-cli %s%s--help.\n",
                invocation.command ? invocation.command->name : "", invocation.command ? " " : "");
        code = EXIT_USAGE;
    } else if (invocation.args.help) {
        arguments_help(invocation.command);
    } else if (invocation.args.version) {
        printf("recurd-cli %s\n", recurd_version());
    } else {
        code = run(&invocation);
    }
    arguments_free(&invocation.args);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        fprintf(stderr, "recurd-cli: cannot write the result: %s\n", strerror(errno));
        return EXIT_FAILURE;
    }
    return code;
}
