#include "clients/bench/load/trace/trace.h"

#include "clients/bench/harness/csv.h"
#include "clients/bench/load/trace/trace_fields.h"
#include "protocol/base/text_file.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

enum {
    HEADER_LINES = 32 /* titles and notes may come before it */
};

static const char comment_marks[] = "#/`";
static const char *const field_names[TRACE_FIELD_COUNT] = {"time", "conversation", "input_tokens",
                                                           "output_tokens"};

/* One turn as it is written. A value is NULL if there is no such column. */
struct row {
    char delimiter;
    const char *values[TRACE_FIELD_COUNT];
    double unit_s; /* that the trace gives for its times, or 0 */
};

struct reader {
    struct trace *trace;
    size_t capacity;
    json_t *numbers; /* of the conversations, by name */
    struct trace_clock clock;
    bool is_timed;
};

static recurd_status no_memory(struct error *error)
{
    return error_set(error, RECURD_NO_MEMORY, "no memory for the trace");
}

static bool is_missing(const struct row *row, enum trace_field field)
{
    return !row->values[field] || csv_is_missing(row->values[field]);
}

static recurd_status read_tokens(const struct row *row, enum trace_field field, int32_t *tokens,
                                 struct error *error)
{
    double number = 0;
    if (row->values[field] && is_missing(row, field))
        return error_set(error, RECURD_INVALID, "%s has no value; write 0 for none",
                         field_names[field]);
    if (row->values[field] && csv_number(row->values[field], row->delimiter, true, &number, error))
        return error_wrap(error, "%s", field_names[field]);
    if (number < 0 || number > TRACE_MAX_TOKENS)
        return error_set(error, RECURD_INVALID, "%s is %.40s, but must be from 0 to %d",
                         field_names[field], row->values[field], TRACE_MAX_TOKENS);
    *tokens = (int32_t)number;
    return RECURD_OK;
}

/* A turn that names no conversation is one by itself. */
static int32_t number_conversation(struct reader *reader, const struct row *row)
{
    const char *name = row->values[TRACE_CONVERSATION];
    const bool is_named = !is_missing(row, TRACE_CONVERSATION);
    const json_t *known = is_named ? json_object_get(reader->numbers, name) : NULL;
    if (known)
        return (int32_t)json_integer_value(known);
    const int32_t number = (int32_t)reader->trace->conversations++;
    if (is_named)
        json_object_set_new_nocheck(reader->numbers, name, json_integer(number));
    return number;
}

static recurd_status add_turn(struct reader *reader, const struct row *row, struct error *error)
{
    struct trace *trace = reader->trace;
    struct trace_turn turn = {0};
    const bool is_timed = !is_missing(row, TRACE_TIME);
    if (!row->values[TRACE_INPUT] && !row->values[TRACE_OUTPUT])
        return error_set(error, RECURD_INVALID, "there is no input_tokens or output_tokens");
    if (read_tokens(row, TRACE_INPUT, &turn.input_tokens, error) ||
        read_tokens(row, TRACE_OUTPUT, &turn.output_tokens, error) ||
        (is_timed && trace_clock_read(&reader->clock, row->values[TRACE_TIME], row->delimiter,
                                      row->unit_s, &turn.time_s, error)))
        return error->status;
    if (trace->count > 0 && is_timed != reader->is_timed)
        return error_set(error, RECURD_INVALID, "some turns have a time, and others none");
    reader->is_timed = is_timed;
    turn.conversation = number_conversation(reader, row);
    if (trace->count == reader->capacity) {
        reader->capacity = 2 * reader->capacity + 64;
        struct trace_turn *turns = realloc(trace->turns, reader->capacity * sizeof *turns);
        if (!turns)
            return no_memory(error);
        trace->turns = turns;
    }
    trace->turns[trace->count++] = turn;
    return RECURD_OK;
}

/* JSON */

