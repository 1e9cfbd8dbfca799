#include "clients/bench/kernels/case_file.h"

#include "clients/bench/harness/csv.h"

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum column {
    KEY_HEADS,
    VALUE_HEADS,
    LENGTHS,
    REQUIRED_COLUMNS,
    KEY_DIM = REQUIRED_COLUMNS,
    VALUE_DIM,
    OPERATOR,
    HOUSEHOLDERS,
    FIRST_PEER,
    COLUMN_COUNT = FIRST_PEER + CASE_MAX_PEERS
};

static const char *const column_names[FIRST_PEER] = {
    "key_heads", "value_heads", "lengths", "key_dim", "value_dim", "op", "num_householder"};

struct header {
    char delimiter;
    int line;
    int fields;
    int places[COLUMN_COUNT]; /* -1 if absent */
};

recurd_status case_list_add(struct case_list *list, struct bench_case added, const char *lengths,
                            struct error *error)
{
    if (added.shape.kind != OP_GATED_DELTA_PRODUCT)
        added.shape.householders = 0;
    else if (added.shape.householders == 0)
        added.shape.householders = 2;
    added.shape.conv_channels = added.shape.conv_width ? op_channels(&added.shape) : 0;
    if (op_check_shape(&added.shape, error) != RECURD_OK)
        return error->status;
    struct bench_case *grown = realloc(list->cases, (list->count + 1) * sizeof *grown);
    if (!grown)
        return error_set(error, RECURD_NO_MEMORY, "out of memory");
    list->cases = grown;
    if (lengths_parse(lengths, &added.lengths, error) != RECURD_OK)
        return error->status;
    if (added.lengths.tokens == 0) {
        lengths_free(&added.lengths);
        return error_set(error, RECURD_INVALID, "lengths \"%.80s\": there is no token to time",
                         lengths);
    }
    list->cases[list->count++] = added;
    return RECURD_OK;
}

void case_list_free(struct case_list *list)
{
    for (size_t i = 0; i < list->count; i++)
        lengths_free(&list->cases[i].lengths);
    free(list->cases);
    *list = (struct case_list){0};
}

/* "Key Heads", "keyHeads" and "key_heads" are one name. */
static bool spells(const char *field, const char *name)
{
    for (; *field; field++) {
        name += *name == '_';
        if (isalnum((unsigned char)*field) && tolower((unsigned char)*field) != *name++)
            return false;
    }
    return *name == '\0';
}

/* "FLA (us)" and "fla_us" both name the peer "fla". */
static bool names_peer(const char *field, char name[CASE_NAME_BYTES])
{
    size_t length = 0;
    for (size_t i = 0; field[i] && length < CASE_NAME_BYTES - 2; i++) {
        const int letter = (unsigned char)field[i];
        const int before = i > 0 ? (unsigned char)field[i - 1] : 0;
        if (!isalnum(letter))
            continue;
        if (length > 0 && (!isalnum(before) || strcmp(field + i, "Us") == 0))
            name[length++] = '_';
        name[length++] = (char)tolower(letter);
    }
    if (length < 4 || memcmp(name + length - 3, "_us", 3) != 0)
        return false;
    name[length - 3] = '\0';
    return true;
}

static int find_column(const struct csv_record *record, enum column column, int from)
{
    for (int i = from; i < record->count; i++)
        if (spells(record->fields[i], column_names[column]) ||
            (column == OPERATOR && spells(record->fields[i], "operator")))
            return i;
    return -1;
}

static int count_required_columns(const struct csv_record *record)
{
    int count = 0;
    for (enum column column = 0; column < REQUIRED_COLUMNS; column++)
        count += find_column(record, column, 0) >= 0;
    return count;
}

/* The header is the line, and the delimiter the one, that show the most of our columns. */
static recurd_status locate_header(const char *text, struct header *header, struct error *error)
{
    int most = 0;
    for (const char *delimiter = ",;\t|"; *delimiter; delimiter++) {
        char *copy = strdup(text);
        if (!copy)
            return error_set(error, RECURD_NO_MEMORY, "out of memory");
        struct csv_reader reader = {.next = copy, .delimiter = *delimiter};
        struct csv_record record;
        while (most < REQUIRED_COLUMNS && csv_next(&reader, &record)) {
            if (count_required_columns(&record) > most) {
                most = count_required_columns(&record);
                *header = (struct header){.delimiter = *delimiter, .line = record.line};
            }
        }
        free(copy);
    }
    if (most == 0)
        return error_set(error, RECURD_INVALID,
                         "no line names the columns; begin with key_heads,value_heads,lengths");
    return RECURD_OK;
}

static recurd_status read_header(const struct csv_record *record, struct header *header,
                                 struct case_list *list, struct error *error)
{
    header->fields = record->count;
    for (enum column column = 0; column < FIRST_PEER; column++) {
        const int place = header->places[column] = find_column(record, column, 0);
        if (place < 0 && column < REQUIRED_COLUMNS)
            return error_set(error, RECURD_INVALID, "there is no column %s", column_names[column]);
        if (place >= 0 && find_column(record, column, place + 1) >= 0)
            return error_set(error, RECURD_INVALID, "two columns are %s", column_names[column]);
    }
    for (int i = 0; i < record->count; i++) {
        char name[CASE_NAME_BYTES];
        if (!names_peer(record->fields[i], name))
            continue;
        for (int peer = 0; peer < list->peer_count; peer++)
            if (strcmp(list->peers[peer], name) == 0)
                return error_set(error, RECURD_INVALID, "two columns are %s_us", name);
        if (list->peer_count == CASE_MAX_PEERS)
            return error_set(error, RECURD_INVALID, "more than %d columns of times",
                             CASE_MAX_PEERS);
        header->places[FIRST_PEER + list->peer_count] = i;
        memcpy(list->peers[list->peer_count++], name, sizeof name);
    }
    return RECURD_OK;
}

