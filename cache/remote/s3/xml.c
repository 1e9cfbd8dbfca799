#include "cache/remote/s3/xml.h"

#include <ctype.h>
#include <expat.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

struct reader {
    XML_Parser parser;
    xml_element_fn *visit;
    void *context;
    char path[256];
    char text[16384];
    size_t text_bytes;
};

static void on_start(void *context, const XML_Char *name, const XML_Char **attributes)
{
    (void)attributes;
    struct reader *reader = context;
    const size_t used = strlen(reader->path);
    const size_t room = sizeof reader->path - used;
    if ((size_t)snprintf(reader->path + used, room, "%s%s", used ? "/" : "", name) >= room)
        XML_StopParser(reader->parser, XML_FALSE);
    reader->text_bytes = 0;
}

static void on_text(void *context, const XML_Char *text, int length)
{
    struct reader *reader = context;
    for (int i = 0; i < length && reader->text_bytes + 1 < sizeof reader->text; i++)
        reader->text[reader->text_bytes++] = text[i];
}

static void on_end(void *context, const XML_Char *name)
{
    (void)name;
    struct reader *reader = context;
    reader->text[reader->text_bytes] = '\0';
    reader->visit(reader->context, reader->path, reader->text);
    char *slash = strrchr(reader->path, '/');
    *(slash ? slash : reader->path) = '\0';
    reader->text_bytes = 0;
}

bool xml_read(const char *bytes, size_t length, xml_element_fn *visit, void *context)
{
    for (; length > 0 && isspace((unsigned char)*bytes); length--)
        bytes++;
    if (length == 0 || length > INT_MAX)
        return false;
    struct reader reader = {XML_ParserCreate(NULL), visit, .context = context};
    if (!reader.parser)
        return false;
    XML_SetUserData(reader.parser, &reader);
    XML_SetElementHandler(reader.parser, on_start, on_end);
    XML_SetCharacterDataHandler(reader.parser, on_text);
    const bool whole = XML_Parse(reader.parser, bytes, (int)length, XML_TRUE) == XML_STATUS_OK;
    XML_ParserFree(reader.parser);
    return whole;
}

struct search {
    const char *path;
    char *text;
    size_t capacity;
    bool found;
};

static void take_if_sought(void *context, const char *path, const char *text)
{
    struct search *search = context;
    if (strcmp(path, search->path) == 0) {
        snprintf(search->text, search->capacity, "%s", text);
        search->found = true;
    }
}

bool xml_find(const char *bytes, size_t length, const char *path, char *text, size_t capacity)
{
    struct search search = {path, text, capacity, false};
    *text = '\0';
    return xml_read(bytes, length, take_if_sought, &search) && search.found;
}

int64_t xml_parse_time(const char *text)
{
    struct tm time = {0};
    struct tm zone = {0};
    const char *rest = strptime(text, "%Y-%m-%dT%H:%M:%S", &time);
    if (!rest)
        return 0;
    strptime(rest + strspn(rest, ".0123456789"), "%z", &zone); /* without one, it is UTC */
    return timegm(&time) - zone.tm_gmtoff;
}