static recurd_status add_object(struct reader *reader, json_t *object, struct error *error)
{
    if (!json_is_object(object))
        return error_set(error, RECURD_INVALID, "a turn must be an object");

    /* Mooncake's traces count milliseconds, and are known by this key. */
    struct row row = {',', .unit_s = json_object_get(object, "hash_ids") ? 1e-3 : 0};
    char numbers[TRACE_FIELD_COUNT][32];
    const char *name;
    json_t *value;
    json_object_foreach (object, name, value) {
        const struct trace_column column = trace_column_named(name);
        const enum trace_field field = column.field;
        if (field == TRACE_FIELD_COUNT || json_is_null(value))
            continue;
        if (row.values[field] || !(json_is_string(value) || json_is_number(value)))
            return error_set(error, RECURD_INVALID, "\"%.40s\" %s %s", name,
                             row.values[field] ? "is a second" : "is no number or text, so no",
                             field_names[field]);
        if (json_is_integer(value))
            snprintf(numbers[field], sizeof *numbers, "%lld", json_integer_value(value));
        else
            snprintf(numbers[field], sizeof *numbers, "%.17e", json_real_value(value));
        row.values[field] = json_is_string(value) ? json_string_value(value) : numbers[field];
        row.unit_s = column.unit_s > 0 ? column.unit_s : row.unit_s;
    }
    return add_turn(reader, &row, error);
}

/* Objects one after another, however they are laid out, and whether or not they are in an array. */
static recurd_status read_json(struct reader *reader, const char *text, struct error *error)
{
    const char *const end = text + strlen(text);
    for (int line = 1; text < end;) {
        size_t length =
            strchr(comment_marks, *text) ? strcspn(text, "\n") : strspn(text, " \t\n,[]");
        if (length == 0) {
            json_error_t problem;
            json_t *value = json_loadb(text, (size_t)(end - text),
                                       JSON_DISABLE_EOF_CHECK | JSON_DECODE_ANY, &problem);
            if (!value)
                return error_set(error, RECURD_INVALID, "line %d: %s", line + problem.line - 1,
                                 problem.text);
            const recurd_status status = add_object(reader, value, error);
            json_decref(value);
            if (status)
                return error_wrap(error, "line %d", line);
            length = (size_t)problem.position;
        }
        for (; length > 0; length--)
            line += *text++ == '\n';
    }
    return RECURD_OK;
}

/* CSV */

struct header {
    int columns[TRACE_FIELD_COUNT]; /* -1 if absent */
    int found;
    int count;
    double unit_s;
    const char *repeated; /* a field that two columns give, or NULL */
};

static struct header read_header(const struct csv_record *record)
{
    struct header header = {{-1, -1, -1, -1}, .count = record->count};
    for (int i = 0; i < record->count; i++) {
        const struct trace_column column = trace_column_named(record->fields[i]);
        if (column.field == TRACE_FIELD_COUNT)
            continue;
        if (header.columns[column.field] >= 0)
            header.repeated = field_names[column.field];
        header.columns[column.field] = i;
        header.unit_s = column.unit_s > 0 ? column.unit_s : header.unit_s;
        header.found++;
    }
    if (header.columns[TRACE_INPUT] < 0 && header.columns[TRACE_OUTPUT] < 0)
        header.found = 0;
    return header;
}

/* Leaves `csv` after the first line that names tokens, by the delimiter that finds most names. */
static recurd_status find_header(struct csv_reader *csv, struct header *header, struct error *error)
{
    for (char *line; !header->found && csv->lines_read < HEADER_LINES && *csv->next &&
                     (line = strsep(&csv->next, "\n"));) {
        csv->next = csv->next ? csv->next : line + strlen(line);
        csv->lines_read++;
        for (const char *delimiter = ",;\t|"; *delimiter; delimiter++) {
            char *copy = strdup(line);
            struct csv_record record;
            if (copy && csv_next(&(struct csv_reader){copy, *delimiter}, &record) &&
                read_header(&record).found > header->found) {
                *header = read_header(&record);
                csv->delimiter = *delimiter;
            }
            free(copy);
        }
    }
    if (header->repeated)
        return error_set(error, RECURD_INVALID, "line %d: two columns give %s; rename one",
                         csv->lines_read, header->repeated);
    return header->found ? RECURD_OK
                         : error_set(error, RECURD_INVALID,
                                     "no line names the columns; the first should be like "
                                     "time,conversation,input_tokens,output_tokens");
}

static int count_filled(const struct csv_record *record)
{
    int count = record->count;
    while (count > 0 && !*record->fields[count - 1])
        count--;
    return count;
}

/* Unlike a spreadsheet's #REF!, or a conversation called #7. */
static bool is_comment(const char *first, int fields)
{
    return *first && strchr(comment_marks, *first) && (fields == 1 || strchr(" /", first[1]));
}

