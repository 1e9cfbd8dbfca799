/*
 * The backward pass on the CPU, in fp32: the parts of kernels/backward/call.h, each as a job. The
 * results do not depend on the number of threads. Only queueing a job can fail.
 */
#include "kernels/backward/chain_rules.h"
#include "kernels/cpu/cpu.h"

enum {
    SCAN_COLUMNS = 64,  /* of a state, that a scan holds */
    CHUNK_COLUMNS = 16, /* whose values a chunk converts at once */
    STAGE_ITEM_NS = 500,
    ELEMENTS_PER_NS = 2 /* of a state, for one row */
};

struct backward_job {
    struct job job;
    struct backward_call call;
    enum backward_stage stage;
};

static const struct backward_call *call_of(const struct job *job)
{
    return &((const struct backward_job *)job)->call;
}

static void run_stage(const struct job *job, int64_t item, void *scratch)
{
    (void)scratch;
    run_stage_item(call_of(job), false, ((const struct backward_job *)job)->stage, (uint32_t)item);
}

/* Some columns of one head's state or, backwards, of its gradient. */
struct scan {
    float state[OP_MAX_HEAD_DIM][SCAN_COLUMNS];
    const struct backward_call *call;
    int32_t head;
    int32_t column;
    bool backwards;
};

/* Both directions read the state by one key, and write what they find by the other. */
static void scan_row(struct scan *scan, int32_t index)
{
    const struct backward_call *call = scan->call;
    const struct row row = row_at(call, index);
    const int32_t channels = call->shape.key_dim;
    struct exact_channel keys[OP_MAX_HEAD_DIM];
    struct split_decay decays[OP_MAX_HEAD_DIM];
    float own = scan->backwards ? 0 : 1; /* the weight of `given` in `found` */
    for (int32_t first = 0; first < channels; first += 4) {
        const struct terms terms = load_terms(call, index, scan->head, first);
        for (int i = 0; i < 4; i++) {
            keys[first + i] = exact_channel_of(call, &terms, i);
            decays[first + i] = split_decay_of(terms.g.at[i]);
        }
        if (scan->backwards && !call->early_q)
            own += terms.beta * quad_dot(terms.q, terms.key);
    }

    float given[SCAN_COLUMNS];
    float found[SCAN_COLUMNS];
    view_read(scan->backwards ? &row.views->d_output : &row.views->v, row.token, scan->head,
              scan->column, given, SCAN_COLUMNS);
    for (int j = 0; j < SCAN_COLUMNS; j++)
        found[j] = own * given[j];
    for (int32_t c = 0; c < channels && (scan->backwards || call->delta); c++) {
        const float reader = scan->backwards ? keys[c].b : keys[c].a;
        for (int j = 0; j < SCAN_COLUMNS; j++)
            found[j] += reader * scan->state[c][j];
    }
    for (int32_t c = 0; c < channels; c++) {
        const float writer = scan->backwards ? keys[c].a : keys[c].b;
        const float q = scan->backwards ? keys[c].q : 0;
        float *state = scan->state[c];
        for (int j = 0; j < SCAN_COLUMNS; j++)
            state[j] = decays[c].whole * state[j] +
                       (decays[c].rest * state[j] + writer * found[j] + q * given[j]);
    }
    if (scan->backwards || call->delta)
        view_write(scan->backwards ? &row.views->d_e : &row.views->exact_e, row.token, scan->head,
                   scan->column, found, SCAN_COLUMNS);
}

static int32_t scans_of_a_head(const struct backward_call *call)
{
    return 2 * ((call->shape.value_dim + SCAN_COLUMNS - 1) / SCAN_COLUMNS);
}

