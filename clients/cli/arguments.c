#include "clients/cli/arguments.h"

#include "protocol/ops/op.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const struct command *const commands[] = {
    &command_ping,    &command_info,   &command_ls,       &command_rm,     &command_advance,
    &command_presets, &command_define, &command_undefine, &command_save,   &command_history,
    &command_rewind,  &command_fork,   &command_export,   &command_import, &command_check_files,
    &command_stats,   &command_top,    &command_metrics,  &command_doctor, NULL,
};

static const struct flag global_flags[] = {
    {"url", "URL", .help = "the daemon's address (default: RECURD_URL, or the daemon's default)"},
    {"token-file", "FILE", .help = "holds the token (default: RECURD_TOKEN or RECURD_TOKEN_FILE)"},
    {"tls-ca", "FILE", .help = "the authorities that tls:// trusts (default: RECURD_TLS_CA)"},
    {"json", NULL, .help = "print the result, or the error, as JSON"},
    {"timeout", "SECONDS", .help = "how long to wait for each reply (default: 30)"},
    {"help", NULL, .help = "describe the program, or a command"},
    {"version", NULL, .help = "print the version"},
    {0},
};

static int dashed(char c)
{
    return c == '_' ? '-' : c;
}

static bool is_named(const char *name, const char *typed, size_t length)
{
    size_t i = 0;
    while (i < length && dashed(name[i]) == dashed(typed[i]))
        i++;
    return i == length && name[i] == '\0';
}

static struct flag flag_of(const struct op_option_spec *option)
{
    return (struct flag){option->name, option->type == OP_OPTION_FLAG ? NULL : "NUMBER",
                         .help = ""};
}

/* The result's name is NULL if there is no such flag. */
static struct flag find_flag(const struct command *command, const char *typed, size_t length)
{
    const struct flag *const tables[2] = {global_flags, command ? command->flags : NULL};
    for (size_t i = 0; i < 2; i++)
        for (const struct flag *flag = tables[i]; flag && flag->name; flag++)
            if (is_named(flag->name, typed, length))
                return *flag;
    for (int kind = 0; command && command->takes_op_options && kind < OP_KIND_COUNT; kind++) {
        const struct op_descriptor *op = op_describe((enum op_kind)kind);
        for (size_t i = 0; i < op->option_count; i++)
            if (is_named(op->options[i].name, typed, length))
                return flag_of(&op->options[i]);
    }
    return (struct flag){0};
}

/* "true" or "false" for their usual spellings, else NULL. */
static const char *truth_of(const char *word)
{
    static const char *const words[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};
    for (size_t i = 0; word && i < sizeof words / sizeof *words; i++)
        if (strcasecmp(word, words[i]) == 0)
            return words[i % 2];
    return NULL;
}

/* Reads the flag at `**words`, and moves past its value if that is a word of its own. */
static recurd_status parse_flag(const struct command *command, char ***words,
                                struct argument *argument, struct error *error)
{
    const char *word = strcmp(**words, "-h") == 0 ? "--help" : **words;
    const char *name = word + (word[1] == '-' ? 2 : 0);
    const size_t length = strcspn(name, "=");
    const char *value = name[length] ? name + length + 1 : NULL;
    const char *next = (*words)[1];
    const bool negated = !value && strncmp(name, "no-", 3) == 0;
    const struct flag flag =
        negated ? find_flag(command, name + 3, length - 3) : find_flag(command, name, length);
    if (!flag.name || (negated && flag.value))
        return error_set(error, RECURD_INVALID, "there is no flag \"%.64s\"", word);

    const bool next_is_truth = !negated && command && !command->operands && truth_of(next);
    if (!value && next && (flag.value || next_is_truth))
        value = *++*words;
    if (flag.value && (!value || !*value))
        return error_set(error, RECURD_INVALID, "--%.*s needs its %s", (int)length, name,
                         flag.value);
    if (!flag.value && value && !truth_of(value))
        return error_set(error, RECURD_INVALID, "--%.*s is \"%.64s\", but must be true or false",
                         (int)length, name, value);
    if (!flag.value)
        value = value ? truth_of(value) : truth_of(negated ? "false" : "true");
    *argument = (struct argument){flag.name, value};
    return RECURD_OK;
}

static recurd_status parse_word(const char *word, struct invocation *invocation,
                                struct error *error)
{
    if (invocation->command) {
        if (!invocation->command->operands)
            return error_set(error, RECURD_INVALID, "%s takes no operand, but got \"%.64s\"",
                             invocation->command->name, word);
        invocation->arguments[invocation->count++] = (struct argument){NULL, word};
        return RECURD_OK;
    }
    if (strcmp(word, "help") == 0) {
        invocation->arguments[invocation->count++] = (struct argument){"help", "true"};
        return RECURD_OK;
    }
    for (size_t i = 0; commands[i]; i++) {
        if (strcmp(word, commands[i]->name) == 0) {
            invocation->command = commands[i];
            return RECURD_OK;
        }
    }
    error_set(error, RECURD_INVALID, "there is no command \"%.64s\"", word);
    for (size_t i = 0; commands[i]; i++)
        error_offer(error, i, commands[i]->name);
    return RECURD_INVALID;
}

