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

size_t fixture_state_bytes(const struct fixture *fixture)
{
    return (size_t)fixture->layers * op_layout(&fixture->shape).bytes;
}

/* A third of the budget goes to staging, workspace and folding rooms, and a sixth to rings. */
static recurd_status start(struct fixture *fixture, struct error *error)
{
    char device_memory[32];
    char host_memory[32];
    const size_t bytes = (size_t)fixture->slots * fixture_state_bytes(fixture);
    snprintf(device_memory, sizeof device_memory, "%zu", 2 * bytes + MIN_BUDGET_BYTES);
    snprintf(host_memory, sizeof host_memory, "%zu", bytes + MIN_BUDGET_BYTES);
    const char *const options[] = {"--state-dir",
                                   fixture->folder,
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
    if (own_daemon_start(&fixture->daemon, fixture->device, options, error))
        return error->status;
    fixture->start_ms = (double)(clock_now_ns() - start_ns) / 1e6;
    if (visit_check(recurd_connect(fixture->daemon.url,
                                   &RECURD_INIT(recurd_connect_options, .timeout_ms = 120000),
                                   &fixture->client),
                    error))
        return error->status;
    return visit_define(fixture->client, "bench", &fixture->shape, fixture->layers, &fixture->model,
                        error);
}

static void disconnect(struct fixture *fixture)
{
    recurd_model_release(fixture->model);
    recurd_close(fixture->client);
    fixture->model = NULL;
    fixture->client = NULL;
}

static size_t row_elements(const struct op_shape *shape)
{
    const int32_t side = shape->key_dim > shape->value_dim ? shape->key_dim : shape->value_dim;
    return (size_t)shape->value_heads * (size_t)side;
}

/* One row serves as q, k and v. Its keys are shorter than 1, so that a state stays finite. */
static recurd_status make_inputs(struct fixture *fixture, struct error *error)
{
    const size_t count = row_elements(&fixture->shape);
    float *values = malloc(count * sizeof *values);
    fixture->inputs = values;
    if (!values)
        return error_set(error, RECURD_NO_MEMORY, "no memory for the inputs");
    for (size_t i = 0; i < count; i++)
        values[i] = sinf((float)i) / sqrtf((float)fixture->shape.key_dim);
    return RECURD_OK;
}

recurd_status fixture_open(struct fixture *fixture, struct error *error)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/recurd-bench-XXXXXX", fixture->parent);
    if (!mkdtemp(folder))
        return error_set(error, RECURD_STORAGE, "cannot make a folder in %.300s: %s",
                         fixture->parent, strerror(errno));
    memcpy(fixture->folder, folder, sizeof folder);
    return make_inputs(fixture, error) ? error->status : start(fixture, error);
}

static void for_each_file(const struct fixture *fixture,
                          void (*visit)(int folder, const char *name))
{
    DIR *files = opendir(fixture->folder);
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

void fixture_drop_cache(const struct fixture *fixture)
{
    for_each_file(fixture, drop_pages);
}

void fixture_close(struct fixture *fixture)
{
    disconnect(fixture);
    own_daemon_stop(&fixture->daemon);
    for_each_file(fixture, remove_file);
    rmdir(fixture->folder);
    free(fixture->inputs);
}

recurd_status fixture_restart(struct fixture *fixture, struct error *error)
{
    disconnect(fixture);
    if (own_daemon_finish(&fixture->daemon, error))
        return error->status;
    fixture_drop_cache(fixture);
    return start(fixture, error);
}

recurd_status fixture_connect(const struct fixture *fixture, recurd_client **client,
                              recurd_model **model, struct error *error)
{
    if (visit_check(recurd_connect(fixture->daemon.url, NULL, client), error))
        return error->status;
    return visit_check(recurd_find_model(*client, recurd_model_name(fixture->model), model), error);
}

recurd_status fixture_step_layer(const struct fixture *fixture, recurd_sequence *sequence,
                                 int32_t layer, struct error *error)
{
    const struct op_shape *shape = &fixture->shape;
    const size_t output_bytes = row_elements(shape) * sizeof(float);
    recurd_tensor inputs[3];
    for (size_t i = 0; i < 3; i++)
        inputs[i] =
            RECURD_INIT(recurd_tensor, .name = (const char *[]){"q", "k", "v"}[i], .rank = 3,
                        .shape = {1, i < 2 ? shape->key_heads : shape->value_heads,
                                  i < 2 ? shape->key_dim : shape->value_dim},
                        .data = fixture->inputs);
    const recurd_advance_args args =
        RECURD_INIT(recurd_advance_args, .layer = (size_t)layer, .sequences = &sequence,
                    .sequence_count = 1, .inputs = inputs, .input_count = 3,
                    .output = malloc(output_bytes), .output_bytes = output_bytes);
    const recurd_status status = visit_check(recurd_advance(&args), error);
    free(args.output);
    return status;
}

recurd_status fixture_step(const struct fixture *fixture, recurd_sequence *sequence,
                           struct error *error)
{
    for (int32_t layer = 0; layer < fixture->layers; layer++)
        if (fixture_step_layer(fixture, sequence, layer, error))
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

int64_t fixture_counter(const struct fixture *fixture, const char *name)
{
    struct search search = {name, -1};
    recurd_stats(fixture->client, note_counter, &search);
    return search.value;
}

size_t fixture_memory_bytes(const struct fixture *fixture)
{
    char text[128] = {0};
    snprintf(text, sizeof text, "/proc/%d/statm", (int)fixture->daemon.pid);
    FILE *file = fopen(text, "re");
    if (!file)
        return 0;
    const char *resident = fgets(text, sizeof text, file) ? strchr(text, ' ') : NULL;
    fclose(file);
    return resident ? strtoull(resident, NULL, 10) * (size_t)sysconf(_SC_PAGESIZE) : 0;
}