static void run_scan(const struct job *job, int64_t item, void *scratch)
{
    (void)scratch;
    const struct backward_call *call = call_of(job);
    const int64_t matrix = item / scans_of_a_head(call);
    const int32_t sequence = (int32_t)(matrix / call->shape.value_heads);
    struct scan scan = {.call = call,
                        .head = (int32_t)(matrix % call->shape.value_heads),
                        .column = (int32_t)(item % scans_of_a_head(call) / 2) * SCAN_COLUMNS,
                        .backwards = item % 2};
    const int32_t left = call->shape.value_dim - scan.column;
    const int32_t columns = left < SCAN_COLUMNS ? left : SCAN_COLUMNS;
    const float *start = scan.backwards ? call->d_final : call->initial;
    for (int32_t c = 0; start && c < call->shape.key_dim; c++)
        for (int32_t j = 0; j < columns; j++)
            scan.state[c][j] = start[state_index(call, sequence, scan.head, c, scan.column + j)];

    const struct piece rows = whole_sequence(call, sequence, call->steps);
    const int32_t first_chunk = first_piece(call, sequence, call->steps, EXACT_CHUNK_ROWS);
    for (int32_t done = 0; done < rows.count; done++) {
        const int32_t row = scan.backwards ? rows.count - 1 - done : done;
        const bool enters_chunk = done == 0 || (row + scan.backwards) % EXACT_CHUNK_ROWS == 0;
        for (int32_t j = 0; enters_chunk && j < columns; j++) {
            float *to = exact_column(call, first_chunk + row / EXACT_CHUNK_ROWS, scan.head,
                                     scan.backwards, scan.column + j);
            for (int32_t c = 0; c < call->parts * PART_CHANNELS; c++)
                to[c] = scan.state[c][j];
        }
        scan_row(&scan, rows.first + row);
    }
    for (int32_t c = 0; scan.backwards && call->d_initial && c < call->shape.key_dim; c++)
        for (int32_t j = 0; j < columns; j++)
            call->d_initial[state_index(call, sequence, scan.head, c, scan.column + j)] =
                scan.state[c][j];
}

/* One part of a row's channels: struct exact_channel and struct channel_sums, as vectors. */
struct chunk_row {
    float q[PART_CHANNELS], a[PART_CHANNELS], b[PART_CHANNELS], decay[PART_CHANNELS];
    float s_do[PART_CHANNELS], s_de[PART_CHANNELS], g_e[PART_CHANNELS], s_g[PART_CHANNELS];
    float before[PART_CHANNELS]; /* the state, in the column at hand */
    float e[CHUNK_COLUMNS], d_e[CHUNK_COLUMNS], d_output[CHUNK_COLUMNS];
    float e_do;
};

/* With e and its gradient known, no element of the state depends on another. */
static void sweep_column(struct chunk_row *rows, int32_t count, int j, const float *start,
                         const float *d_end)
{
    float carried[PART_CHANNELS];
    memcpy(carried, start, sizeof carried);
    for (struct chunk_row *row = rows; row < rows + count; row++) {
        const float e = row->e[j];
#pragma GCC unroll 1
        for (int c = 0; c < PART_CHANNELS; c++) {
            row->before[c] = carried[c];
            carried[c] = row->decay[c] * carried[c] + row->b[c] * e;
        }
    }
    memcpy(carried, d_end, sizeof carried);
    while (count-- > 0) {
        struct chunk_row *row = &rows[count];
        const float e = row->e[j];
        const float d_e = row->d_e[j];
        const float d_output = row->d_output[j];
        row->e_do += e * d_output;
#pragma GCC unroll 1
        for (int c = 0; c < PART_CHANNELS; c++) {
            row->s_do[c] += row->before[c] * d_output;
            row->s_de[c] += row->before[c] * d_e;
            row->g_e[c] += carried[c] * e;
            row->s_g[c] += row->before[c] * carried[c];
            carried[c] = row->decay[c] * carried[c] + row->a[c] * d_e + row->q[c] * d_output;
        }
    }
}

static void load_row(const struct backward_call *call, int32_t index, int32_t head, int32_t part,
                     struct chunk_row *row)
{
    *row = (struct chunk_row){0};
    for (int first = 0; first < PART_CHANNELS; first += 4) {
        const struct terms terms = load_terms(call, index, head, part * PART_CHANNELS + first);
        for (int c = first; c < first + 4; c++) {
            const struct exact_channel channel = exact_channel_of(call, &terms, c - first);
            row->q[c] = channel.q;
            row->a[c] = channel.a;
            row->b[c] = channel.b;
            row->decay[c] = channel.decay;
        }
    }
}

static void store_row(const struct backward_call *call, int32_t index, int32_t head, int32_t part,
                      const struct chunk_row *row)
{
    struct factor_gradients sum = {0};
    for (int first = 0; first < PART_CHANNELS; first += 4) {
        struct channel_sums sums[4];
        for (int c = first; c < first + 4; c++)
            sums[c - first] =
                (struct channel_sums){row->s_do[c], row->s_de[c], row->g_e[c], row->s_g[c]};
        const struct factor_gradients share =
            store_exact_gradients(call, index, head, part * PART_CHANNELS + first, sums, row->e_do);
        sum.g += share.g;
        sum.beta += share.beta;
    }
    *factor_gradients_at(call, index, head, part) = sum;
}

