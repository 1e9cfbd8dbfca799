#include "server/options.h"

#include "protocol/size.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum option_kind {
    OPTION_SWITCH,  /* bool */
    OPTION_TEXT,    /* const char * */
    OPTION_BUDGET,  /* const char *: a size or a share */
    OPTION_SIZE,    /* int64_t bytes */
    OPTION_COUNT,   /* int64_t */
    OPTION_DURATION /* int64_t milliseconds */
};

/* Numbers are written as they would be typed, so that the help and the messages can show them. */
struct option {
    const char *name;
    const char *placeholder;
    enum option_kind kind;
    size_t offset;
    const char *preset;
    const char *least;
    const char *most;
    const char *help;
};

#define FIELD(name) offsetof(struct options, name)

static const struct option table[] = {
    {"--listen", "URL", OPTION_TEXT, FIELD(listen),
     .help = "ipc://PATH or tcp://HOST:PORT; by default a socket private to this user"},
    {"--device", "DEVICE", OPTION_TEXT, FIELD(device), .preset = "auto",
     .help = "auto, cpu or cuda:N; auto takes a GPU if there is one"},
    {"--device-memory", "SIZE", OPTION_BUDGET, FIELD(device_memory), .preset = "50%",
     .help = "all that is allocated on the device: 8G, 512MiB, or a share of its free memory"},
    {"--host-buffer-memory", "SIZE", OPTION_SIZE, FIELD(host_buffer_bytes), "4GiB", "0", "16TiB",
     "pinned host memory for all callers' shared buffers"},
    {"--max-sequences", "N", OPTION_COUNT, FIELD(max_sequences), "65536", "1", "16777216",
     "sequences that may exist at once"},
    {"--max-message-size", "SIZE", OPTION_SIZE, FIELD(max_message_bytes), "64MiB", "64KiB", "1GiB",
     "the largest request; clients split longer chunks"},
    {"--max-connections", "N", OPTION_COUNT, FIELD(max_connections), "4096", "1", "1048576",
     "callers that may be connected at once"},
    {"--max-in-flight", "N", OPTION_COUNT, FIELD(max_in_flight), "64", "1", "4096",
     "requests that one caller may have unanswered"},
    {"--reply-timeout", "TIME", OPTION_DURATION, FIELD(reply_timeout_ms), "30s", "1ms", "24h",
     "a caller that leaves replies waiting this long is disconnected"},
    {"--stop-timeout", "TIME", OPTION_DURATION, FIELD(stop_timeout_ms), "30s", "1ms", "24h",
     "how long accepted requests may take to finish after SIGTERM or SIGINT"},
    {"--help", "", OPTION_SWITCH, FIELD(help), .help = "print this and exit"},
    {"--version", "", OPTION_SWITCH, FIELD(version), .help = "print the version and exit"},
};

enum {
    TABLE_LENGTH = sizeof table / sizeof table[0]
};

static recurd_status parse_count(const char *text, int64_t *count, struct error *error)
{
    char *end = NULL;
    errno = 0;
    *count = strtoll(text, &end, 10);
    if (end == text || errno != 0 || end[strspn(end, " \t")] != '\0')
        return error_set(error, RECURD_INVALID, "\"%.64s\" is not a whole number", text);
    return RECURD_OK;
}

static recurd_status parse_duration(const char *text, int64_t *ms, struct error *error)
{
    static const struct {
        const char *name;
        double ms;
    } units[] = {{"", 1e3},  {"ms", 1},    {"s", 1e3},  {"sec", 1e3},
                 {"m", 6e4}, {"min", 6e4}, {"h", 3.6e6}};
    char *unit = NULL;
    const double value = strtod(text, &unit);
    const bool numeric = unit != text && value >= 0 && value < 1e9;
    while (isspace((unsigned char)*unit))
        unit++;
    for (size_t i = 0; numeric && i < sizeof units / sizeof units[0]; i++) {
        if (strcasecmp(unit, units[i].name) == 0) {
            *ms = (int64_t)(value * units[i].ms);
            return RECURD_OK;
        }
    }
    return error_set(error, RECURD_INVALID, "\"%.64s\" is not a time such as 500ms, 30s or 2m",
                     text);
}

