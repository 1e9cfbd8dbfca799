#include "server/observe/log.h"

#include "protocol/base/clock.h"
#include "protocol/base/text.h"

#include <poll.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <syslog.h>
#include <unistd.h>

enum {
    TEXT_BYTES = 1024,
    LINES_PER_SECOND = 10,
    READER_PATIENCE_MS = 100 /* for the first line that finds no room; later ones do not wait */
};

static const struct {
    const char *name;
    const char *prefix;
    int priority;
} levels[] = {
    [LOG_LEVEL_INFO] = {"info", "", LOG_INFO},
    [LOG_LEVEL_WARNING] = {"warning", "warning: ", LOG_WARNING},
    [LOG_LEVEL_ERROR] = {"error", "error: ", LOG_ERR},
};

static struct {
    enum log_format format;
    enum log_level least;
    bool with_time;
    bool with_priority;
} settings;

/* The journal stamps each line itself, and takes its level from a prefix. */
static bool goes_to_the_journal(void)
{
    const char *stream = getenv("JOURNAL_STREAM");
    struct stat status;
    char *inode = NULL;
    return stream && fstat(STDERR_FILENO, &status) == 0 &&
           strtoull(stream, &inode, 10) == status.st_dev && *inode == ':' &&
           strtoull(inode + 1, NULL, 10) == status.st_ino;
}

void log_configure(enum log_format format, enum log_level least)
{
    static char buffer[8 * TEXT_BYTES];
    setvbuf(stderr, buffer, _IOLBF, sizeof buffer); /* so that a line is one write */
    settings.format = format;
    settings.least = least;
    settings.with_priority = goes_to_the_journal();
    settings.with_time = !settings.with_priority;
}

static void put_time(void)
{
    struct timespec now;
    struct tm parts;
    char text[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(text, sizeof text, "%FT%T", gmtime_r(&now.tv_sec, &parts));
    fprintf(stderr, "%s.%03ldZ", text, now.tv_nsec / 1000000);
}

/* Once a text is printable, two characters are all that JSON needs escaped. */
static void put_text(const char *text, bool quoted)
{
    char printable[TEXT_BYTES];
    snprintf(printable, sizeof printable, "%s", text);
    text_make_printable(printable);
    fputs(quoted ? "\"" : "", stderr);
    for (const char *at = printable; *at; at++) {
        if (quoted && (*at == '"' || *at == '\\'))
            fputc('\\', stderr);
        fputc(*at, stderr);
    }
    fputs(quoted ? "\"" : "", stderr);
}

static void put_line(enum log_level level, const char *message, const struct log_field *fields,
                     size_t count)
{
    const bool json = settings.format == LOG_FORMAT_JSON;
    if (settings.with_priority)
        fprintf(stderr, "<%d>", levels[level].priority);
    fputs(json ? "{\"time\":\"" : "", stderr);
    if (json || settings.with_time)
        put_time();
    if (json)
        fprintf(stderr, "\",\"level\":\"%s\",\"message\":", levels[level].name);
    else
        fprintf(stderr, "%srecurd: %s", settings.with_time ? " " : "", levels[level].prefix);
    put_text(message, json);
    for (size_t i = 0; i < count; i++) {
        fprintf(stderr, json ? ",\"%s\":" : " %s=", fields[i].name);
        if (fields[i].text)
            put_text(fields[i].text, true);
        else
            fprintf(stderr, "%.12g", fields[i].number);
    }
    fputs(json ? "}\n" : "\n", stderr);
}

/* A pipe that polls as writable has room for PIPE_BUF bytes, which is more than any line. */
static bool has_room(int timeout_ms)
{
    return poll(&(struct pollfd){STDERR_FILENO, POLLOUT}, 1, timeout_ms) > 0;
}

void log_fields(enum log_level level, const char *message, const struct log_field *fields,
                size_t count)
{
    static int64_t dropped; /* guarded by the lock of stderr */
    if (level < settings.least)
        return;
    flockfile(stderr);
    if (dropped > 0 && has_room(0)) {
        put_line(LOG_LEVEL_WARNING, "the log's reader fell behind",
                 &(struct log_field){"lines_dropped", .number = (double)dropped}, 1);
        dropped = 0;
    }
    if (dropped == 0 && has_room(READER_PATIENCE_MS))
        put_line(level, message, fields, count);
    else
        dropped++;
    funlockfile(stderr);
}

void log_line(enum log_level level, const char *format, ...)
{
    char line[TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    log_fields(level, line, NULL, 0);
}

bool log_throttle_allows(struct log_throttle *throttle)
{
    const int64_t second = clock_now_ns() / 1000000000;
    if (atomic_exchange(&throttle->second, second) != second)
        atomic_store(&throttle->count, 0);
    return atomic_fetch_add(&throttle->count, 1) < LINES_PER_SECOND;
}
