#include "clients/bench/commands.h"
#include "protocol/base/text.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct command {
    const char *name;
    const char *summary;
    int (*run)(int argc, char **argv);
} commands[] = {
    {"load", "drive a daemon, and time its replies", bench_load},
    {"paths", "compare the inline, shared and attached paths", bench_paths},
    {"kernels", "time the kernels alone, and check them against float64", bench_kernels},
    {"cache", "time restores, saves, forks and look-ups", bench_cache},
};

enum {
    COMMAND_COUNT = sizeof commands / sizeof *commands
};

static void print_usage(FILE *to)
{
    fputs("usage: recurd-bench COMMAND [OPTION]...\n\n", to);
    for (int i = 0; i < COMMAND_COUNT; i++)
        fprintf(to, "  %-9s %s\n", commands[i].name, commands[i].summary);
    fputs("\n`recurd-bench COMMAND --help` lists a command's options.\n", to);
}

int bench_complain(const char *command, struct error *error, int exit_status)
{
    text_make_printable(error->message);
    fprintf(stderr, "recurd-bench %s: %s\n", command, error->message);
    return exit_status;
}

int main(int argc, char **argv)
{
    const char *name = argc > 1 ? argv[1] : NULL;
    if (name && (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0)) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    for (int i = 0; name && i < COMMAND_COUNT; i++)
        if (strcmp(name, commands[i].name) == 0)
            return commands[i].run(argc - 1, argv + 1);

    if (name)
        fprintf(stderr, "recurd-bench: there is no command \"%s\"\n", name);
    print_usage(stderr);
    return BENCH_EXIT_USAGE;
}
