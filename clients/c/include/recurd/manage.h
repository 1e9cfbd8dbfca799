/*
 * librecurd's calls for seeing and managing what a daemon stores. <recurd/recurd.h> includes this,
 * and its conventions hold. A listing is in no particular order, its callback returns false to stop
 * it, and `info` and its strings last until the callback returns.
 */
#ifndef RECURD_MANAGE_H
#define RECURD_MANAGE_H

#include <recurd/recurd.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Selects what meets every condition that is not NULL. */
typedef struct recurd_filter {
    size_t size;
    const char *model;
    const char *salt;      /* a sequence matches if any of its checkpoints has it */
    const char *id_prefix; /* no shared prefix matches, since it has no id */
} recurd_filter;

/* recurd_list() with a filter, which may be NULL here and for prefixes. */
RECURD_API recurd_status recurd_list_matching(recurd_client *client, const recurd_filter *filter,
                                              recurd_list_fn *visit, void *context);

typedef struct recurd_model_info {
    size_t size;
    const char *name;
    const char *revision;
    int32_t layers;
    bool deterministic;
    int64_t state_bytes; /* of one sequence */
    int64_t sequences;
} recurd_model_info;

typedef bool recurd_model_fn(void *context, const recurd_model_info *info);

RECURD_API recurd_status recurd_list_models(recurd_client *client, recurd_model_fn *visit,
                                            void *context);

typedef struct recurd_prefix_info {
    size_t size;
    const char *model;
    const char *salt; /* empty if it has none */
    int64_t position;
    int64_t bytes;
    const char *tier; /* the slowest that a part of it would come from */
    int64_t idle_ms;  /* since its last use, or the daemon's start */
} recurd_prefix_info;

typedef bool recurd_prefix_fn(void *context, const recurd_prefix_info *info);

/* Visits the prefixes on this daemon that were stored with `share` or `publish`. */
RECURD_API recurd_status recurd_list_prefixes(recurd_client *client, const recurd_filter *filter,
                                              recurd_prefix_fn *visit, void *context);

typedef struct recurd_erase_report {
    size_t size;
    int64_t sequences;          /* on this daemon, or only in the store */
    int64_t prefixes;           /* on this daemon */
    int64_t published_prefixes; /* in the store */
} recurd_erase_report;

/*
 * Deletes the sequences and shared prefixes that match, from every tier and the store. The filter
 * needs a condition, and none may be empty. `report` may be NULL, here and below.
 */
RECURD_API recurd_status recurd_erase(recurd_client *client, const recurd_filter *filter,
                                      recurd_erase_report *report);

typedef struct recurd_backup_report {
    size_t size;
    int64_t files;
    int64_t bytes;
} recurd_backup_report;

/*
 * Has the daemon save every sequence, and copies its state directory to `folder`, which must be new
 * or empty. The folder appears only once it is complete and synced. It needs ipc, and the daemon's
 * user or root.
 */
RECURD_API recurd_status recurd_backup(recurd_client *client, const char *folder,
                                       recurd_backup_report *report);

#ifdef __cplusplus
}
#endif

#endif