static recurd_status check_complete(const struct invocation *invocation, struct error *error)
{
    if (arguments_switch(invocation, "help") || arguments_switch(invocation, "version"))
        return RECURD_OK;
    const struct command *command = invocation->command;
    if (!command)
        return error_set(error, RECURD_INVALID, "no command was given");
    size_t operands = 0;
    for (size_t i = 0; i < invocation->count; i++)
        operands += !invocation->arguments[i].name;
    if (command->operands && (operands == 0 || operands < command->least_operands))
        return error_set(error, RECURD_INVALID, "%s needs %s", command->name, command->operands);
    if (command->most_operands && operands > command->most_operands)
        return error_set(error, RECURD_INVALID, "%s takes %s, but got \"%.64s\" too", command->name,
                         command->operands, arguments_operand(invocation, command->most_operands));
    for (const struct flag *flag = command->flags; flag && flag->name; flag++)
        if (flag->required && !arguments_value(invocation, flag->name))
            return error_set(error, RECURD_INVALID, "%s needs --%s %s", command->name, flag->name,
                             flag->value);
    return RECURD_OK;
}

recurd_status arguments_parse(int argc, char **argv, struct invocation *invocation,
                              struct error *error)
{
    invocation->arguments = calloc((size_t)argc + 1, sizeof *invocation->arguments);
    if (!invocation->arguments)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the arguments");
    bool flags_ended = false;
    for (char **words = argv + (argc > 0); *words; words++) {
        const char *word = *words;
        if (flags_ended || word[0] != '-' || word[1] == '\0') {
            if (parse_word(word, invocation, error))
                return error->status;
        } else if (strcmp(word, "--") == 0) {
            flags_ended = true;
        } else {
            struct argument *argument = &invocation->arguments[invocation->count];
            if (parse_flag(invocation->command, &words, argument, error))
                return error->status;
            invocation->count++;
        }
    }
    return check_complete(invocation, error);
}

const char *arguments_value(const struct invocation *invocation, const char *name)
{
    for (size_t i = invocation->count; i-- > 0;)
        if (invocation->arguments[i].name && strcmp(invocation->arguments[i].name, name) == 0)
            return invocation->arguments[i].value;
    return NULL;
}

const char *arguments_operand(const struct invocation *invocation, size_t index)
{
    for (size_t i = 0; i < invocation->count; i++)
        if (!invocation->arguments[i].name && index-- == 0)
            return invocation->arguments[i].value;
    return NULL;
}

recurd_status arguments_count(const char *text, const char *subject, int64_t *count,
                              struct error *error)
{
    if (!text)
        return RECURD_OK;
    char *end;
    *count = strtoll(text, &end, 10);
    if (end == text || end[strspn(end, " \t\r\n")] || *count < 0)
        return error_set(error, RECURD_INVALID, "%s is \"%.64s\", but must be a count like 1024",
                         subject, text);
    return RECURD_OK;
}

bool arguments_switch(const struct invocation *invocation, const char *name)
{
    const char *value = arguments_value(invocation, name);
    return value && strcmp(value, "true") == 0;
}

recurd_status arguments_number(const struct invocation *invocation, const char *name,
                               double *number, struct error *error)
{
    const char *value = arguments_value(invocation, name);
    if (!value)
        return RECURD_OK;
    if (!find_flag(invocation->command, name, strlen(name)).value) {
        *number = arguments_switch(invocation, name);
        return RECURD_OK;
    }
    char *end;
    *number = strtod(value, &end);
    if (end == value || end[strspn(end, " \t\r\n")] || !isfinite(*number))
        return error_set(error, RECURD_INVALID, "--%s is \"%.64s\", but must be a number like 0.5",
                         name, value);
    return RECURD_OK;
}

static void print_flag(struct flag flag)
{
    int width = printf("  --");
    for (const char *c = flag.name; *c; c++, width++)
        putchar(dashed(*c));
    if (flag.value)
        width += printf(" %s", flag.value);
    printf("%*s%s\n", *flag.help ? 28 - width : 0, "", flag.help);
}

static void print_flags(const char *title, const struct flag *flags)
{
    if (flags)
        printf("\n%s:\n", title);
    for (; flags && flags->name; flags++)
        print_flag(*flags);
}

void arguments_help(const struct command *command)
{
    if (!command) {
        puts("Usage: recurd-cli [FLAGS] COMMAND\n\nCommands:");
        for (size_t i = 0; commands[i]; i++)
            printf("  %-10s%s\n", commands[i]->name, commands[i]->summary);
    } else {
        printf("Usage: recurd-cli %s [FLAGS]%s%s\n\n%s.\n", command->name,
               command->operands ? " " : "", command->operands ? command->operands : "",
               command->summary);
        print_flags("Flags", command->flags);
    }
    for (int kind = 0; command && command->takes_op_options && kind < OP_KIND_COUNT; kind++) {
        const struct op_descriptor *op = op_describe((enum op_kind)kind);
        printf("\nOptions of %s, which override the file's (--no-NAME clears a switch):\n",
               op->name);
        for (size_t i = 0; i < op->option_count; i++)
            print_flag(flag_of(&op->options[i]));
    }
    print_flags("Flags of every command", global_flags);
}
