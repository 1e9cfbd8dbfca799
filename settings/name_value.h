/*
 * The reader of "name = value" files: the config file, the token file and AWS's credentials.
 *
 * People bring the habits of INI, TOML, YAML and shell files, so "name = value", "name: value",
 * "name value" and "export name=value" all work, with or without quotes. Blank lines and comments
 * are skipped. An open quote, a curly quote or an invisible character is RECURD_INVALID. Messages
 * give the line's number and never its text, which may be a secret.
 */
#ifndef SETTINGS_NAME_VALUE_H
#define SETTINGS_NAME_VALUE_H

#include "protocol/base/error.h"

struct name_value {
    int line;
    const char *name; /* not terminated: the rest of the line follows, without its comment */
    size_t name_length;
    const char *value; /* NULL if the name stands alone */
};

typedef recurd_status name_value_fn(const struct name_value *entry, void *context,
                                    struct error *error);

/*
 * Cuts up a text from text_file_read(), and calls `visit` for each entry until a call fails. Given
 * a `section`, it reads only the lines under "[section]", since the others may be another
 * program's.
 */
recurd_status name_value_read(char *text, const char *section, name_value_fn *visit, void *context,
                              struct error *error);

#endif
