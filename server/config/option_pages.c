/* The options table as --help, as the reference page, and as a config file. */
#include "server/config/options.h"
#include "settings/command_line.h"

#include <string.h>

enum {
    SOURCE_COLUMN = 44
};

static const char page_head[] =
    "# Options\n"
    "\n"
    "<!-- Written by: recurd --reference -->\n"
    "\n"
    "Each option of `recurd` can be given in three ways. The first that has it wins.\n"
    "\n"
    "| Way | Example |\n"
    "|---|---|\n"
    "| A flag | `--device-memory 8G` or `--device-memory=8G` |\n"
    "| A variable | `RECURD_DEVICE_MEMORY=8G`. An empty one counts as unset |\n"
    "| A line of the `--config` file | `device-memory = 8G` |\n"
    "\n"
    "A config file has one option on each line, as `name = value`, `name: value` or `name value`.\n"
    "Letter case, `_` for `-`, quotes, `#` comments, `[sections]` and line endings make no\n"
    "difference. The file is UTF-8, with or without a byte order mark. A relative path starts at\n"
    "the file's folder. An unknown or repeated name, a curly quote or a no-break space stops the\n"
    "daemon with status 2, and `--print-config` checks without starting it.\n"
    "\n"
    "| Value | Examples |\n"
    "|---|---|\n"
    "| `SIZE` | `4096`, `512M`, `1.5 gb`, `8Gi`, `8GiB`: all powers of 1,024. Where a share is "
    "allowed, `80%` |\n"
    "| `TIME` | `500ms`, `30s`, `1m30s`, `2 hours`, `7d`. A number alone is seconds. `off` is 0 |\n"
    "| `N` | `65536`, `65,536`, `65_536` |\n"
    "| A switch | `yes`, `true`, `on`, `1` and their opposites. `--NAME` is `yes`, `--no-NAME` is "
    "`no` |\n";

void options_print_help(FILE *out)
{
    fputs(
        "Usage: recurd [OPTION]...\n"
        "Keeps the recurrent states of linear-attention models in GPU memory, and advances them.\n"
        "\n"
        "A flag such as --device-memory 8G overrides the variable RECURD_DEVICE_MEMORY, which\n"
        "overrides the line \"device-memory = 8G\" in the --config file.\n",
        out);
    command_line_print_help((struct flag_group[]){{option_table}, {0}}, out);
}

static void print_cell_text(FILE *out, const char *text)
{
    for (; text && *text; text++)
        fprintf(out, "%s%c", *text == '|' ? "\\" : "", *text);
}

void options_print_reference(FILE *out)
{
    fputs(page_head, out);
    for (const struct flag *row = option_table; row->name; row++) {
        if (row->heading)
            fprintf(out, "\n## %s\n\n| Option | Meaning | Default | Range |\n|---|---|---|---|\n",
                    row->heading);
        fprintf(out, "| `--%s%s", row->name, row->placeholder ? " " : "");
        print_cell_text(out, row->placeholder);
        fputs("` | ", out);
        print_cell_text(out, row->help);
        fputs(" |", out);
        if (row->preset)
            fprintf(out, " `%s`", row->preset);
        fputs(" |", out);
        if (row->most > 0)
            fprintf(out, " %s to %s", flag_bound(row, row->least).text,
                    flag_bound(row, row->most).text);
        fputs(" |\n", out);
    }
}

/* A URL's user and password are not shown. */
static int print_setting(FILE *out, const char *name, const char *text)
{
    const bool is_plain =
        !strpbrk(text, "#;\"'") && text[0] != ' ' && text[strlen(text) - 1] != ' ';
    const char *quote = is_plain ? "" : strchr(text, '"') ? "'" : "\"";
    const char *scheme_end = strstr(text, "://");
    const char *host = scheme_end && scheme_end[3] != '/' ? strrchr(scheme_end, '@') : NULL;
    if (host)
        return fprintf(out, "%s = %s%.*s://***%s%s", name, quote, (int)(scheme_end - text), text,
                       host, quote);
    return fprintf(out, "%s = %s%s%s", name, quote, text, quote);
}

void options_print_config(const struct options *options, FILE *out)
{
    for (size_t i = 0; option_table[i].name; i++) {
        const struct flag *row = &option_table[i];
        const struct option_setting *setting = &options->settings[i];
        if (row->kind == FLAG_ACTION || row->offset == offsetof(struct options, config))
            continue;
        if (!setting->text) {
            fprintf(out, "# %s is not set\n", row->name);
            continue;
        }
        const int width = print_setting(out, row->name, setting->text);
        fprintf(out, "%*s # ", width < SOURCE_COLUMN ? SOURCE_COLUMN - width : 0, "");
        if (setting->source == OPTION_FROM_FLAG)
            fprintf(out, "from --%s\n", row->name);
        else if (setting->source == OPTION_FROM_VARIABLE)
            fprintf(out, "from %s\n", option_variable(row->name).text);
        else
            fputs(setting->source == OPTION_FROM_FILE ? "from the file\n" : "the default\n", out);
    }
}
