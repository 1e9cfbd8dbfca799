/*
 * The trial of restores and saves against their ceilings: what the hardware itself does with as
 * many bytes. Each figure takes turns with its ceiling, so that both meet the same noise.
 */
#include "clients/bench/cache/trial.h"
#include "clients/bench/harness/program.h"
#include "protocol/base/size.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    ALIGNMENT = 4096,
    BLOCK_BYTES = 8 << 20
};

/* The rate in GB/s of the median sample, or 0 if there is none. */
static double rate(const struct trial *trial, struct samples *samples)
{
    return samples->count ? (double)trial_state_bytes(trial) / samples_median_us(samples) / 1e3 : 0;
}

static void time_restore(struct trial *trial, recurd_sequence *sequence, const char *tier,
                         struct samples *samples)
{
    const char *id = recurd_sequence_id(sequence);
    TRIAL_CALL(trial, recurd_offload(sequence, tier));
    folder_drop_pages(&trial->state_dir);
    const int64_t restores = trial_count_restores(trial);
    TRIAL_TIME(trial, samples,
               recurd_prefetch(trial->session.client, &id, 1, RECURD_PREFETCH_WAIT));
    if (trial_count_restores(trial) == restores && trial_is_going(trial))
        error_set(&trial->failure, RECURD_INVALID, "the state had not left the device for %s",
                  tier);
}

static void try_host(struct trial *trial, recurd_sequence *sequence)
{
    const size_t bytes = trial_state_bytes(trial);
    struct session *session = &trial->session;
    struct error *failure = &trial->failure;
    struct samples restores = {0};
    struct samples copies = {0};
    struct queue queue = {0};
    void *pinned = NULL;
    void *local = NULL;
    if (trial_is_going(trial) && !session_open_device(session, trial->settings->device, failure) &&
        !queue_open(&queue, session->device, failure) &&
        !device_alloc(session->device, DEVICE_MEMORY_PINNED, bytes, &pinned, failure)) {
        local = queue_alloc(&queue, memset(pinned, 1, bytes), bytes);
        queue_wait(&queue, failure);
    }
    for (int32_t i = 0; i < trial->settings->repeats && trial_is_going(trial); i++) {
        trial_step(trial, sequence);
        time_restore(trial, sequence, "host", &restores);
        samples_start(&copies);
        queue_copy(&queue, local, pinned, bytes);
        queue_wait(&queue, failure);
        samples_stop(&copies);
    }
    queue_close(&queue);
    device_free(session->device, DEVICE_MEMORY_PINNED, pinned);
    trial_report(trial, (struct finding){"restore from host memory", "GB/s", rate(trial, &restores),
                                         "a pinned copy", rate(trial, &copies), 0.8, true});
}

/* The disk is tried in two ways, buffered and direct, and the faster gives its ceiling. */
struct disk_way {
    int flags;
    struct samples writes;
    struct samples reads;
};

static bool transfer(int file, char *block, size_t bytes, bool writing)
{
    ssize_t moved = 1;
    for (size_t done = 0; done < bytes && moved > 0; done += (size_t)moved) {
        const size_t part = size_min(BLOCK_BYTES, bytes - done);
        moved = writing ? pwrite(file, block, part, (off_t)done)
                        : pread(file, block, part, (off_t)done);
    }
    return moved > 0;
}

/* Writes a new file and syncs it, and then reads it with a cold cache. */
static void time_file(struct trial *trial, char *block, struct disk_way *way)
{
    static const char name[] = "ceiling";
    const size_t bytes = size_round_up(trial_state_bytes(trial), ALIGNMENT);
    const int folder = open(trial->state_dir.path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    samples_start(&way->writes);
    const int file = openat(folder, name, O_RDWR | O_CREAT | O_CLOEXEC | way->flags, 0600);
    bool done =
        file >= 0 && transfer(file, block, bytes, true) && fsync(file) == 0 && fsync(folder) == 0;
    if (done) {
        samples_stop(&way->writes);
        posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED);
        samples_start(&way->reads);
        done = transfer(file, block, bytes, false);
        samples_stop(&way->reads);
    }
    if (!done && !(way->flags == O_DIRECT && errno == EINVAL))
        error_set(&trial->failure, RECURD_STORAGE, "cannot time the disk: %s", strerror(errno));
    close(file);
    unlinkat(folder, name, 0);
    fsync(folder); /* or the next sync, the daemon's, would pay for the removal */
    close(folder);
}

/*
 * The daemon frees the files that it has removed before it creates another. So a tiny save leaves
 * the disk idle for the ceiling. A restore gets no such favour: it follows a large save at once.
 */
static void try_disk(struct trial *trial, recurd_sequence *sequence)
{
    char *memory = program_alloc(1, BLOCK_BYTES + ALIGNMENT);
    char *block = memory + -(uintptr_t)memory % ALIGNMENT;
    for (size_t i = 0; i < BLOCK_BYTES; i++) /* bytes that a disk cannot compress away */
        block[i] = (char)(i * i * 2654435761U >> 24);

    struct samples saves = {0};
    struct samples restores = {0};
    struct disk_way buffered = {0};
    struct disk_way direct = {O_DIRECT};
    struct trial tiny = trial_join(trial, true);
    recurd_sequence *tiny_sequence = trial_add_sequence(&tiny);
    for (int32_t i = 1; i <= trial->settings->repeats && trial_is_going(trial); i++) {
        trial_step(trial, sequence);
        TRIAL_TIME(trial, &saves, recurd_save(sequence, NULL, NULL));
        time_restore(trial, sequence, "disk", &restores);
        trial_save_tiny(&tiny, tiny_sequence, 0, i, NULL);
        time_file(trial, block, &buffered);
        time_file(trial, block, &direct);
    }
    trial_leave(trial, &tiny);
    free(memory);

    const double read = fmax(rate(trial, &buffered.reads), rate(trial, &direct.reads));
    const double write = fmax(rate(trial, &buffered.writes), rate(trial, &direct.writes));
    trial_report(trial, (struct finding){"restore from disk, cold", "GB/s", rate(trial, &restores),
                                         "a cold read", read, 0.7, true});
    trial_report(trial, (struct finding){"save, with its syncs", "GB/s", rate(trial, &saves),
                                         "a write and its syncs", write, 0.7, true});
}

void trial_restore(struct trial *trial)
{
    trial_open(trial, &trial->settings->options.model);
    recurd_sequence *sequence = trial_add_sequence(trial);
    try_host(trial, sequence);
    try_disk(trial, sequence);
}
