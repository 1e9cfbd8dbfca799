#include "server/config/options.h"

#include "protocol/base/size.h"
#include "protocol/base/spelling.h"
#include "protocol/base/text_file.h"
#include "server/config/config_line.h"
#include "server/config/option_table.h"
#include "server/observe/log.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    PREFIX_LENGTH = sizeof OPTION_VARIABLE_PREFIX - 1,
    MAX_CONFIG_BYTES = 1 << 20
};

static const struct option *find(const char *name, size_t length, struct spelling_guess *guess)
{
    *guess = (struct spelling_guess){.typed = name, .length = length};
    for (size_t i = 0; i < option_table_length; i++)
        if (spelling_is_same(name, length, option_table[i].name))
            return &option_table[i];
    for (size_t i = 0; i < option_table_length; i++)
        spelling_consider(guess, option_table[i].name);
    return NULL;
}

static recurd_status refuse_name(const char *dashes, const struct spelling_guess *guess,
                                 struct error *error)
{
    const int length = (int)size_min(guess->length, 64);
    if (guess->best)
        return error_set(error, RECURD_INVALID, "there is no option \"%s%.*s\"; did you mean %s%s?",
                         dashes, length, guess->typed, dashes, guess->best);
    return error_set(error, RECURD_INVALID,
                     "there is no option \"%s%.*s\"; recurd --help lists them", dashes, length,
                     guess->typed);
}

static struct option_setting *setting_of(struct options *options, const struct option *option)
{
    return &options->settings[option - option_table];
}

/* `beside` is the file that the text is from, or NULL. */
static char *copy_value(const struct option *option, const char *text, const char *beside)
{
    const char *home = getenv("HOME");
    const char *slash = beside ? strrchr(beside, '/') : NULL;
    char *copy = NULL;
    int length = 0;
    if (option->kind == OPTION_PATH && home && text[0] == '~' && (!text[1] || text[1] == '/'))
        length = asprintf(&copy, "%s%s", home, text + 1);
    else if (option->kind == OPTION_PATH && slash && text[0] && text[0] != '/')
        length = asprintf(&copy, "%.*s/%s", (int)(slash - beside), beside, text);
    else
        copy = strdup(text);
    if (length < 0 || !copy)
        return NULL;
    if (option->kind != OPTION_PATH) {
        const char *trimmed = text_file_trim(copy);
        memmove(copy, trimmed, strlen(trimmed) + 1);
    }
    return copy;
}

/* A value that is overridden is still checked, so that a mistake shows before it matters. */
static recurd_status set(struct options *options, const struct option *option, const char *text,
                         enum option_source source, const char *beside, struct error *error)
{
    struct option_setting *setting = setting_of(options, option);
    struct options unused;
    const bool wins = source >= setting->source;
    char *copy = copy_value(option, text, beside);
    if (!copy)
        return error_set(error, RECURD_NO_MEMORY, "no memory for its value");
    const recurd_status status = option_value_set(option, copy, wins ? options : &unused, error);
    free(wins ? setting->text : copy);
    if (wins) {
        setting->text = copy;
        setting->source = source;
    }
    return status;
}

static recurd_status read_flags(struct options *options, int count, const char *const *arguments,
                                struct error *error)
{
    for (int i = 0; i < count; i++) {
        const char *argument = strcmp(arguments[i], "-h") == 0 ? "--help" : arguments[i];
        if (argument[0] != '-')
            return error_set(error, RECURD_INVALID,
                             "\"%.64s\" belongs to no option; quote a value that has spaces, and "
                             "give a file as --config FILE",
                             argument);
        const char *name = argument + 1 + (argument[1] == '-');
        const size_t length = strcspn(name, "=");
        struct spelling_guess guess;
        const struct option *option = find(name, length, &guess);
        if (!option)
            return refuse_name("--", &guess, error);

        const char *value = name[length] == '=' ? name + length + 1 : NULL;
        if (value && option->kind == OPTION_ACTION)
            return error_set(error, RECURD_INVALID, "--%s takes no value", option->name);
        if (!value && option->kind != OPTION_ACTION && option->kind != OPTION_SWITCH) {
            if (i + 1 == count || strncmp(arguments[i + 1], "--", 2) == 0)
                return error_set(error, RECURD_INVALID, "--%s needs a value: %s", option->name,
                                 option->help);
            value = arguments[++i];
        }
        if (set(options, option, value ? value : "yes", OPTION_FROM_FLAG, NULL, error))
            return error_wrap(error, "--%s", option->name);
    }
    return RECURD_OK;
}

