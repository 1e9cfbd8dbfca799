#include "kernels/cpu/host.h"

#include <limits.h>
#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Copies what follows `prefix` on the first line that starts with it; "" if there is none. */
static void read_line(const char *folder, const char *name, const char *prefix, char rest[PATH_MAX])
{
    char line[PATH_MAX];
    snprintf(line, sizeof line, "%s/%s", folder, name);
    FILE *file = fopen(line, "re");
    rest[0] = '\0';
    while (file && !rest[0] && fgets(line, sizeof line, file))
        if (strncmp(line, prefix, strlen(prefix)) == 0)
            snprintf(rest, PATH_MAX, "%s", line + strlen(prefix));
    if (file)
        fclose(file);
}

/* A cgroup file holds "N" or "N PERIOD", and "max" or -1 for no limit, which gives infinity. */
static double read_limit(const char *folder, const char *name)
{
    char text[PATH_MAX];
    read_line(folder, name, "", text);
    char *end;
    const double limit = strtod(text, &end);
    const double period = strtod(end, NULL);
    if (limit <= 0)
        return INFINITY;
    return period > 0 ? limit / period : limit;
}

/* These read one group's limit, in the files of either version of cgroups. */
static double read_memory_limit(const char *folder)
{
    return fmin(read_limit(folder, "memory.max"), read_limit(folder, "memory.limit_in_bytes"));
}

static double read_cpu_limit(const char *folder)
{
    return fmin(read_limit(folder, "cpu.max"), /* fmin() ignores a NaN */
                read_limit(folder, "cpu.cfs_quota_us") / read_limit(folder, "cpu.cfs_period_us"));
}

/*
 * The tightest limit of `group` and its ancestors. A container may have an ancestor mounted in
 * place of the hierarchy's root, so the group is at the longest tail of its path that exists.
 */
static double limit_of_group(const char *mount, const char *group, double (*read)(const char *))
{
    char folder[2 * PATH_MAX];
    for (;; group = strchrnul(group + 1, '/')) {
        snprintf(folder, sizeof folder, "%s%s", mount, group);
        if (!*group || access(folder, F_OK) == 0)
            break;
    }
    double limit = read(folder);
    for (char *slash; (slash = strrchr(folder + strlen(mount), '/'));) {
        *slash = '\0';
        limit = fmin(limit, read(folder));
    }
    return limit;
}

/* A line of /proc/self/cgroup is "N:CONTROLLERS:GROUP". Version 2's has no controllers. */
static double cgroup_limit(const char *root, const char *controller, double (*read)(const char *))
{
    char line[PATH_MAX];
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *file = fopen(line, "re");
    double limit = INFINITY;
    while (file && fgets(line, sizeof line, file)) {
        char *group = line;
        strsep(&group, ":");
        char *controllers = strsep(&group, ":");
        if (!group)
            continue;
        group[strcspn(group, "\n")] = '\0';
        for (const char *name; (name = strsep(&controllers, ","));) {
            char mount[PATH_MAX];
            snprintf(mount, sizeof mount, "%s/sys/fs/cgroup/%s", root, name);
            if (!*name || strcmp(name, controller) == 0)
                limit = fmin(limit, limit_of_group(mount, group, read));
        }
    }
    if (file)
        fclose(file);
    return limit;
}

int host_processors(const char *root)
{
    cpu_set_t mask;
    const long allowed = sched_getaffinity(0, sizeof mask, &mask) == 0
                             ? CPU_COUNT(&mask)
                             : sysconf(_SC_NPROCESSORS_ONLN);
    return (int)fmax(1, fmin((double)allowed, ceil(cgroup_limit(root, "cpu", read_cpu_limit))));
}

static size_t memory_bytes(const char *root, const char *meminfo_name, int sysconf_name)
{
    char kibibytes[PATH_MAX];
    read_line(root, "proc/meminfo", meminfo_name, kibibytes);
    double bytes = 1024 * strtod(kibibytes, NULL);
    if (bytes <= 0)
        bytes = (double)sysconf(sysconf_name) * (double)sysconf(_SC_PAGESIZE);
    return (size_t)fmin(bytes, cgroup_limit(root, "memory", read_memory_limit));
}

size_t host_free_bytes(const char *root)
{
    return memory_bytes(root, "MemAvailable:", _SC_AVPHYS_PAGES);
}

size_t host_total_bytes(const char *root)
{
    return memory_bytes(root, "MemTotal:", _SC_PHYS_PAGES);
}
