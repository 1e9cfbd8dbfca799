/*
 * recurd-bench: finds the subcommand, reads its flags, and runs it. The exit status is 2 if the
 * command line or a file that it names is wrong, and 1 if the run fails.
 */
#include "clients/bench/harness/program.h"
#include "clients/bench/harness/subcommand.h"
#include "protocol/base/text.h"
#include "settings/command_line.h"

#include <stdlib.h>
#include <string.h>

enum {
    EXIT_USAGE = 2
};

extern const struct subcommand subcommand_load, subcommand_paths, subcommand_kernels,
    subcommand_cache;

static const struct subcommand *const subcommands[] = {
    &subcommand_load, &subcommand_paths, &subcommand_kernels, &subcommand_cache, NULL};

static int run(const struct subcommand *command, struct options *options, char **words)
{
    const struct flag_group groups[] = {{command->flags, options}, {options_flags, options}, {0}};
    struct error error;
    int exit_status = EXIT_USAGE;
    options->words = words;
    if (command->init)
        command->init(options);
    const recurd_status status = command_line_parse(groups, words + 1, &error);
    if (!status && options->help) {
        printf("usage: recurd-bench %s [OPTION]...\n%s", command->name, command->description);
        command_line_print_help(groups, stdout);
        return EXIT_SUCCESS;
    }
    if (!status && !command->prepare(options, &error))
        exit_status = command->run(options, &error) ? EXIT_FAILURE : EXIT_SUCCESS;
    if (command->release)
        command->release(options);
    if (exit_status != EXIT_SUCCESS) {
        text_make_printable(error.message);
        fprintf(stderr, "recurd-bench %s: %s\n", command->name, error.message);
    }
    return exit_status;
}

int main(int argc, char **argv)
{
    const char *name = argc > 1 ? argv[1] : "";
    for (const struct subcommand *const *command = subcommands; *command; command++) {
        if (strcmp(name, (*command)->name) == 0) {
            struct options *settings = program_alloc(1, (*command)->settings_bytes);
            const int exit_status = run(*command, settings, argv + 1);
            free(settings);
            return exit_status;
        }
    }

    const bool wants_help = strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0;
    FILE *out = wants_help ? stdout : stderr;
    if (*name && !wants_help)
        fprintf(out, "recurd-bench: there is no command \"%s\"\n", name);
    fputs("usage: recurd-bench COMMAND [OPTION]...\n\n", out);
    for (const struct subcommand *const *command = subcommands; *command; command++)
        fprintf(out, "  %-9s %s\n", (*command)->name, (*command)->summary);
    fputs("\n`recurd-bench COMMAND --help` lists a command's options.\n", out);
    return wants_help ? EXIT_SUCCESS : EXIT_USAGE;
}
