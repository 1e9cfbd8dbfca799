#include "clients/bench/load/trace.h"

#include "clients/bench/load/trace_time.h"

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

enum field {
    TIME,
    CONVERSATION,
    PARENT, /* the id of the turn before, where each turn has an id of its own */
    INPUT,
    OUTPUT,
    FIELD_COUNT
};

/* Our own name, and others, which include those in the public traces of Azure and BurstGPT. */
static const char *const field_names[FIELD_COUNT][2] = {
    {"time", "timestamp ts t arrival arrival_time arrived_at start_time date_time"},
    {"conversation", "conversation_id session session_id chat chat_id sequence sequence_id"},
    {"parent_chat_id", ""},
    {"input_tokens", "input_length input_len input prompt_tokens prompt_length prompt_len "
                     "prefill_tokens num_prefill_tokens context_tokens request_tokens isl"},
    {"output_tokens",
     "output_length output_len output completion_tokens reply_tokens decode_tokens "
     "num_decode_tokens generated_tokens response_tokens osl"},
};

/*
 * Public formats whose times name no unit, each known by its whole set of columns. Both have
 * hash_ids, and their units differ, so any other trace with that column must be told its unit.
 */
static const struct known_format {
    const char *columns;
    int count;
    double unit_s;
} known_formats[] = {
    {"timestamp input_length output_length hash_ids", 4, 1e-3}, /* Mooncake */
    {"chat_id parent_chat_id timestamp input_length output_length type turn hash_ids", 8,
     1}, /* Qwen-Bailian */
};

struct reader {
    struct trace *trace;
    size_t capacity;
    int columns[FIELD_COUNT]; /* -1 if absent */
    struct trace_clock clock;
    bool is_timed;
    json_t *seen; /* for each id: [its conversation's number, the tokens of its latest turn] */
};

/* Headers */

struct heading {
    enum field field;     /* FIELD_COUNT if it has no meaning */
    struct csv_name note; /* what follows the name, as in "time_ms" or "Input (tokens)" */
};

static struct heading read_heading(const char *text)
{
    char bare[64];
    snprintf(bare, sizeof bare, "%.*s", (int)strcspn(text, "(["), text);
    const struct csv_name name = csv_name(text);
    const size_t bare_length = strlen(csv_name(bare).text);
    for (size_t length = strlen(name.text); length > 0; length--) {
        const char *note = name.text + length;
        const bool may_end = *note == '\0' || length == bare_length;
        struct csv_name stem = name;
        stem.text[length] = '\0';
        for (enum field field = TIME; field < (may_end ? FIELD_COUNT : TIME + 1); field++)
            if ((csv_name_is(stem.text, field_names[field][0]) ||
                 csv_name_is(stem.text, field_names[field][1])) &&
                (may_end || trace_unit_s(note) > 0))
                return (struct heading){field, csv_name(note)};
    }
    return (struct heading){FIELD_COUNT};
}

static bool is_column(const char *text)
{
    return read_heading(text).field != FIELD_COUNT;
}

/* Columns without a heading, such as a data frame's index, do not count. */
static bool has_format(const struct csv_row *header, const struct known_format *format)
{
    int count = 0;
    for (int i = 0; i < header->count; i++) {
        if (*header->fields[i] && !csv_name_is(csv_name(header->fields[i]).text, format->columns))
            return false;
        count += *header->fields[i] != '\0';
    }
    return count == format->count;
}

