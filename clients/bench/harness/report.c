#include "clients/bench/harness/report.h"

#include "protocol/base/size.h"

#include <assert.h>
#include <math.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

/* Figures */

struct report report_create(bool json)
{
    return (struct report){json ? REPORT_JSON : REPORT_TEXT, stdout, json_object()};
}

void report_print_json(const struct report *report, bool indented)
{
    if (report->style != REPORT_JSON)
        return;
    json_dumpf(report->root, report->out, JSON_INDENT(indented ? 2 : 0) | JSON_REAL_PRECISION(7));
    fputc('\n', report->out);
    fflush(report->out);
}

void report_add(json_t *object, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    json_object_update_new(object, json_vpack_ex(NULL, 0, format, arguments));
    va_end(arguments);
}

json_t *report_real(double number)
{
    return isfinite(number) ? json_real(number) : json_null();
}

/* Within a pattern, the path ends at a colon or a brace. */
json_t *report_find(const json_t *figures, const char *path)
{
    for (size_t length; (length = strcspn(path, "/:}")); path += length + (path[length] == '/')) {
        char key[64];
        snprintf(key, sizeof key, "%.*s", (int)length, path);
        figures = json_is_array(figures) ? json_array_get(figures, strtoul(key, NULL, 10))
                                         : json_object_get(figures, key);
    }
    return (json_t *)figures;
}

double report_figure(const json_t *figures, const char *path)
{
    return json_number_value(report_find(figures, path));
}

/* Patterns */

/* Three digits of a small number, or a large one in groups of three. */
static void write_grouped(FILE *out, double number)
{
    if (number < 999.5) {
        fprintf(out, "%.3g", number);
        return;
    }
    char digits[32];
    snprintf(digits, sizeof digits, "%.0f", number);
    for (const char *digit = digits; *digit; digit++)
        fprintf(out, "%s%c", digit > digits && strlen(digit) % 3 == 0 ? "," : "", *digit);
}

static void write_number(FILE *out, double number, const char *format)
{
    const int decimals = format[0] == '.' ? format[1] - '0' : 0;
    const int kind = format[0] == '.' ? format[2] : format[0];
    if (kind == 'u') {
        const int unit = fabs(number) < 999.5 ? 0 : fabs(number) < 999500 ? 1 : 2;
        write_grouped(out, number / pow(1000, unit));
        fputs((const char *const[]){" us", " ms", " s"}[unit], out);
    } else if (kind == 'b') {
        fputs(size_text((size_t)number).text, out);
    } else if (kind == '%') {
        fprintf(out, "%.*f%%", decimals, 100 * number);
    } else if (format[0] == '.') {
        fprintf(out, kind == 'f' ? "%.*f" : kind == 'e' ? "%.*e" : "%.*g", decimals, number);
    } else {
        write_grouped(out, number);
    }
}

static void write_object(FILE *out, json_t *object)
{
    const char *separator = "";
    const char *name;
    json_t *value;
    json_object_foreach (object, name, value) {
        fputs(separator, out);
        separator = ", ";
        if (json_is_string(value)) {
            fprintf(out, "%s (%s)", json_string_value(value), name);
        } else {
            write_grouped(out, json_number_value(value));
            fprintf(out, " %s", name);
        }
    }
}

/* Returns false if there is no figure. */
static bool write_value(FILE *out, json_t *value, const char *format)
{
    if (json_is_string(value))
        fputs(json_string_value(value), out);
    else if (json_is_boolean(value))
        fputs(json_is_true(value) ? "yes" : "no", out);
    else if (json_is_number(value))
        write_number(out, json_number_value(value), format);
    else if (json_object_size(value) > 0)
        write_object(out, value);
    else
        return false;
    return true;
}

struct report_text report_format(const json_t *figures, const char *pattern)
{
    struct report_text result = {.is_whole = true};
    FILE *out = fmemopen(result.text, sizeof result.text - 1, "w");
    assert(out);
    for (; *pattern; pattern++) {
        if (*pattern != '{') {
            fputc(*pattern, out);
            continue;
        }
        const char *format = pattern + strcspn(pattern, ":}");
        if (!write_value(out, report_find(figures, pattern + 1), format + (*format == ':'))) {
            fputc('-', out);
            result.is_whole = false;
        }
        pattern = strchr(pattern, '}');
    }
    fclose(out);
    return result;
}

/* Lines and tables */

static void write_text(const struct report *report, const char *text)
{
    for (; *text && report->style != REPORT_JSON; text++) {
        if (report->style == REPORT_HTML && strchr("<>&\"'", *text))
            fprintf(report->out, "&#%d;", *text);
        else
            fputc(*text, report->out);
    }
    fflush(report->out);
}

static void write_tag(const struct report *report, const char *tag)
{
    if (report->style == REPORT_HTML)
        fputs(tag, report->out);
}

/* An HTML element, whose end tag is implied, or a padded text. */
static void write_cell(const struct report *report, const char *tag, int width, const char *text)
{
    struct report_text padded;
    snprintf(padded.text, sizeof padded.text, "%*s", width, text);
    write_tag(report, tag);
    write_text(report, report->style == REPORT_HTML ? text : padded.text);
}

void report_print(const struct report *report, const json_t *figures, const char *pattern)
{
    write_text(report, report_format(figures, pattern).text);
}

void report_lines(const struct report *report, const struct report_line *lines,
                  const json_t *figures)
{
    const char *printed = "";
    write_tag(report, "<dl>");
    for (; lines->label; lines++) {
        if (strcmp(lines->label, printed) == 0 || !report_format(figures, lines->pattern).is_whole)
            continue;
        printed = lines->label;
        write_cell(report, "<dt>", -14, lines->label);
        write_cell(report, "<dd>", 0, report_format(figures, lines->pattern).text);
        write_text(report, "\n");
    }
    write_tag(report, "</dl>\n");
}

void report_headings(const struct report *report, const struct column *columns)
{
    for (const struct column *column = columns; *column->pattern; column++) {
        write_text(report, column == columns ? "\n" : " ");
        write_cell(report, "<th>", column->width, column->heading);
    }
    write_text(report, "\n");
}

void report_row(const struct report *report, const struct column *columns, const json_t *row,
                const char *remark)
{
    write_tag(report, "<tr>");
    for (const struct column *column = columns; *column->pattern; column++) {
        const struct report_text cell = report_format(row, column->pattern);
        write_text(report, column == columns ? "" : " ");
        write_cell(report, "<td>", column->width, cell.is_whole ? cell.text : "-");
    }
    write_text(report, remark);
    write_text(report, "\n");
}

void report_table(const struct report *report, const struct column *columns, const json_t *rows)
{
    write_tag(report, "<div class=\"table\"><table><tr>");
    report_headings(report, columns);
    for (size_t i = 0; i < json_array_size(rows); i++)
        report_row(report, columns, json_array_get(rows, i), "");
    write_tag(report, "</table></div>\n");
}
