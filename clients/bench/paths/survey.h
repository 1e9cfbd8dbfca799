/* Every route at every size, as tables that grow row by row or as one JSON object at the end. */
#ifndef CLIENTS_BENCH_PATHS_SURVEY_H
#define CLIENTS_BENCH_PATHS_SURVEY_H

#include "clients/bench/paths/stage.h"

enum {
    SURVEY_MAX_BATCHES = 16
};

struct survey {
    int32_t batches[SURVEY_MAX_BATCHES];
    int32_t batch_count;    /* 0 leaves them to the kind of device */
    int32_t prefill_tokens; /* likewise if negative; 0 for no prefill */
    int32_t replays;
    bool json;
};

/* A route that fails is reported and passed over, and the status at the end tells of it. */
recurd_status survey_run(struct survey survey, struct stage *stage, struct error *error);

#endif
