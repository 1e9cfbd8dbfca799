/* doctor: what is wrong with a daemon or the way to it, and what to do about each thing. */
#include "clients/cli/command.h"
#include "clients/cli/print.h"
#include "clients/cli/samples.h"
#include "protocol/base/size.h"
#include "protocol/wire/address.h"
#include "protocol/wire/tether.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define NEARLY_FULL 0.9

enum verdict {
    GOOD,
    WARNING,
    FAILURE /* the daemon cannot serve */
};

struct checkup {
    json_t *findings;
    struct address address;
    recurd_daemon_info daemon;
    json_t *samples;
};

__attribute__((format(printf, 5, 6))) static void report(struct checkup *checkup, const char *check,
                                                         enum verdict verdict, const char *remedy,
                                                         const char *format, ...)
{
    static const char *const names[] = {"ok", "warning", "failure"};
    char finding[ERROR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(finding, sizeof finding, format, arguments);
    va_end(arguments);
    json_array_append_new(checkup->findings,
                          json_pack("{s:s, s:s, s:o, s:s}", "check", check, "status",
                                    names[verdict], "finding", print_string(finding), "remedy",
                                    verdict == GOOD ? "" : remedy));
}

static const char *remedy_for(const struct address *address, recurd_status status)
{
    const char *path = address_path(address);
    struct stat file;
    if (status == RECURD_DENIED)
        return "set RECURD_TOKEN, or --token-file, to a token from the daemon's --token-file";
    if (status == RECURD_TIMEOUT)
        return "the daemon is frozen, or the way to it is blocked; see its log and /healthz";
    if (status == RECURD_INVALID)
        return "correct --url, --token-file or --tls-ca, or their variables";
    if (path && stat(path, &file) != 0 && errno == ENOENT)
        return "start recurd, or give the address that it printed as --url or RECURD_URL";
    if (path && access(path, W_OK) != 0)
        return "add this user to the daemon's --allow-users, and let it enter the socket's folder";
    if (path && !S_ISSOCK(file.st_mode))
        return "that is not a socket; give the address that recurd printed as --url";
    return "see the daemon's log, and start it again if it has ended";
}

static void check_socket(struct checkup *checkup)
{
    const char *path = address_path(&checkup->address);
    struct sockaddr_un tether;
    struct error error;
    if (address_is_tls(&checkup->address))
        report(checkup, "socket", GOOD, NULL, "TLS, and the certificate is verified");
    else if (!path)
        report(checkup, "socket", WARNING,
               "listen on a Unix socket, or on tls:// with --token-file",
               "TCP without encryption, and without the shared and attached paths");
    else if (tether_address(&checkup->address, &tether, &error) ||
             access(tether.sun_path, W_OK) != 0)
        report(checkup, "socket", WARNING,
               "shorten the socket's path; into a container, mount its whole folder",
               "%s.fds cannot be reached, so only the inline path works", path);
    else
        report(checkup, "socket", GOOD, NULL, "a Unix socket, with all three paths");
}

static void check_device(struct checkup *checkup)
{
    const recurd_daemon_info *daemon = &checkup->daemon;
    if (daemon->fallback_cause[0])
        report(checkup, "driver", WARNING,
               "get nvidia-smi to work where a CUDA build of recurd runs; or give --device cpu",
               "the daemon fell back to the CPU: %s", daemon->fallback_cause);
    else
        report(checkup, "driver", GOOD, NULL, "%s (%s)", daemon->device, daemon->device_name);

    if (strcmp(daemon->device, "cpu") == 0)
        report(checkup, "mps", GOOD, NULL, "not needed on the CPU");
    else if (daemon->mps)
        report(checkup, "mps", GOOD, NULL, "on: callers on this GPU run alongside the daemon");
    else
        report(checkup, "mps", WARNING,
               "run nvidia-cuda-mps-control -d, then restart the daemon and its callers; callers "
               "that attach, or use another GPU, need none",
               "off: a caller on the same GPU takes turns with the daemon, twice in each call");
}

static void check_disk(struct checkup *checkup)
{
    json_t *samples = checkup->samples;
    const double capacity = samples_sum(samples, "disk_budget_bytes");
    const double used = samples_sum(samples, "disk_used_bytes");
    const double saved = samples_sum(samples, "disk_saved_bytes");
    const double free_bytes = samples_sum(samples, "disk_free_bytes");
    const double failed = samples_sum(samples, "failed_saves_total");
    const double damaged = samples_sum(samples, "damaged_files_total");
    if (capacity == 0)
        report(checkup, "disk", WARNING, "give --state-dir",
               "nothing is stored, so every sequence ends with the daemon");
    else if (failed > 0 || damaged > 0)
        report(checkup, "disk", WARNING,
               "see the daemon's log, and run recurd-cli check on the files",
               "failed saves: %.0f; damaged files: %.0f", failed, damaged);
    else if (free_bytes < capacity - used)
        report(checkup, "disk", WARNING, "free some space there, or lower --disk-space",
               "the daemon counts on %s more, but the file system has %s",
               size_text((size_t)(capacity - used)).text, size_text((size_t)free_bytes).text);
    else
        report(checkup, "disk", saved > NEARLY_FULL * capacity ? WARNING : GOOD,
               "delete sequences, or raise --disk-space", "saves take %s of %s",
               size_text((size_t)saved).text, size_text((size_t)capacity).text);
}

static void check_share(struct checkup *checkup, const char *what, const char *metric,
                        const char *remedy)
{
    const double used = samples_sum(checkup->samples, "%s", metric);
    const double most = samples_sum(checkup->samples, "max_%s", what);
    report(checkup, what, used > NEARLY_FULL * most ? WARNING : GOOD, remedy, "%.0f of %.0f", used,
           most);
}

static void check_limits(struct checkup *checkup)
{
    json_t *samples = checkup->samples;
    /* With another tier, sequences that have no slot simply move there. */
    if (samples_sum(samples, "host_budget_bytes") + samples_sum(samples, "disk_budget_bytes") == 0)
        check_share(checkup, "sequences", "sequences", "delete some, or raise --max-sequences");
    check_share(checkup, "connections", "connections", "raise --max-connections");
    check_share(checkup, "descriptors", "open_descriptors", "raise ulimit -Hn, or LimitNOFILE");
    const double descriptors = samples_sum(samples, "max_descriptors");
    if (descriptors < 2 * samples_sum(samples, "max_connections"))
        report(checkup, "descriptors", WARNING,
               "raise ulimit -Hn, or LimitNOFILE, to four times --max-connections",
               "the daemon may open only %.0f files, which its connections can use up",
               descriptors);

    const double full = samples_sum(samples, "errors_total{status=\"full\"}");
    report(checkup, "memory", full > 0 ? WARNING : GOOD,
           "delete sequences, or raise --device-memory, --host-memory or --disk-space",
           "requests refused as full since the start: %.0f", full);
    const double shed = samples_sum(samples, "errors_total{status=\"busy\"}") +
                        samples_sum(samples, "errors_total{status=\"expired\"}");
    report(checkup, "load", shed > 0 ? WARNING : GOOD,
           "watch recurd-cli top; send less, or batch more sequences in each request",
           "requests refused as busy or expired since the start: %.0f", shed);
}

/* A table with whole sentences in it would be too wide for a terminal. */
static void show(const json_t *findings)
{
    size_t i;
    json_t *finding;
    json_array_foreach (findings, i, finding) {
        const char *remedy = json_string_value(json_object_get(finding, "remedy"));
        printf("%-8s %-12s ", json_string_value(json_object_get(finding, "status")),
               json_string_value(json_object_get(finding, "check")));
        print_line(json_string_value(json_object_get(finding, "finding")));
        if (remedy[0])
            printf("%22sRemedy: %s\n", "", remedy);
    }
}

static recurd_status reach(struct invocation *invocation, struct checkup *checkup,
                           struct error *error)
{
    const char *url = invocation->args.url;
    const char *variable = getenv("RECURD_URL");
    url = url || !variable || !variable[0] ? url : variable;
    if (address_parse(url, &checkup->address, error) ||
        command_check(recurd_connect(url, &invocation->args.connect, &invocation->client), error) ||
        command_check(recurd_info(invocation->client, &checkup->daemon), error))
        return error->status;
    return samples_fetch(invocation->client, &checkup->samples, error);
}

recurd_status command_doctor(struct invocation *invocation, struct error *error)
{
    struct checkup checkup = {.findings = json_array(), .daemon.size = sizeof checkup.daemon};
    invocation->failed = reach(invocation, &checkup, error) != RECURD_OK;
    if (invocation->failed) {
        report(&checkup, "daemon", FAILURE, remedy_for(&checkup.address, error->status), "%s",
               error->message);
    } else {
        report(&checkup, "daemon",
               strcmp(checkup.daemon.version, recurd_version()) ? WARNING : GOOD,
               "this client is of another version; restart the daemon after an upgrade",
               "recurd %s answers at %s", checkup.daemon.version, checkup.address.url);
        check_socket(&checkup);
        check_device(&checkup);
        check_disk(&checkup);
        check_limits(&checkup);
    }
    json_decref(checkup.samples);
    if (!isatty(STDOUT_FILENO) || invocation->args.json) {
        invocation->result = checkup.findings;
    } else {
        show(checkup.findings);
        json_decref(checkup.findings);
    }
    return RECURD_OK;
}
