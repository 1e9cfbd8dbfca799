#include "server/config/options.h"

#include "protocol/base/size.h"
#include "protocol/base/text_file.h"
#include "server/observe/log.h"
#include "settings/command_line.h"
#include "settings/name_value.h"

#include <assert.h>
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define PREFIX "RECURD_"

enum {
    PREFIX_LENGTH = sizeof PREFIX - 1,
    MAX_CONFIG_BYTES = 1 << 20
};

static const struct flag_group groups[] = {{option_table}, {0}};

struct option_variable option_variable(const char *name)
{
    struct option_variable variable;
    snprintf(variable.text, sizeof variable.text, PREFIX "%s", name);
    for (char *at = variable.text; *at; at++)
        *at = (char)(*at == '-' ? '_' : toupper((unsigned char)*at));
    return variable;
}

static struct option_setting *setting_of(struct options *options, const struct flag *option)
{
    assert(option - option_table < OPTIONS_MAX);
    return &options->settings[option - option_table];
}

/* Expands "~/" in a path, and starts a relative one at the folder of `file`, if that is given. */
static char *copy_value(const struct flag *option, const char *text, const char *file)
{
    const char *home = getenv("HOME");
    const char *slash = file ? strrchr(file, '/') : NULL;
    char *copy = NULL;
    int length = 0;
    if (option->kind == FLAG_PATH && home && text[0] == '~' && (!text[1] || text[1] == '/'))
        length = asprintf(&copy, "%s%s", home, text + 1);
    else if (option->kind == FLAG_PATH && slash && text[0] && text[0] != '/')
        length = asprintf(&copy, "%.*s/%s", (int)(slash - file), file, text);
    else
        copy = strdup(text);
    if (length < 0 || !copy)
        return NULL;
    if (option->kind != FLAG_PATH) {
        const char *trimmed = text_file_trim(copy);
        memmove(copy, trimmed, strlen(trimmed) + 1);
    }
    return copy;
}

/* A value that is overridden is still checked, so that a mistake shows before it matters. */
static recurd_status set(struct options *options, const struct flag *option, const char *text,
                         enum option_source source, const char *file, struct error *error)
{
    struct option_setting *setting = setting_of(options, option);
    struct options unused;
    const bool wins = source >= setting->source;
    char *copy = copy_value(option, text, file);
    if (!copy)
        return error_set(error, RECURD_NO_MEMORY, "no memory for its value");
    const recurd_status status = flag_set(option, copy, wins ? options : &unused, error);
    free(wins ? setting->text : copy);
    if (wins) {
        setting->text = copy;
        setting->source = source;
    }
    return status;
}

/* Clients, and Kubernetes, set other RECURD_* variables, so an unknown one is no error. */
static recurd_status read_variable(struct options *options, const char *entry, struct error *error)
{
    const char *value = strchr(entry, '=');
    if (strncmp(entry, PREFIX, PREFIX_LENGTH) != 0 || !value || value[1] == '\0')
        return RECURD_OK;
    const int length = (int)(value - entry);
    struct spelling_guess guess = {entry + PREFIX_LENGTH, length - PREFIX_LENGTH};
    const struct flag *option = command_line_find(groups, &guess, NULL);
    if (!option && guess.is_slip)
        log_line(LOG_LEVEL_WARNING, "%.*s is ignored; did you mean %s?", length, entry,
                 option_variable(guess.best).text);
    if (option && option->kind != FLAG_ACTION &&
        set(options, option, value + 1, OPTION_FROM_VARIABLE, NULL, error))
        return error_wrap(error, "%.*s", length, entry);
    return RECURD_OK;
}

struct config_file {
    struct options *options;
    const char *path;
};

/* A name in the file may also be spelt as its flag or as its variable. */
static recurd_status apply_line(const struct name_value *entry, void *context, struct error *error)
{
    const struct config_file *file = context;
    size_t skipped = strspn(entry->name, "-");
    if (strncasecmp(entry->name + skipped, PREFIX, PREFIX_LENGTH) == 0)
        skipped += PREFIX_LENGTH;
    struct spelling_guess guess = {entry->name + skipped, entry->name_length - skipped};
    const struct flag *option = command_line_find(groups, &guess, NULL);
    if (!option)
        return command_line_refuse("", &guess, error);
    if (option->kind == FLAG_ACTION || option->offset == offsetof(struct options, config))
        return error_set(error, RECURD_INVALID, "%s cannot be set in a file", option->name);

    struct option_setting *setting = setting_of(file->options, option);
    if (setting->line)
        return error_set(error, RECURD_INVALID, "%s is already set on line %d; keep one of the two",
                         option->name, setting->line);
    setting->line = entry->line;
    if (!entry->value && option->placeholder)
        return error_set(error, RECURD_INVALID, "%s needs a value: %s", option->name, option->help);
    const char *value = entry->value ? entry->value : "yes";
    if (value[0] && set(file->options, option, value, OPTION_FROM_FILE, file->path, error))
        return error_wrap(error, "%s", option->name);
    return RECURD_OK;
}

recurd_status options_apply_config(struct options *options, const char *path, char *text,
                                   struct error *error)
{
    if (name_value_read(text, NULL, apply_line, &(struct config_file){options, path}, error))
        return error_wrap(error, "%s", path);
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

recurd_status options_check(const struct options *options, struct error *error)
{
    size_t device_bytes = 0;
    if (size_parse(options->device_memory, (size_t)1 << 50, &device_bytes, error))
        return error_wrap(error, "--device-memory");
    if (device_bytes < OPTIONS_MIN_DEVICE_BYTES)
        return error_set(error, RECURD_INVALID,
                         "--device-memory: %s is too little; give at least %s",
                         size_text(device_bytes).text, size_text(OPTIONS_MIN_DEVICE_BYTES).text);
    if (!options->state_dir && (options->save_tokens > 0 || options->save_interval_ms > 0))
        return error_set(error, RECURD_INVALID, "automatic saves need a --state-dir");
    if (!options->store && options->store_after_ms > 0)
        return error_set(error, RECURD_INVALID, "--store-after needs a --store");
    if (options->store && !options->state_dir)
        return error_set(error, RECURD_INVALID,
                         "--store needs a --state-dir, through which states pass; it may be one "
                         "that does not outlast the machine");
    return RECURD_OK;
}

recurd_status options_parse(char *const *words, char *const *environment, struct options *options,
                            struct error *error)
{
    *options = (struct options){0};
    for (const struct flag *row = option_table; row->name; row++)
        if (row->preset && set(options, row, row->preset, OPTION_FROM_DEFAULT, NULL, error))
            return error_wrap(error, "the default of --%s", row->name);

    for (struct command_line line = {groups, words}; *line.words;) {
        if (command_line_next(&line, error))
            return error->status;
        if (line.flag && set(options, line.flag, line.value, OPTION_FROM_FLAG, NULL, error))
            return error_wrap(error, "--%s", line.flag->name);
    }
    if (options->help || options->version || options->reference)
        return RECURD_OK;
    for (; *environment; environment++)
        if (read_variable(options, *environment, error))
            return error->status;
    return options->config ? read_config(options, error) : RECURD_OK;
}

void options_destroy(struct options *options)
{
    for (size_t i = 0; i < OPTIONS_MAX; i++)
        free(options->settings[i].text);
    *options = (struct options){0};
}
