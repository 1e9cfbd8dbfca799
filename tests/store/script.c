#include "tests/store/script.h"

#include "tests/support/testing.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void read_request(FILE *from, char *kept, size_t capacity)
{
    static const char length_header[] = "Content-Length:";
    size_t used = 0;
    long left = 0;
    for (char line[1024]; fgets(line, sizeof line, from) && strcmp(line, "\r\n") != 0;) {
        if (strncmp(line, length_header, strlen(length_header)) == 0)
            left = strtol(line + strlen(length_header), NULL, 10);
        for (const char *at = line; *at && used + 1 < capacity; at++)
            kept[used++] = *at;
    }
    for (int byte; left > 0 && (byte = getc_unlocked(from)) != EOF; left--)
        if (used + 1 < capacity)
            kept[used++] = (char)byte;
}

static void *serve(void *argument)
{
    struct script *script = argument;
    for (int peer; script->asked_count < SCRIPT_MAX_STEPS &&
                   (peer = accept4(script->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        const struct script_step *step = &script->steps[script->asked_count];
        const char *body = step->body ? step->body : "";
        FILE *from = fdopen(peer, "r");
        read_request(from, script->asked[script->asked_count++], sizeof *script->asked);
        if (step->code)
            dprintf(peer,
                    "HTTP/1.1 %d -\r\nConnection: close\r\nETag: \"e%zu\"\r\n"
                    "Date: Thu, 01 Jan 2026 12:00:00 GMT\r\nContent-Length: %zu\r\n%s\r\n%s",
                    step->code, script->asked_count, strlen(body),
                    step->headers ? step->headers : "", body);
        fclose(from);
    }
    return NULL;
}

void script_start(struct script *script, const struct script_step *steps, size_t count)
{
    *script = (struct script){.listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
    memcpy(script->steps, steps, count * sizeof *steps);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    assert_int_equal(bind(script->listener, (struct sockaddr *)&address, size), 0);
    assert_int_equal(listen(script->listener, SCRIPT_MAX_STEPS), 0);
    assert_int_equal(getsockname(script->listener, (struct sockaddr *)&address, &size), 0);
    snprintf(script->url, sizeof script->url, "http://127.0.0.1:%d", ntohs(address.sin_port));
    assert_int_equal(pthread_create(&script->thread, NULL, serve, script), 0);
}

void script_stop(struct script *script)
{
    shutdown(script->listener, SHUT_RDWR);
    pthread_join(script->thread, NULL);
    close(script->listener);
}