static recurd_status read_csv(struct reader *reader, char *text, struct error *error)
{
    struct csv_reader csv = {text};
    struct header header = {0};
    if (find_header(&csv, &header, error))
        return error->status;
    for (struct csv_record record; csv_next(&csv, &record);) {
        const int filled = count_filled(&record);
        if (filled == 0 || is_comment(record.fields[0], filled))
            continue;
        struct row row = {csv.delimiter, .unit_s = header.unit_s};
        for (int field = 0; field < TRACE_FIELD_COUNT; field++)
            if (header.columns[field] >= 0)
                row.values[field] = header.columns[field] < record.count
                                        ? record.fields[header.columns[field]]
                                        : "";
        const recurd_status status =
            filled > header.count ? error_set(error, RECURD_INVALID, "%d fields, under %d headings",
                                              filled, header.count)
                                  : add_turn(reader, &row, error);
        if (status && read_header(&record).found != header.found) /* files may have been joined */
            return error_wrap(error, "line %d", record.line);
    }
    return RECURD_OK;
}

/* The whole */

static int by_time(const void *first, const void *second)
{
    const struct trace_turn *a = first;
    const struct trace_turn *b = second;
    if (a->time_s != b->time_s)
        return a->time_s < b->time_s ? -1 : 1;
    return a->ordinal - b->ordinal;
}

static recurd_status put_in_order(struct trace *trace, struct error *error)
{
    if (trace->count == 0)
        return error_set(error, RECURD_INVALID, "it holds no turns");
    struct trace_turn **latest = calloc(trace->conversations, sizeof(struct trace_turn *));
    if (!latest)
        return no_memory(error);
    struct trace_turn *const end = trace->turns + trace->count;
    for (struct trace_turn *turn = trace->turns; turn < end; turn++)
        turn->ordinal = (int32_t)(turn - trace->turns);
    qsort(trace->turns, trace->count, sizeof *trace->turns, by_time);
    const double first_s = trace->turns->time_s;
    int32_t begun = 0;
    for (struct trace_turn *turn = trace->turns; turn < end; turn++) {
        struct trace_turn *before = latest[turn->conversation];
        latest[turn->conversation] = turn;
        turn->time_s -= first_s;
        turn->conversation = before ? before->conversation : begun++;
        turn->ordinal = before ? before->ordinal + 1 : 0;
        turn->is_last = true;
        if (before)
            before->is_last = false;
    }
    free(latest);
    return RECURD_OK;
}

static bool is_json(const char *text)
{
    while (*(text += strspn(text, " \t\n[")) && strchr(comment_marks, *text))
        text += strcspn(text, "\n");
    return *text == '{';
}

/* Takes the text. */
static recurd_status read_text(char *text, double time_unit_s, struct trace *trace,
                               struct error *error)
{
    struct reader reader = {trace, .clock.unit_s = time_unit_s, .numbers = json_object()};
    const bool failed =
        (is_json(text) ? read_json(&reader, text, error) : read_csv(&reader, text, error)) ||
        trace_clock_check(&reader.clock, error) || put_in_order(trace, error);
    json_decref(reader.numbers);
    free(text);
    if (failed)
        trace_free(trace);
    return failed ? error->status : RECURD_OK;
}

recurd_status trace_parse(const char *bytes, size_t size, double time_unit_s, struct trace *trace,
                          struct error *error)
{
    char *text;
    *trace = (struct trace){0};
    if (text_file_decode(bytes, size, &text, error))
        return error->status;
    return read_text(text, time_unit_s, trace, error);
}

recurd_status trace_read(const char *path, double time_unit_s, struct trace *trace,
                         struct error *error)
{
    char *text;
    *trace = (struct trace){0};
    if (text_file_read(strcmp(path, "-") == 0 ? "/dev/stdin" : path, TRACE_MAX_BYTES, &text, error))
        return error->status;
    return read_text(text, time_unit_s, trace, error);
}

void trace_free(struct trace *trace)
{
    free(trace->turns);
    *trace = (struct trace){0};
}

double trace_rate(const struct trace *trace)
{
    const double span_s = trace->count ? trace->turns[trace->count - 1].time_s : 0;
    return span_s > 1e-9 ? (double)(trace->count - 1) / span_s : 0;
}

void trace_print(const struct trace *trace, FILE *to)
{
    fputs("time_s,conversation,input_tokens,output_tokens\n", to);
    for (const struct trace_turn *turn = trace->turns; turn < trace->turns + trace->count; turn++)
        fprintf(to, "%.6f,%d,%d,%d\n", turn->time_s, turn->conversation, turn->input_tokens,
                turn->output_tokens);
}