static recurd_status read_header(void *context, struct csv_row *header, struct error *error)
{
    struct reader *reader = context;
    struct trace_clock *clock = &reader->clock;
    memset(reader->columns, -1, sizeof reader->columns);
    clock->header_unit_s = 0;
    clock->needs_unit = false;
    for (int i = 0; i < header->count; i++) {
        const struct heading heading = read_heading(header->fields[i]);
        clock->needs_unit |= csv_name_is(csv_name(header->fields[i]).text, "hash_ids");
        if (heading.field == FIELD_COUNT)
            continue;
        if (reader->columns[heading.field] >= 0)
            return error_set(error, RECURD_INVALID, "two columns give %s; rename one",
                             field_names[heading.field][0]);
        reader->columns[heading.field] = i;
        if (heading.field == TIME && *heading.note.text) {
            clock->header_unit_s = trace_unit_s(heading.note.text);
            clock->needs_unit = true;
        }
    }
    for (size_t i = 0; i < sizeof known_formats / sizeof *known_formats; i++)
        if (has_format(header, &known_formats[i]))
            clock->header_unit_s = known_formats[i].unit_s;
    if (reader->columns[INPUT] < 0 && reader->columns[OUTPUT] < 0)
        return error_set(error, RECURD_INVALID, "there is no input_tokens or output_tokens");
    return RECURD_OK;
}

/* Rows */

/* NULL if there is no such column, or no value in it. */
static const char *value_of(const struct reader *reader, const struct csv_row *row,
                            enum field field)
{
    const int column = reader->columns[field];
    return column < 0 || csv_is_missing(row->fields[column]) ? NULL : row->fields[column];
}

static recurd_status read_tokens(const struct reader *reader, struct csv_row *row, enum field field,
                                 int32_t *tokens, struct error *error)
{
    const char *text = value_of(reader, row, field);
    if (!text && reader->columns[field] >= 0)
        return error_set(error, RECURD_INVALID, "%s has no value; write 0 for none",
                         field_names[field][0]);
    if (text && csv_count(row, text, TRACE_MAX_TOKENS, tokens, error))
        return error_wrap(error, "%s", field_names[field][0]);
    return RECURD_OK;
}

/*
 * A turn goes on from its parent, or else from the last turn with its own id; otherwise it begins a
 * conversation. In a trace with parents an input repeats the history, which the state already has.
 */
static void join_conversation(struct reader *reader, const struct csv_row *row,
                              struct trace_turn *turn)
{
    const char *id = value_of(reader, row, CONVERSATION);
    const char *parent_id = value_of(reader, row, PARENT);
    const json_t *parent = json_object_get(reader->seen, parent_id);
    const json_t *before = parent ? parent : json_object_get(reader->seen, id);
    const int32_t history = (int32_t)json_integer_value(json_array_get(parent, 1));
    const int32_t tokens = turn->input_tokens + turn->output_tokens;
    turn->conversation = before ? (int32_t)json_integer_value(json_array_get(before, 0))
                                : (int32_t)reader->trace->conversations++;
    if (history < turn->input_tokens)
        turn->input_tokens -= history;
    if (id)
        json_object_set_new_nocheck(reader->seen, id,
                                    json_pack("[ii]", turn->conversation, tokens));
}

static recurd_status read_row(void *context, struct csv_row *row, struct error *error)
{
    struct reader *reader = context;
    struct trace *trace = reader->trace;
    struct trace_turn turn = {.ordinal = (int32_t)trace->count};
    const char *time = value_of(reader, row, TIME);
    if (read_tokens(reader, row, INPUT, &turn.input_tokens, error) ||
        read_tokens(reader, row, OUTPUT, &turn.output_tokens, error))
        return error->status;
    if (time && trace_clock_read(&reader->clock, row, time, &turn.time_s, error))
        return error_wrap(error, "time");
    if (trace->count > 0 && reader->is_timed != (time != NULL))
        return error_set(error, RECURD_INVALID, "some turns have a time, and others none");
    reader->is_timed = time != NULL;
    if (trace->count == reader->capacity) {
        struct trace_turn *turns = realloc(trace->turns, (2 * trace->count + 64) * sizeof *turns);
        if (!turns)
            return error_set(error, RECURD_NO_MEMORY, "no memory for the trace");
        trace->turns = turns;
        reader->capacity = 2 * trace->count + 64;
    }
    join_conversation(reader, row, &turn);
    trace->turns[trace->count++] = turn;
    return RECURD_OK;
}

/* JSON */

static const char json_comment_marks[] = "#/`";