static const char *cell(const struct csv_record *record, const struct header *header, int column)
{
    const int place = header->places[column];
    return place >= 0 && place < record->count ? record->fields[place] : "";
}

static recurd_status read_count(const struct csv_record *record, const struct header *header,
                                enum column column, int32_t *count, struct error *error)
{
    const char *field = cell(record, header, column);
    if (column >= REQUIRED_COLUMNS && csv_is_missing(field))
        return RECURD_OK;
    double number = 0;
    if (csv_number(field, header->delimiter, true, &number, error) != RECURD_OK)
        return error_wrap(error, "%s", column_names[column]);
    if (number < 0 || number > INT32_MAX)
        return error_set(error, RECURD_INVALID, "%s: %s is out of range", column_names[column],
                         field);
    *count = (int32_t)number;
    return RECURD_OK;
}

static recurd_status read_times(const struct csv_record *record, const struct header *header,
                                const struct case_list *list, double *times, struct error *error)
{
    for (int peer = 0; peer < list->peer_count; peer++) {
        const char *field = cell(record, header, FIRST_PEER + peer);
        if (csv_is_missing(field))
            continue;
        if (csv_number(field, header->delimiter, false, &times[peer], error) != RECURD_OK)
            return error_wrap(error, "%s_us", list->peers[peer]);
        if (times[peer] <= 0)
            return error_set(error, RECURD_INVALID, "%s_us: %s is not a time; leave it empty",
                             list->peers[peer], field);
    }
    return RECURD_OK;
}

/* "Simple GLA" and "RWKV-7" will do. */
static recurd_status read_operator(const char *field, enum op_kind *kind, struct error *error)
{
    if (csv_is_missing(field))
        return RECURD_OK;
    for (*kind = 0; *kind < OP_KIND_COUNT; ++*kind)
        if (spells(field, op_describe(*kind)->name))
            return RECURD_OK;
    return op_find(field, kind, error);
}

static recurd_status read_row(const struct csv_record *record, const struct header *header,
                              const struct op_shape *defaults, struct case_list *list,
                              struct error *error)
{
    for (int i = header->fields; i < record->count; i++)
        if (*record->fields[i])
            return error_set(error, RECURD_INVALID, "%d fields, but the header has %d", i + 1,
                             header->fields);

    struct bench_case row = {.shape = *defaults};
    if (read_operator(cell(record, header, OPERATOR), &row.shape.kind, error) != RECURD_OK ||
        read_count(record, header, HOUSEHOLDERS, &row.shape.householders, error) != RECURD_OK ||
        read_count(record, header, KEY_HEADS, &row.shape.key_heads, error) != RECURD_OK ||
        read_count(record, header, VALUE_HEADS, &row.shape.value_heads, error) != RECURD_OK ||
        read_count(record, header, KEY_DIM, &row.shape.key_dim, error) != RECURD_OK ||
        read_count(record, header, VALUE_DIM, &row.shape.value_dim, error) != RECURD_OK ||
        read_times(record, header, list, row.peer_us, error) != RECURD_OK)
        return error->status;

    /* To a spreadsheet a single length is a number, which it formats as one. */
    const char *lengths = cell(record, header, LENGTHS);
    char plain[16];
    int32_t length = 0;
    if (!strpbrk(lengths, "+xX*")) {
        if (read_count(record, header, LENGTHS, &length, error) != RECURD_OK)
            return error->status;
        snprintf(plain, sizeof plain, "%d", length);
        lengths = plain;
    }
    return case_list_add(list, row, lengths, error);
}

/* A spreadsheet's errors, such as #REF! and #N/A, only look like comments. */
static bool is_comment(const char *field)
{
    if (*field != '#')
        return strncmp(field, "```", 3) == 0;
    const bool is_error = !strchr(field, ' ') && strchr("!?", field[strlen(field) - 1]);
    return !is_error && !csv_is_missing(field);
}

/* Empty lines, comments, and the header again where two files were joined. */
static bool holds_no_case(const struct csv_record *record)
{
    int first = 0;
    while (first < record->count && *record->fields[first] == '\0')
        first++;
    return first == record->count || is_comment(record->fields[first]) ||
           count_required_columns(record) == REQUIRED_COLUMNS;
}

static recurd_status read_cases(char *text, const struct op_shape *defaults, struct case_list *list,
                                struct error *error)
{
    struct header header = {0};
    if (locate_header(text, &header, error) != RECURD_OK)
        return error->status;

    const size_t count_before = list->count;
    struct csv_reader reader = {.delimiter = header.delimiter};
    reader.next = text;
    struct csv_record record;
    while (csv_next(&reader, &record)) {
        recurd_status status = RECURD_OK;
        if (record.line == header.line)
            status = read_header(&record, &header, list, error);
        else if (record.line > header.line && !holds_no_case(&record))
            status = read_row(&record, &header, defaults, list, error);
        if (status != RECURD_OK)
            return error_wrap(error, "line %d", record.line);
    }
    if (list->count == count_before)
        return error_set(error, RECURD_INVALID, "there is no row below the header");
    return RECURD_OK;
}

recurd_status case_list_read(struct case_list *list, const char *path,
                             const struct op_shape *defaults, struct error *error)
{
    char *text = NULL;
    recurd_status status = csv_load(path, &text, error);
    if (status == RECURD_OK)
        status = read_cases(text, defaults, list, error);
    free(text);
    return status == RECURD_OK ? RECURD_OK : error_wrap(error, "%s", path);
}
