/* The daemon's log: one line on standard error for each thing that an operator should know. */
#ifndef SERVER_LOG_H
#define SERVER_LOG_H

enum log_level {
    LOG_LEVEL_INFO,
    LOG_LEVEL_WARNING,
    LOG_LEVEL_ERROR
};

/* Control characters are replaced, so a caller's text cannot forge a line. */
void log_line(enum log_level level, const char *format, ...) __attribute__((format(printf, 2, 3)));

#endif