/* An object is a header and one row. A null is a column that the row lacks. */
static recurd_status read_object(struct reader *reader, json_t *object, struct error *error)
{
    if (!json_is_object(object) || json_object_size(object) > CSV_MAX_FIELDS)
        return error_set(error, RECURD_INVALID, "a turn must be an object of at most %d keys",
                         CSV_MAX_FIELDS);
    struct csv_row row = {','};
    const char *name;
    json_t *value;
    json_object_foreach (object, name, value)
        if (!json_is_null(value))
            row.fields[row.count++] = name;
    if (read_header(reader, &row, error))
        return error->status;

    char numbers[FIELD_COUNT][32];
    for (enum field field = TIME; field < FIELD_COUNT; field++) {
        if (reader->columns[field] < 0)
            continue;
        const char **text = &row.fields[reader->columns[field]];
        value = json_object_get(object, *text);
        if (json_is_integer(value))
            snprintf(numbers[field], sizeof *numbers, "%lld", json_integer_value(value));
        else if (json_is_real(value))
            snprintf(numbers[field], sizeof *numbers, "%.17e", json_real_value(value));
        else if (!json_is_string(value))
            return error_set(error, RECURD_INVALID, "\"%.40s\" is neither a number nor text",
                             *text);
        *text = json_is_string(value) ? json_string_value(value) : numbers[field];
    }
    return read_row(reader, &row, error);
}

/* Objects one after another, however they are laid out, and whether or not they are in an array. */
static recurd_status read_json(struct reader *reader, const char *text, struct error *error)
{
    const char *const end = text + strlen(text);
    for (int line = 1; text < end;) {
        size_t length =
            strchr(json_comment_marks, *text) ? strcspn(text, "\n") : strspn(text, " \t\n,[]");
        if (length == 0) {
            json_error_t problem;
            json_t *value = json_loadb(text, (size_t)(end - text),
                                       JSON_DISABLE_EOF_CHECK | JSON_DECODE_ANY, &problem);
            if (!value)
                return error_set(error, RECURD_INVALID, "line %d: %s", line + problem.line - 1,
                                 problem.text);
            const recurd_status status = read_object(reader, value, error);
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

static bool is_json(const char *text)
{
    while (*(text += strspn(text, " \t\n[")) && strchr(json_comment_marks, *text))
        text += strcspn(text, "\n");
    return *text == '{';
}

/* The whole trace */

/* Until the turns are sorted, `ordinal` is a turn's place in the file. */
static int by_time(const void *first, const void *second)
{
    const struct trace_turn *a = first;
    const struct trace_turn *b = second;
    if (a->time_s != b->time_s)
        return a->time_s < b->time_s ? -1 : 1;
    return a->ordinal - b->ordinal;
}

static recurd_status sort_turns(struct trace *trace, struct error *error)
{
    if (trace->count == 0)
        return error_set(error, RECURD_INVALID, "it holds no turns");
    struct trace_turn **latest = calloc(trace->conversations, sizeof(struct trace_turn *));
    if (!latest)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the trace");
    qsort(trace->turns, trace->count, sizeof *trace->turns, by_time);
    const double first_s = trace->turns->time_s;
    int32_t begun = 0;
    for (struct trace_turn *turn = trace->turns; turn < trace->turns + trace->count; turn++) {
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

recurd_status trace_parse(char *text, double time_unit_s, struct trace *trace, struct error *error)
{
    static const struct csv_format format = {"time,conversation,input_tokens,output_tokens",
                                             is_column, read_header, read_row};
    *trace = (struct trace){0};
    struct reader reader = {trace, .clock.user_unit_s = time_unit_s, .seen = json_object()};
    const bool failed = (is_json(text) ? read_json(&reader, text, error)
                                       : csv_read(text, &format, &reader, error)) ||
                        trace_clock_check(&reader.clock, error) || sort_turns(trace, error);
    json_decref(reader.seen);
    if (failed)
        trace_free(trace);
    return failed ? error->status : RECURD_OK;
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
