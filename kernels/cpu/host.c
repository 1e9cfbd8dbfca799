#include "kernels/cpu/host.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Copies what follows `prefix` on the first line that starts with it; "" if there is none. */
static void read_line(const char *path, const char *prefix, char rest[PATH_MAX])
{
    rest[0] = '\0';
    FILE *file = fopen(path, "re");
    if (!file)
        return;
    char line[PATH_MAX];
    while (fgets(line, sizeof line, file)) {
        if (strncmp(line, prefix, strlen(prefix)) == 0) {
            line[strcspn(line, "\n")] = '\0';
            snprintf(rest, PATH_MAX, "%s", line + strlen(prefix));
            break;
        }
    }
    fclose(file);
}

/* A cgroup file holds "N" or "N PERIOD", and "max" or -1 for no limit, which gives infinity. */
static double read_limit(const char *group, const char *name)
{
    char path[2 * PATH_MAX];
    char text[PATH_MAX];
    snprintf(path, sizeof path, "/sys/fs/cgroup%s/%s", group, name);
    read_line(path, "", text);
    char *end;
    const double limit = strtod(text, &end);
    const double period = strtod(end, NULL);
    if (limit <= 0)
        return INFINITY;
    return period > 0 ? limit / period : limit;
}

/* The tightest limit from this process's cgroup (version 2) up to the root. */
static double inherited_limit(const char *name)
{
    char group[PATH_MAX];
    read_line("/proc/self/cgroup", "0::", group);
    double limit = read_limit(group, name);
    for (char *slash; (slash = strrchr(group, '/'));) {
        *slash = '\0';
        limit = fmin(limit, read_limit(group, name));
    }
    return limit;
}

int host_processors(void)
{
    cpu_set_t mask;
    const long allowed = sched_getaffinity(0, sizeof mask, &mask) == 0
                             ? CPU_COUNT(&mask)
                             : sysconf(_SC_NPROCESSORS_ONLN);
    const double version_1 =
        read_limit("/cpu", "cpu.cfs_quota_us") / read_limit("/cpu", "cpu.cfs_period_us");
    const double quota = fmin(inherited_limit("cpu.max"), version_1); /* fmin() ignores a NaN */
    return (int)fmax(1, fmin((double)allowed, ceil(quota)));
}

size_t host_free_bytes(void)
{
    char kibibytes[PATH_MAX];
    read_line("/proc/meminfo", "MemAvailable:", kibibytes);
    double bytes = 1024 * strtod(kibibytes, NULL);
    if (bytes <= 0)
        bytes = (double)sysconf(_SC_AVPHYS_PAGES) * (double)sysconf(_SC_PAGESIZE);
    bytes = fmin(bytes, inherited_limit("memory.max"));
    return (size_t)fmin(bytes, read_limit("/memory", "memory.limit_in_bytes"));
}
