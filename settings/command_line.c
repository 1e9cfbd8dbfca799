#include "settings/command_line.h"

#include "protocol/base/size.h"

#include <string.h>

enum {
    HELP_COLUMNS = 100,
    HELP_INDENT = 28
};

const struct flag *command_line_find(const struct flag_group *groups, struct spelling_guess *guess,
                                     void **target)
{
    for (; groups->flags; groups++) {
        if (target)
            *target = groups->target;
        for (const struct flag *flag = groups->flags; flag->name; flag++) {
            if (spelling_is_same(guess->typed, guess->length, flag->name))
                return flag;
            spelling_consider(guess, flag->name);
        }
    }
    return NULL;
}

recurd_status command_line_refuse(const char *dashes, const struct spelling_guess *guess,
                                  struct error *error)
{
    const int length = (int)size_min(guess->length, 64);
    if (guess->best)
        return error_set(error, RECURD_INVALID, "there is no option \"%s%.*s\"; did you mean %s%s?",
                         dashes, length, guess->typed, dashes, guess->best);
    return error_set(error, RECURD_INVALID, "there is no option \"%s%.*s\"; --help lists them",
                     dashes, length, guess->typed);
}

/* Takes "no-NAME" as the switch NAME, turned off. Returns false if there is no such switch. */
static bool read_negated(struct command_line *line, const char *name)
{
    if (!spelling_is_same(name, 3, "no-"))
        return false;
    struct spelling_guess guess = {name + 3, strlen(name + 3)};
    line->flag = command_line_find(line->groups, &guess, &line->target);
    line->value = "no";
    return line->flag && !line->flag->placeholder && line->flag->kind != FLAG_ACTION;
}

static recurd_status read_flag(struct command_line *line, const char *name, struct error *error)
{
    struct spelling_guess guess = {name, strcspn(name, "=")};
    const struct flag *flag = line->flag = command_line_find(line->groups, &guess, &line->target);
    if (!flag)
        return read_negated(line, name) ? RECURD_OK : command_line_refuse("--", &guess, error);

    const char *next = *line->words;
    if (name[guess.length] == '=') {
        if (flag->kind == FLAG_ACTION)
            return error_set(error, RECURD_INVALID, "--%s takes no value", flag->name);
        line->value = name + guess.length + 1;
    } else if (flag->placeholder) {
        if (!next || strncmp(next, "--", 2) == 0)
            return error_set(error, RECURD_INVALID, "--%s needs a value: %s", flag->name,
                             flag->placeholder);
        line->value = *line->words++;
    } else {
        const bool is_value = next && !line->has_operands && flag_truth(next) >= 0;
        line->value = is_value ? *line->words++ : "yes";
    }
    return RECURD_OK;
}

recurd_status command_line_next(struct command_line *line, struct error *error)
{
    if (!line->flags_ended && *line->words && strcmp(*line->words, "--") == 0) {
        line->flags_ended = true;
        line->words++;
    }
    const char *word = line->value = *line->words;
    line->flag = NULL;
    if (!word)
        return RECURD_OK;
    line->words++;
    if (!line->flags_ended && word[0] == '-' && word[1])
        return read_flag(line, strcmp(word, "-h") == 0 ? "help" : word + 1 + (word[1] == '-'),
                         error);
    if (!line->has_operands)
        return error_set(error, RECURD_INVALID,
                         "\"%.64s\" belongs to no option; quote a value that has spaces", word);
    return RECURD_OK;
}

recurd_status command_line_set_defaults(const struct flag_group *groups, struct error *error)
{
    for (; groups->flags; groups++)
        for (const struct flag *flag = groups->flags; flag->name; flag++)
            if (flag->preset && flag_set(flag, flag->preset, groups->target, error))
                return error_wrap(error, "the default of --%s", flag->name);
    return RECURD_OK;
}

recurd_status command_line_parse(const struct flag_group *groups, char *const *words,
                                 struct error *error)
{
    struct command_line line = {groups, words};
    if (command_line_set_defaults(groups, error))
        return error->status;
    while (*line.words) {
        if (command_line_next(&line, error))
            return error->status;
        if (line.flag && flag_set(line.flag, line.value, line.target, error))
            return error_wrap(error, "--%s", line.flag->name);
    }
    return RECURD_OK;
}

/* Prints `text` in the help's right-hand column. The current line has `column` characters. */
static void print_wrapped(FILE *out, int column, const char *text)
{
    const size_t width = HELP_COLUMNS - HELP_INDENT;
    if (!*text || column + 2 > HELP_INDENT) {
        fputc('\n', out);
        column = 0;
    }
    for (; *text; column = 0) {
        size_t length = strcspn(text, "\n");
        const char *space = length > width ? memrchr(text, ' ', width + 1) : NULL;
        length = space ? (size_t)(space - text) : length;
        fprintf(out, "%*s%.*s\n", HELP_INDENT - column, "", (int)length, text);
        text += length + (text[length] != '\0');
    }
}

void command_line_print_help(const struct flag_group *groups, FILE *out)
{
    for (; groups->flags; groups++) {
        for (const struct flag *flag = groups->flags; flag->name; flag++) {
            if (flag->heading)
                fprintf(out, "\n%s:\n", flag->heading);
            int column = fprintf(out, "  --");
            for (const char *at = flag->name; *at; at++, column++)
                fputc(*at == '_' ? '-' : *at, out);
            if (flag->placeholder)
                column += fprintf(out, " %s", flag->placeholder);
            char text[1024];
            const char *help = flag->help ? flag->help : "";
            if (flag->preset)
                snprintf(text, sizeof text, "%s%s(default %s)", help, *help ? " " : "",
                         flag->preset);
            print_wrapped(out, column, flag->preset ? text : help);
        }
    }
}
