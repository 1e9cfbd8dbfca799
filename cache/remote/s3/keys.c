#include "cache/remote/s3/keys.h"

#include "cache/remote/s3/address.h"

#include <ctype.h>
#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* A file's names are these in lower case. */
static const struct field {
    const char *name;
    size_t offset;
    size_t capacity;
} fields[] = {
    {"AWS_ACCESS_KEY_ID", offsetof(struct s3_keys, id), 256},
    {"AWS_SECRET_ACCESS_KEY", offsetof(struct s3_keys, secret), 256},
    {"AWS_SESSION_TOKEN", offsetof(struct s3_keys, token), S3_TOKEN_BYTES},
};

static const struct field *const fields_end = fields + sizeof fields / sizeof *fields;

/* Without the space and the quotes around it, such as the newline that ends a pasted secret. */
static const char *trim(const char *text, size_t *length)
{
    static const char padding[] = " \t\r\n\"'";
    while (*length > 0 && strchr(padding, text[*length - 1]))
        --*length;
    for (; *length > 0 && strchr(padding, *text); --*length)
        text++;
    return text;
}

static bool spells(const char *text, size_t length, const char *word)
{
    text = trim(text, &length);
    return length == strlen(word) && strncasecmp(text, word, length) == 0;
}

static recurd_status set(struct s3_keys *keys, const struct field *field, const char *value,
                         struct error *error)
{
    size_t length = strlen(value);
    value = trim(value, &length);
    if (length >= field->capacity)
        return error_set(error, RECURD_INVALID, "%s is longer than %zu bytes", field->name,
                         field->capacity - 1);
    for (size_t i = 0; i < length; i++)
        if (iscntrl((unsigned char)value[i]))
            return error_set(error, RECURD_INVALID, "%s has a control character", field->name);
    snprintf((char *)keys + field->offset, field->capacity, "%.*s", (int)length, value);
    return RECURD_OK;
}

static recurd_status read_profile(FILE *file, const char *profile, struct s3_keys *keys,
                                  struct error *error)
{
    recurd_status status = RECURD_OK;
    bool inside = false;
    char *buffer = NULL;
    for (size_t capacity = 0; !status && getline(&buffer, &capacity, file) > 0;) {
        const char *line = buffer + strspn(buffer, "\xef\xbb\xbf \t");
        const char *equals = strchr(line, '=');
        if (*line == '[')
            inside = spells(line + 1, strcspn(line + 1, "]"), profile);
        for (const struct field *field = fields; inside && equals && field < fields_end; field++)
            if (spells(line, (size_t)(equals - line), field->name))
                status = set(keys, field, equals + 1, error);
    }
    free(buffer);
    if (!status && !(*keys->id && *keys->secret))
        return error_set(error, RECURD_INVALID,
                         "[%.64s] needs aws_access_key_id and aws_secret_access_key", profile);
    return status;
}

static recurd_status read_file(struct s3_keys *keys, struct error *error)
{
    const char *named = s3_variable("AWS_SHARED_CREDENTIALS_FILE", NULL);
    const char *profile = s3_variable("AWS_PROFILE", NULL);
    const char *home = s3_variable("HOME", NULL);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s%s",
             named  ? named
             : home ? home
                    : "",
             named ? "" : "/.aws/credentials");
    FILE *file = fopen(path, "re");
    if (!file)
        return error_set(error, RECURD_INVALID,
                         "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or put them in %s (%s)",
                         path, strerror(errno));
    const recurd_status status = read_profile(file, profile ? profile : "default", keys, error);
    fclose(file);
    return status ? error_wrap(error, "%s", path) : RECURD_OK;
}

recurd_status s3_keys_find(struct s3_keys *keys, struct error *error)
{
    *keys = (struct s3_keys){0};
    if (!s3_variable(fields[0].name, fields[1].name))
        return read_file(keys, error);
    for (const struct field *field = fields; field < fields_end; field++) {
        const char *value = s3_variable(field->name, NULL);
        if (value && set(keys, field, value, error))
            return error->status;
    }
    if (!*keys->id || !*keys->secret)
        return error_set(error, RECURD_INVALID, "%s is set, but %s is not", fields[!*keys->id].name,
                         fields[!*keys->secret].name);
    return RECURD_OK;
}
