#include "server/preflight.h"

#include "cache/io.h"
#include "kernels/device.h"
#include "server/net/access.h"
#include "server/observe/monitor.h"

#include <sys/stat.h>

recurd_status preflight_check(const struct options *options, struct error *error)
{
    struct stat found;
    if (options_check(options, error))
        return error->status;
    if (device_check_spec(options->device, error))
        return error_wrap(error, "--device");
    if (options->metrics && monitor_check_address(options->metrics, error))
        return error_wrap(error, "--metrics");
    if (options->state_dir && stat(options->state_dir, &found) == 0 && !S_ISDIR(found.st_mode))
        return error_set(error, RECURD_INVALID, "--state-dir: %s is not a folder",
                         options->state_dir);
    if (options->store && store_io_check_address(options->store, options->store_endpoint, error))
        return error_wrap(error, "--store");
    struct access_policy access;
    const recurd_status status = access_open(&access, options, &(struct address){0}, error);
    access_close(&access);
    return status;
}
