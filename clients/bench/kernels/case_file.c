#include "clients/bench/kernels/case_file.h"

#include "protocol/base/text_file.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_FILE_BYTES = 16 << 20
};

enum field {
    KEY_HEADS,
    VALUE_HEADS,
    LENGTHS,
    FIRST_OPTIONAL,
    KEY_DIM = FIRST_OPTIONAL,
    VALUE_DIM,
    HOUSEHOLDERS,
    OPERATOR,
    FIRST_PEER,
    FIELD_COUNT = FIRST_PEER + CASE_MAX_PEERS
};

static const char *const field_names[FIRST_PEER] = {"key_heads",  "value_heads", "lengths",
                                                    "key_dim",    "value_dim",   "num_householder",
                                                    "op operator"};

struct reader {
    struct case_list *list;
    const struct op_shape *defaults;
    int columns[FIELD_COUNT]; /* -1 if absent */
};

recurd_status case_list_add(struct case_list *list, struct bench_case added, const char *lengths,
                            struct error *error)
{
    if (added.shape.kind != OP_GATED_DELTA_PRODUCT)
        added.shape.householders = 0;
    else if (added.shape.householders == 0)
        added.shape.householders = 2;
    added.shape.conv_channels = added.shape.conv_width ? op_channels(&added.shape) : 0;
    struct bench_case *grown = realloc(list->cases, (list->count + 1) * sizeof *grown);
    if (!grown)
        return error_set(error, RECURD_NO_MEMORY, "out of memory");
    list->cases = grown;
    if (op_check_shape(&added.shape, error) || lengths_parse(lengths, &added.lengths, error))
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

/* -1 if the heading names none of our own fields. */
static int find_field(const char *heading)
{
    for (int field = 0; field < FIRST_PEER; field++)
        if (csv_name_is(csv_name(heading).text, field_names[field]))
            return field;
    return -1;
}

static bool is_column(const char *heading)
{
    return find_field(heading) >= 0;
}

/* The field for a heading such as "fla_us", whose peer is added if it is new; otherwise -1. */
static int find_peer(struct case_list *list, const char *heading)
{
    struct csv_name name = csv_name(heading);
    char *unit = strrchr(name.text, '_');
    if (!unit || strcmp(unit, "_us") != 0)
        return -1;
    *unit = '\0';
    int peer = 0;
    while (peer < list->peer_count && strcmp(list->peers[peer].text, name.text) != 0)
        peer++;
    if (peer == list->peer_count && peer < CASE_MAX_PEERS)
        list->peers[list->peer_count++] = name;
    return FIRST_PEER + peer;
}

static recurd_status read_header(void *context, struct csv_row *row, struct error *error)
{
    struct reader *reader = context;
    memset(reader->columns, -1, sizeof reader->columns);
    for (int i = 0; i < row->count; i++) {
        const char *heading = row->fields[i];
        const int field =
            is_column(heading) ? find_field(heading) : find_peer(reader->list, heading);
        if (field == FIELD_COUNT)
            return error_set(error, RECURD_INVALID, "more than %d columns of times",
                             CASE_MAX_PEERS);
        if (field >= 0 && reader->columns[field] >= 0)
            return error_set(error, RECURD_INVALID, "two columns are %.64s", heading);
        if (field >= 0)
            reader->columns[field] = i;
    }
    for (int field = 0; field < FIRST_OPTIONAL; field++)
        if (reader->columns[field] < 0)
            return error_set(error, RECURD_INVALID, "there is no column %s", field_names[field]);
    return RECURD_OK;
}

/* "Simple GLA" and "RWKV-7" will do. */
static recurd_status read_operator(const char *text, enum op_kind *kind, struct error *error)
{
    for (*kind = 0; *kind < OP_KIND_COUNT; ++*kind)
        if (csv_name_is(csv_name(text).text, op_describe(*kind)->name))
            return RECURD_OK;
    return op_find(text, kind, error);
}

static recurd_status read_row(void *context, struct csv_row *row, struct error *error)
{
    const struct reader *reader = context;
    struct bench_case added = {.shape = *reader->defaults};
    struct op_shape *shape = &added.shape;
    const char *lengths = row->fields[reader->columns[LENGTHS]];
    int32_t length = -1;
    int32_t *const counts[] = {&shape->key_heads, &shape->value_heads, &length,
                               &shape->key_dim,   &shape->value_dim,   &shape->householders};
    for (int field = 0; field < FIELD_COUNT; field++) {
        const char *text = reader->columns[field] < 0 ? "" : row->fields[reader->columns[field]];
        if (field >= FIRST_OPTIONAL && csv_is_missing(text))
            continue;
        if (field >= FIRST_PEER) {
            const char *peer = reader->list->peers[field - FIRST_PEER].text;
            double *time_us = &added.peer_us[field - FIRST_PEER];
            if (csv_number(row, text, time_us, error))
                return error_wrap(error, "%s_us", peer);
            if (*time_us <= 0)
                return error_set(error, RECURD_INVALID,
                                 "%s_us: %.40s is not a time; leave it empty", peer, text);
        } else if (field == OPERATOR) {
            if (read_operator(text, &shape->kind, error))
                return error->status;
        } else if (field != LENGTHS || !(strpbrk(text, "+xX*") || strstr(text, "×"))) {
            /* A single length is a number too, and a spreadsheet formats it as one. */
            if (csv_count(row, text, INT32_MAX, counts[field], error))
                return error_wrap(error, "%s", field_names[field]);
        }
    }
    char plain[16];
    snprintf(plain, sizeof plain, "%d", length);
    return case_list_add(reader->list, added, length < 0 ? lengths : plain, error);
}

recurd_status case_list_read(struct case_list *list, const char *path,
                             const struct op_shape *defaults, struct error *error)
{
    static const struct csv_format format = {"key_heads,value_heads,lengths", is_column,
                                             read_header, read_row};
    const size_t count_before = list->count;
    char *text = NULL;
    const bool failed = text_file_read(strcmp(path, "-") == 0 ? "/dev/stdin" : path, MAX_FILE_BYTES,
                                       &text, error) ||
                        csv_read(text, &format, &(struct reader){list, defaults}, error) ||
                        (list->count == count_before &&
                         error_set(error, RECURD_INVALID, "there is no row below the header"));
    free(text);
    return failed ? error_wrap(error, "%s", path) : RECURD_OK;
}
