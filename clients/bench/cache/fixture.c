#include "clients/bench/cache/fixture.h"

#include "protocol/base/clock.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MIN_BUDGET_BYTES = 32 << 20
};

size_t site_state_bytes(const struct site *site)
{
    return (size_t)site->layers * op_layout(&site->shape).bytes;
}

/* A third of the budget goes to staging, workspace and folding rooms, and a sixth to rings. */
static recurd_status start(struct site *site, struct error *error)
{
    char device_memory[32];
    char host_memory[32];
    const size_t bytes = (size_t)site->slots * site_state_bytes(site);
    snprintf(device_memory, sizeof device_memory, "%zu", 2 * bytes + MIN_BUDGET_BYTES);
    snprintf(host_memory, sizeof host_memory, "%zu", bytes + MIN_BUDGET_BYTES);
    const char *const options[] = {"--state-dir",
                                   site->folder,
                                   "--device-memory",
                                   device_memory,
                                   "--host-memory",
                                   host_memory,
                                   "--max-sequences",
                                   "1000000",
                                   "--stop-timeout",
                                   "3600s",
                                   "--log-level",
                                   "warning",
                                   NULL};
    const int64_t start_ns = clock_now_ns();
    if (own_daemon_start(&site->daemon, site->device, options, error))
        return error->status;
    site->start_ms = (double)(clock_now_ns() - start_ns) / 1e6;
    if (visit_check(recurd_connect(site->daemon.url,
                                   &RECURD_INIT(recurd_connect_options, .timeout_ms = 120000),
                                   &site->client),
                    error))
        return error->status;
    return visit_define(site->client, "bench", &site->shape, site->layers, &site->model, error);
}

static void disconnect(struct site *site)
{
    recurd_model_release(site->model);
    recurd_close(site->client);
    site->model = NULL;
    site->client = NULL;
}

static size_t row_elements(const struct op_shape *shape)
{
    const int32_t side = shape->key_dim > shape->value_dim ? shape->key_dim : shape->value_dim;
    return (size_t)shape->value_heads * (size_t)side;
}

/* One row serves as q, k and v. Its keys are shorter than 1, so that a state stays finite. */
static recurd_status make_inputs(struct site *site, struct error *error)
{
    const size_t count = row_elements(&site->shape);
    float *values = malloc(count * sizeof *values);
    site->inputs = values;
    if (!values)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the inputs");
    for (size_t i = 0; i < count; i++)
        values[i] = sinf((float)i) / sqrtf((float)site->shape.key_dim);
    return RECURD_OK;
}

recurd_status site_open(struct site *site, struct error *error)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/recurd-bench-XXXXXX", site->parent);
    if (!mkdtemp(folder))
        return error_set(error, RECURD_STORAGE, "cannot make a folder in %.300s: %s", site->parent,
                         strerror(errno));
    memcpy(site->folder, folder, sizeof folder);
    return make_inputs(site, error) ? error->status : start(site, error);
}

static void for_each_file(const struct site *site, void (*visit)(int folder, const char *name))
{
    DIR *files = opendir(site->folder);
    if (!files)
        return;
    for (const struct dirent *entry; (entry = readdir(files));)
        visit(dirfd(files), entry->d_name);
    closedir(files);
}

static void remove_file(int folder, const char *name)
{
    unlinkat(folder, name, 0);
}

/* Only clean pages can be dropped. */
static void drop_pages(int folder, const char *name)
{
    const int file = openat(folder, name, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return;
    sync_file_range(file, 0, 0, SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER);
    posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
    close(file);
}

void site_drop_cache(const struct site *site)
{
    for_each_file(site, drop_pages);
}

void site_close(struct site *site)
{
    disconnect(site);
    own_daemon_stop(&site->daemon);
    for_each_file(site, remove_file);
    rmdir(site->folder);
    free(site->inputs);
}

recurd_status site_restart(struct site *site, struct error *error)
{
    disconnect(site);
    if (own_daemon_finish(&site->daemon, error))
        return error->status;
    site_drop_cache(site);
    return start(site, error);
}

recurd_status site_connect(const struct site *site, recurd_client **client, recurd_model **model,
                           struct error *error)
{
    if (visit_check(recurd_connect(site->daemon.url, NULL, client), error))
        return error->status;
    return visit_check(recurd_find_model(*client, recurd_model_name(site->model), model), error);
}

recurd_status site_step_layer(const struct site *site, recurd_sequence *sequence, int32_t layer,
                              struct error *error)
{
    const struct op_shape *shape = &site->shape;
    const size_t output_bytes = row_elements(shape) * sizeof(float);
    recurd_tensor inputs[3];
    for (size_t i = 0; i < 3; i++)
        inputs[i] =
            RECURD_INIT(recurd_tensor, .name = (const char *[]){"q", "k", "v"}[i], .rank = 3,
                        .shape = {1, i < 2 ? shape->key_heads : shape->value_heads,
                                  i < 2 ? shape->key_dim : shape->value_dim},
                        .data = site->inputs);
    const recurd_advance_args args =
        RECURD_INIT(recurd_advance_args, .layer = (size_t)layer, .sequences = &sequence,
                    .sequence_count = 1, .inputs = inputs, .input_count = 3,
                    .output = malloc(output_bytes), .output_bytes = output_bytes);
    const recurd_status status = visit_check(recurd_advance(&args), error);
    free(args.output);
    return status;
}

recurd_status site_step(const struct site *site, recurd_sequence *sequence, struct error *error)
{
    for (int32_t layer = 0; layer < site->layers; layer++)
        if (site_step_layer(site, sequence, layer, error))
            return error->status;
    return RECURD_OK;
}

struct search {
    const char *name;
    int64_t value;
};

static void note_counter(void *context, const char *name, int64_t value)
{
    struct search *search = context;
    if (strcmp(name, search->name) == 0)
        search->value = value;
}

int64_t site_counter(const struct site *site, const char *name)
{
    struct search search = {name, -1};
    recurd_stats(site->client, note_counter, &search);
    return search.value;
}

size_t site_memory_bytes(const struct site *site)
{
    char text[128] = {0};
    snprintf(text, sizeof text, "/proc/%d/statm", (int)site->daemon.pid);
    FILE *file = fopen(text, "re");
    if (!file)
        return 0;
    const char *resident = fgets(text, sizeof text, file) ? strchr(text, ' ') : NULL;
    fclose(file);
    return resident ? strtoull(resident, NULL, 10) * (size_t)sysconf(_SC_PAGESIZE) : 0;
}