/* Clients, and Kubernetes, set other RECURD_* variables, so an unknown one is no error. */
static recurd_status read_variable(struct options *options, const char *entry, struct error *error)
{
    const char *value = strchr(entry, '=');
    if (strncmp(entry, OPTION_VARIABLE_PREFIX, PREFIX_LENGTH) != 0 || !value || value[1] == '\0')
        return RECURD_OK;
    const int length = (int)(value - entry);
    struct spelling_guess guess;
    const struct option *option = find(entry + PREFIX_LENGTH, length - PREFIX_LENGTH, &guess);
    if (!option && guess.is_slip)
        log_line(LOG_LEVEL_WARNING, "%.*s is ignored; did you mean %s?", length, entry,
                 option_variable(guess.best).text);
    if (option && option->kind != OPTION_ACTION &&
        set(options, option, value + 1, OPTION_FROM_VARIABLE, NULL, error))
        return error_wrap(error, "%.*s", length, entry);
    return RECURD_OK;
}

static recurd_status apply_line(struct options *options, const char *path, int number,
                                const struct config_line *line, struct error *error)
{
    const char *name = line->name + strspn(line->name, "-");
    if (strncasecmp(name, OPTION_VARIABLE_PREFIX, PREFIX_LENGTH) == 0)
        name += PREFIX_LENGTH;
    struct spelling_guess guess;
    const struct option *option = find(name, strlen(name), &guess);
    if (!option)
        return refuse_name("", &guess, error);
    if (option->kind == OPTION_ACTION || option->offset == offsetof(struct options, config))
        return error_set(error, RECURD_INVALID, "%s cannot be set in a file", option->name);

    struct option_setting *setting = setting_of(options, option);
    if (setting->line)
        return error_set(error, RECURD_INVALID, "%s is already set on line %d; keep one of the two",
                         option->name, setting->line);
    setting->line = number;
    if (!line->value && option->kind != OPTION_SWITCH)
        return error_set(error, RECURD_INVALID, "%s needs a value: %s", option->name, option->help);
    const char *value = line->value ? line->value : "yes";
    if (value[0] && set(options, option, value, OPTION_FROM_FILE, path, error))
        return error_wrap(error, "%s", option->name);
    return RECURD_OK;
}

recurd_status options_apply_config(struct options *options, const char *path, char *text,
                                   struct error *error)
{
    int number = 1;
    for (char *each; (each = text_file_next_line(&text)); number++) {
        struct config_line line;
        if (config_line_parse(each, &line, error) ||
            (line.name && apply_line(options, path, number, &line, error)))
            return error_wrap(error, "%s, line %d", path, number);
    }
    return RECURD_OK;
}

static recurd_status read_config(struct options *options, struct error *error)
{
    char *text = NULL;
    if (text_file_read(options->config, MAX_CONFIG_BYTES, &text, error))
        return error_wrap(error, "cannot read the config file %s", options->config);
    const recurd_status status = options_apply_config(options, options->config, text, error);
    free(text);
    return status;
}

recurd_status options_parse(int count, const char *const *arguments, const char *const *environment,
                            struct options *options, struct error *error)
{
    *options = (struct options){.settings = calloc(option_table_length, sizeof *options->settings)};
    if (!options->settings)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the options");
    for (const struct option *row = option_table; row < option_table + option_table_length; row++)
        if (row->preset && set(options, row, row->preset, OPTION_FROM_DEFAULT, NULL, error))
            return error_wrap(error, "the default of --%s", row->name);

    if (read_flags(options, count, arguments, error))
        return error->status;
    if (options->help || options->version || options->reference)
        return RECURD_OK;
    for (; environment && *environment; environment++)
        if (read_variable(options, *environment, error))
            return error->status;
    return options->config ? read_config(options, error) : RECURD_OK;
}

void options_destroy(struct options *options)
{
    for (size_t i = 0; options->settings && i < option_table_length; i++)
        free(options->settings[i].text);
    free(options->settings);
    *options = (struct options){0};
}
