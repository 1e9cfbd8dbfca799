/* Reads the answers of S3 and STS with Expat. A document that is not whole yields false. */
#ifndef CACHE_REMOTE_S3_XML_H
#define CACHE_REMOTE_S3_XML_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Called as each element ends. `path` names it from the root, as in "Error/Code". */
typedef void xml_element_fn(void *context, const char *path, const char *text);

/* Returns whether the document was whole and well formed. Space before it is allowed. */
bool xml_read(const char *bytes, size_t length, xml_element_fn *visit, void *context);

/* Copies the text of the element at `path`, and returns whether there is one. */
bool xml_find(const char *bytes, size_t length, const char *path, char *text, size_t capacity);

/* The Unix time of an ISO 8601 time such as "2026-01-01T12:00:00.000Z", or 0 if it is none. */
int64_t xml_parse_time(const char *text);

#endif
