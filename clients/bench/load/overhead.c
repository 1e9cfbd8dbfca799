#include "clients/bench/load/overhead.h"

#include "clients/bench/harness/daemon_process.h"
#include "clients/bench/harness/program.h"
#include "clients/bench/load/caller.h"
#include "protocol/base/clock.h"
#include "protocol/base/dtype.h"

#include <math.h>

enum subject {
    REQUEST,
    ECHO,
    KERNEL,
    SUBJECT_COUNT
};

enum {
    BURST = 100,
    UNTIMED = 10, /* before each burst */
    SETTLE_NS = 100000000
};

struct overhead {
    struct session *session;
    struct echo *echo;
    struct caller caller;
    struct hdr_histogram *latency[SUBJECT_COUNT];

    /* The kernel alone: the request's advance, in this process, on inputs that are on the device.
     */
    struct queue queue;
    struct advance advance;
    struct advance_plan plan;
    void *workspace;
};

/* Sends one request through the echo process, for it to learn the bytes. */
static recurd_status teach_echo(struct overhead *self, struct error *error)
{
    struct caller relayed = {self->caller.load, CALLER_DECODES};
    const bool failed = echo_relay(self->echo, recurd_url(self->session->client), error) ||
                        caller_open(&relayed, self->session, self->echo->addresses.echo, error) ||
                        caller_take_turn(&relayed, &(struct turn){0}, error) ||
                        echo_freeze(self->echo, error);
    caller_close(&relayed, true);
    return failed ? error->status : RECURD_OK;
}

static recurd_status prepare_kernel(struct overhead *self, struct error *error)
{
    struct session *session = self->session;
    const struct inputs *inputs = &session->inputs;
    struct queue *queue = &self->queue;
    struct advance *advance = &self->advance;
    if (session_open_device(session, session->daemon.device, error) ||
        queue_open(queue, session->device, error))
        return error_wrap(error, "running the kernel alone on %s", session->daemon.device);

    const int32_t batch = self->caller.connection.sequence_count;
    *advance = inputs_view(inputs, 0, batch);
    for (int input = 0; input < OP_INPUT_COUNT; input++) {
        struct advance_tensor *tensor = &advance->inputs[input];
        const size_t bytes = tensor->token_stride
                                 ? batch * inputs_row_bytes(inputs, input)
                                 : synth_width(&advance->shape, input) * dtype_bytes(tensor->dtype);
        if (tensor->data)
            tensor->data = queue_alloc(queue, tensor->data, bytes);
    }
    const struct tensor state = op_state(&advance->shape);
    float *states = queue_alloc(queue, NULL, batch * tensor_bytes(&state));
    advance->states = (struct advance_states){.initial = states,
                                              .final = states,
                                              .slot_count = batch,
                                              .slot_bytes = (int64_t)tensor_bytes(&state)};
    advance->output = queue_alloc(queue, NULL, batch * inputs->output_row_bytes);
    advance->cu_seqlens =
        queue_alloc(queue, self->caller.connection.lists, (batch + 1) * sizeof(int32_t));
    advance->sequences = batch;
    advance->shortest = advance->longest = 1;
    if (queue_wait(queue, error) ||
        advance_plan(session->device, advance, (struct advance_choice){0}, &self->plan, error))
        return error->status;
    self->workspace = queue_alloc(queue, NULL, self->plan.workspace_bytes);
    return queue_wait(queue, error);
}

static recurd_status launch_kernel(void *context, struct device_stream *stream, struct error *error)
{
    const struct overhead *self = context;
    return advance_launch(stream, &self->advance, &self->plan, self->workspace, error);
}

/* The kernel is timed by the device's clock, and the others by the host's. */
static recurd_status take_sample(struct overhead *self, enum subject subject, int64_t *elapsed_ns,
                                 struct error *error)
{
    const int64_t start_ns = clock_now_ns();
    double device_us = 0;
    recurd_status status;
    if (subject == REQUEST)
        status = connection_send(&self->caller.connection, 0, 0, error);
    else if (subject == ECHO)
        status = echo_round_trip(self->echo, error);
    else
        status = timing_run_once((struct timed_work){&self->queue, launch_kernel, self}, &device_us,
                                 error);
    *elapsed_ns = subject == KERNEL ? (int64_t)(device_us * 1e3) : clock_now_ns() - start_ns;
    return status;
}