static void run_chunk(const struct job *job, int64_t item, void *scratch)
{
    (void)scratch;
    const struct backward_call *call = call_of(job);
    const int32_t part = (int32_t)(item % call->parts);
    const int32_t head = (int32_t)(item / call->parts % call->shape.value_heads);
    const int32_t number = (int32_t)(item / call->parts / call->shape.value_heads);
    const int32_t channel = part * PART_CHANNELS;
    const struct piece chunk = find_piece(call, number, call->steps, EXACT_CHUNK_ROWS);
    struct chunk_row rows[EXACT_CHUNK_ROWS];
    for (int32_t i = 0; i < chunk.count; i++)
        load_row(call, chunk.first + i, head, part, &rows[i]);
    for (int32_t column = 0; chunk.count > 0 && column < call->shape.value_dim; column++) {
        for (int32_t i = 0; column % CHUNK_COLUMNS == 0 && i < chunk.count; i++) {
            const struct row row = row_at(call, chunk.first + i);
            view_read(&row.views->exact_e, row.token, head, column, rows[i].e, CHUNK_COLUMNS);
            view_read(&row.views->exact_d_e, row.token, head, column, rows[i].d_e, CHUNK_COLUMNS);
            view_read(&row.views->d_output, row.token, head, column, rows[i].d_output,
                      CHUNK_COLUMNS);
        }
        sweep_column(rows, chunk.count, column % CHUNK_COLUMNS,
                     exact_column(call, number, head, false, column) + channel,
                     exact_column(call, number, head, true, column) + channel);
    }
    for (int32_t i = 0; i < chunk.count; i++)
        store_row(call, chunk.first + i, head, part, &rows[i]);
}

static recurd_status submit(struct device_stream *stream, struct backward_job *self, struct job job,
                            struct error *error)
{
    self->job = job;
    self->job.bytes = sizeof *self;
    return job.items > 0 ? cpu_stream_submit(stream, &self->job, error) : RECURD_OK;
}

static recurd_status submit_recurrence(struct device_stream *stream, struct backward_job *self,
                                       struct error *error)
{
    const struct backward_call *call = &self->call;
    const struct op_shape *shape = &call->shape;
    const int64_t rows = (int64_t)call->tokens * call->steps;
    const int64_t chunks =
        call->sequences ? PIECES_BEFORE(rows, call->sequences, EXACT_CHUNK_ROWS) : 0;
    const int64_t cost_ns =
        rows * shape->value_heads * shape->key_dim * shape->value_dim / ELEMENTS_PER_NS;
    const struct job scans = {.run = run_scan,
                              .items = (int64_t)call->sequences * shape->value_heads *
                                       scans_of_a_head(call),
                              .cost_ns = cost_ns};
    const struct job parts = {
        .run = run_chunk, .items = chunks * shape->value_heads * call->parts, .cost_ns = cost_ns};
    return submit(stream, self, scans, error) ? error->status : submit(stream, self, parts, error);
}

/* Returns the bytes of the workspace. */
static size_t describe(struct backward_call *call, const struct backward *backward,
                       const struct backward_plan *plan, void *workspace)
{
    struct carver carver = {workspace};
    backward_describe(call, backward, plan, &carver);
    backward_place_exact_arrays(call, &carver);
    return carver.used_bytes;
}

size_t cpu_backward_workspace_bytes(const struct backward *backward,
                                    const struct backward_plan *plan)
{
    struct backward_call call;
    return describe(&call, backward, plan, NULL);
}

recurd_status cpu_backward(struct device_stream *stream, const struct backward *backward,
                           const struct backward_plan *plan, void *workspace, struct error *error)
{
    struct backward_job self;
    describe(&self.call, backward, plan, workspace);
    for (self.stage = 0; self.stage < STAGE_COUNT; self.stage++) {
        const int64_t items = backward_stage_items(&self.call, self.stage);
        const struct job job = {.run = run_stage, .items = items, .cost_ns = items * STAGE_ITEM_NS};
        if ((self.stage == STAGE_HEAD_GRADIENTS && submit_recurrence(stream, &self, error)) ||
            submit(stream, &self, job, error))
            return error->status;
    }
    return RECURD_OK;
}
