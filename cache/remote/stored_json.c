#include "cache/remote/stored_json.h"

#include "cache/remote/label.h"

#include <stdlib.h>
#include <string.h>

recurd_status stored_json_read(struct s3 *s3, struct stored_json *record, struct error *error)
{
    stored_json_free(record);
    struct s3_object object;
    const recurd_status status = s3_get(s3, record->key, &object, error);
    if (status)
        return status == RECURD_NOT_FOUND ? RECURD_OK : status;
    record->fields = json_loadb(object.bytes, object.length, 0, NULL);
    memcpy(record->etag, object.etag, sizeof record->etag);
    free(object.bytes);
    const json_int_t format = json_integer_value(json_object_get(record->fields, "format"));
    if (format > STORED_JSON_FORMAT)
        return error_set(error, RECURD_UNSUPPORTED,
                         "the store's %s is of format %lld, which needs a newer recurd",
                         record->key, format);
    if (format < 1 || !*record->etag)
        return error_set(error, RECURD_DAMAGED, "the store's %s is not what recurd wrote",
                         record->key);
    return RECURD_OK;
}

void stored_json_free(struct stored_json *record)
{
    json_decref(record->fields);
    record->fields = NULL;
    *record->etag = '\0';
}

/* An ETag follows from the content, so the stamp keeps an old one from ever matching again. */
recurd_status stored_json_write(struct s3 *s3, const struct stored_json *record, json_t *changes,
                                struct error *error)
{
    const struct label stamp = label_draw();
    json_t *fields = json_pack("{si ss}", "format", 1, "stamp", stamp.text);
    const bool merged =
        json_object_update_new(fields, changes) == 0 &&
        (!record->fields || json_object_update_missing(fields, record->fields) == 0) &&
        (json_array_size(json_object_get(fields, "pages")) == 0 ||
         json_integer_set(json_object_get(fields, "format"), STORED_JSON_FORMAT) == 0);
    char *text = merged ? json_dumps(fields, 0) : NULL;
    json_decref(fields);
    const recurd_status status = text
                                     ? s3_put(s3, record->key, text, record->etag, error)
                                     : error_set(error, RECURD_NO_MEMORY, "no memory for a record");
    free(text);
    return status;
}

const char *stored_json_text(const struct stored_json *record, const char *name)
{
    const char *text = json_string_value(json_object_get(record->fields, name));
    return text ? text : "";
}