static recurd_status take_samples(struct overhead *self, struct error *error)
{
    const struct load *load = self->caller.load;
    const int64_t deadline_ns = clock_now_ns() + (int64_t)(load->seconds * 1e9);
    int64_t left = load->requests ? load->requests : INT64_MAX;
    connection_select(&self->caller.connection, 0, load->batch, 1, 0);
    do {
        for (int subject = 0; subject < SUBJECT_COUNT; subject++) {
            for (int i = -UNTIMED; i < BURST && i < left; i++) {
                int64_t elapsed_ns;
                if (take_sample(self, (enum subject)subject, &elapsed_ns, error))
                    return error->status;
                if (i >= 0)
                    hdr_record_value(self->latency[subject], elapsed_ns);
            }
        }
        left -= BURST;
    } while (!program_stopping && (load->requests ? left > 0 : clock_now_ns() < deadline_ns));
    return RECURD_OK;
}

/* Sleeps, and then reads a CPU clock. NaN if the clock's process has gone. */
static double cpu_ns_after(clockid_t clock, int64_t sleep_ns)
{
    struct timespec used;
    nanosleep(&(struct timespec){sleep_ns / 1000000000, sleep_ns % 1000000000}, NULL);
    return clock_gettime(clock, &used) == 0 ? (double)used.tv_sec * 1e9 + (double)used.tv_nsec
                                            : NAN;
}

/* The daemon's share of one core, with a caller connected and silent; NaN if it cannot be told. */
static double idle_percent(const char *url, double seconds)
{
    const pid_t daemon = daemon_process_find(url);
    clockid_t clock;
    if (daemon <= 0 || program_stopping || clock_getcpuclockid(daemon, &clock) != 0)
        return NAN;
    const double before_ns = cpu_ns_after(clock, SETTLE_NS);
    const int64_t start_ns = clock_now_ns();
    const double after_ns = cpu_ns_after(clock, (int64_t)(seconds * 1e9));
    return 100 * (after_ns - before_ns) / (double)(clock_now_ns() - start_ns);
}

static void add_figures(const struct overhead *self, json_t *report)
{
    report_add(report, "{so so so sI sI sI}", "request_us", histogram_json(self->latency[REQUEST]),
               "echo_us", histogram_json(self->latency[ECHO]), "kernel_us",
               histogram_json(self->latency[KERNEL]), "samples",
               (json_int_t)self->latency[REQUEST]->total_count, "request_bytes",
               (json_int_t)nng_msg_len(self->echo->request), "reply_bytes",
               (json_int_t)self->echo->reply_bytes);
    const double request_us = report_figure(report, "request_us/p50");
    const double echo_us = report_figure(report, "echo_us/p50");
    const double kernel_us = report_figure(report, "kernel_us/p50");
    const double idle = idle_percent(recurd_url(self->session->client), self->caller.load->seconds);
    report_add(report, "{sf sf so}", "ratio", request_us / (echo_us + kernel_us),
               "ratio_without_kernel", (request_us - kernel_us) / echo_us, "idle_cpu_percent",
               report_real(idle));
}

recurd_status overhead_run(const struct load *load, struct session *session, struct echo *echo,
                           json_t *report, struct error *error)
{
    struct overhead self = {
        session, echo, .caller = {load, CALLER_DECODES},
        .latency = {histogram_create(), histogram_create(), histogram_create()}};
    const bool failed = caller_open(&self.caller, session, load->url, error) ||
                        teach_echo(&self, error) ||
                        caller_take_turn(&self.caller, &(struct turn){0}, error) ||
                        prepare_kernel(&self, error) || take_samples(&self, error);
    if (!failed)
        add_figures(&self, report);
    queue_close(&self.queue);
    caller_close(&self.caller, true);
    for (int subject = 0; subject < SUBJECT_COUNT; subject++)
        hdr_close(self.latency[subject]);
    return failed ? error->status : RECURD_OK;
}