static recurd_status parse_number(enum option_kind kind, const char *text, int64_t *number,
                                  struct error *error)
{
    if (kind == OPTION_COUNT)
        return parse_count(text, number, error);
    if (kind == OPTION_DURATION)
        return parse_duration(text, number, error);
    size_t bytes = 0;
    const recurd_status status = size_parse(text, 0, &bytes, error);
    *number = (int64_t)bytes;
    return status;
}

static recurd_status set_number(const struct option *option, const char *text, int64_t *number,
                                struct error *error)
{
    int64_t least = 0;
    int64_t most = 0;
    if (parse_number(option->kind, text, number, error) ||
        parse_number(option->kind, option->least, &least, error) ||
        parse_number(option->kind, option->most, &most, error))
        return error->status;
    if (*number < least || *number > most)
        return error_set(error, RECURD_INVALID, "%.64s is not between %s and %s", text,
                         option->least, option->most);
    return RECURD_OK;
}

static recurd_status set(struct options *options, const struct option *option, const char *text,
                         struct error *error)
{
    void *field = (char *)options + option->offset;
    size_t bytes = 0;
    switch (option->kind) {
    case OPTION_SWITCH:
        *(bool *)field = true;
        return text ? error_set(error, RECURD_INVALID, "it takes no value") : RECURD_OK;
    case OPTION_TEXT:
        *(const char **)field = text;
        return RECURD_OK;
    case OPTION_BUDGET:
        *(const char **)field = text;
        return size_parse(text, 1, &bytes, error);
    default:
        return set_number(option, text, field, error);
    }
}

static const struct option *find(const char *name, size_t length, struct error *error)
{
    for (size_t i = 0; i < TABLE_LENGTH; i++)
        if (strlen(table[i].name) == length && strncmp(table[i].name, name, length) == 0)
            return &table[i];
    error_set(error, RECURD_INVALID, "there is no option \"%.*s\"", (int)size_min(length, 64),
              name);
    for (size_t i = 0; i < TABLE_LENGTH; i++)
        error_offer(error, i, table[i].name);
    return NULL;
}

recurd_status options_parse(int count, const char *const *arguments, struct options *options,
                            struct error *error)
{
    *options = (struct options){0};
    for (size_t i = 0; i < TABLE_LENGTH; i++)
        if (table[i].preset && set(options, &table[i], table[i].preset, error))
            return error->status;

    for (int i = 0; i < count; i++) {
        const char *argument = strcmp(arguments[i], "-h") == 0 ? "--help" : arguments[i];
        const size_t length = strcspn(argument, "=");
        const struct option *option = find(argument, length, error);
        if (!option)
            return error->status;

        const char *value = argument[length] == '=' ? argument + length + 1 : NULL;
        if (!value && option->kind != OPTION_SWITCH) {
            if (i + 1 == count || strncmp(arguments[i + 1], "--", 2) == 0)
                return error_set(error, RECURD_INVALID, "%s needs a value: %s", option->name,
                                 option->help);
            value = arguments[++i];
        }
        if (set(options, option, value, error))
            return error_wrap(error, "%s", option->name);
    }
    return RECURD_OK;
}

void options_print_help(FILE *out)
{
    fputs(
        "Usage: recurd [OPTION]...\n"
        "Keeps the recurrent states of linear-attention models in GPU memory, and advances them.\n"
        "\n",
        out);
    for (size_t i = 0; i < TABLE_LENGTH; i++) {
        const struct option *option = &table[i];
        fprintf(out, "  %s%s%s", option->name, option->placeholder[0] ? " " : "",
                option->placeholder);
        if (option->preset)
            fprintf(out, "  (default %s)", option->preset);
        fprintf(out, "\n      %s\n", option->help);
    }
}
