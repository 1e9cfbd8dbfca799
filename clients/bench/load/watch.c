#include "clients/bench/load/watch.h"

#include "protocol/wire/address.h"

#include <dirent.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

pid_t watch_find(const char *url)
{
    struct address address;
    struct error ignored;
    if (address_parse(url, &address, &ignored) || !address_path(&address))
        return 0;
    struct sockaddr_un name = {.sun_family = AF_UNIX};
    snprintf(name.sun_path, sizeof name.sun_path, "%s", address_path(&address));
    struct ucred peer = {0};
    socklen_t size = sizeof peer;
    const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (probe < 0)
        return 0;
    if (connect(probe, (const struct sockaddr *)&name, sizeof name) == 0)
        getsockopt(probe, SOL_SOCKET, SO_PEERCRED, &peer, &size);
    close(probe);
    return peer.pid;
}

void watch_sample(pid_t daemon, json_t *figures)
{
    char text[128];
    snprintf(text, sizeof text, "/proc/%d/statm", (int)daemon);
    FILE *memory = fopen(text, "re");
    if (!memory)
        return;
    const char *resident = fgets(text, sizeof text, memory) ? strchr(text, ' ') : NULL;
    if (resident)
        json_object_set_new(figures, "resident_bytes",
                            json_integer(strtoll(resident, NULL, 10) * sysconf(_SC_PAGESIZE)));
    fclose(memory);

    snprintf(text, sizeof text, "/proc/%d/fd", (int)daemon);
    DIR *descriptors = opendir(text);
    if (!descriptors)
        return;
    json_int_t count = 0;
    for (const struct dirent *entry; (entry = readdir(descriptors));)
        count += entry->d_name[0] != '.';
    closedir(descriptors);
    json_object_set_new(figures, "descriptors", json_integer(count));
}
