/*
 * Work for the store. A job is a chain of steps, each of which blocks on a thread and then goes on
 * on the loop. Jobs that lock one name run one after the other, in the order in which they came.
 *
 * A request waits for its job only until a deadline. The job then goes on alone, so a slow store
 * delays nobody for long, and what it finishes late is there for the next try.
 */
#ifndef SERVER_STORE_JOBS_H
#define SERVER_STORE_JOBS_H

#include "cache/ops/import_file.h"
#include "cache/remote/store.h"
#include "protocol/base/limits.h"
#include "server/sched/worker.h"

enum {
    STORE_THREADS = 32,
    STORE_TRANSFERS = 4, /* in each direction, at once; each has several connections */
    STORE_MAX_JOBS = 4096,
    STORE_NAME_BYTES = LIMIT_TENANT_BYTES + LIMIT_ID_BYTES + 2
};

enum store_lane {
    STORE_ASKING,
    STORE_SENDING,
    STORE_FETCHING,
    STORE_LANE_COUNT
};

struct request;
struct services;
struct store_job;

/* Answers or resumes a request. `failure` is NULL if it can go on. */
typedef void store_let_go_fn(struct request *request, const struct error *failure);

struct store_step {
    enum store_lane lane;
    recurd_status (*before)(
        struct store_job *job);                   /* NULL, or on the loop; a failure skips `work` */
    recurd_status (*work)(struct store_job *job); /* on a thread; must not touch the cache */
    void (*after)(struct store_job *job);         /* starts another step, or ends the job */
};

struct store_job {
    TAILQ_ENTRY(store_job) link;
    struct services *services;
    struct store *store;
    const struct store_step *step; /* NULL while the job waits for the cache */
    struct worker *worker;         /* while the step runs */
    struct error error;            /* of the latest step */

    char lock[STORE_NAME_BYTES]; /* empty for none */
    uint64_t lock_hash;
    int32_t blockers;

    struct request *request; /* NULL once it has been let go */
    store_let_go_fn *let_go;
    uint64_t deadline_ms;
    bool is_optional;

    /* What the job is about. It owns or retains each. */
    char tenant[LIMIT_TENANT_BYTES + 1];
    char name[STORE_NAME_BYTES]; /* in the store: "TENANT/ID" */
    const char *id;              /* within the name */
    struct model *model;
    struct store_model stored_model;
    struct prompt *prompt;
    struct checkpoint *checkpoint;
    struct disk_file *disk_file; /* a file on its way in */
    struct file_name file_name;
    int file;

    uint64_t epoch;
    int64_t swept;
    uint64_t used; /* the sequence's, when it was found idle */
    bool is_here;
    bool skips_known; /* a file that the store has had from here is not asked about */
    enum store_standing standing;
    struct store_match match;
};

struct store_jobs {
    TAILQ_HEAD(, store_job) all;
    int32_t count;
    int32_t running[STORE_LANE_COUNT];
    bool has_news;      /* for the next pump */
    bool is_doubted;    /* the store's latest answer was a failure, or is overdue */
    bool reads_doubted; /* the doubt extends to reads, so optional jobs are skipped */
    uv_timer_t deadlines;
    struct worker workers[STORE_THREADS];
};

void store_jobs_init(struct store_jobs *jobs, struct services *services);

/* No job may be left. */
void store_jobs_destroy(struct store_jobs *jobs);

/* Starts the steps that can start. Returns whether any did. */
bool store_jobs_pump(struct store_jobs *jobs);

/* `model` and `id` may be NULL. Returns NULL, with the error set, if there are too many jobs. */
struct store_job *store_job_create(struct services *services, const char *tenant,
                                   struct model *model, const char *id, struct error *error);

/* Makes its next step wait for every other job that holds or waits for that name. */
void store_job_lock(struct store_job *job, const char *name);

/* Has a request wait for the job, for --store-timeout at most. */
void store_job_serve(struct store_job *job, struct request *request, store_let_go_fn *release);

/* For a request that waits in its `fetch` step. */
store_let_go_fn store_job_resume;

/* Lets the request go after this long, counted from now. */
void store_job_allow(struct store_job *job, int64_t duration_ms);

/* The request can do without the store: it waits briefly, or in doubt not at all, and never fails.
 */
void store_job_make_optional(struct store_job *job);

void store_job_run(struct store_job *job, const struct store_step *step);

/* The sequence of the job's id, or NULL. */
struct sequence *store_job_find(const struct store_job *job);

/* The job's prompt, as the store names it. Any thread may call this. */
struct store_prefix store_job_prefix(const struct store_job *job);

/* Lets the request go with the job's error, and frees the job. */
void store_job_end(struct store_job *job);

#endif
