/* The entries of the CPU's `struct backend`, and what they share. */
#ifndef KERNELS_CPU_CPU_H
#define KERNELS_CPU_CPU_H

#include "kernels/backend.h"
#include "kernels/cpu/runtime/workers.h"

struct cpu_device {
    struct device base;
    struct workers *workers;
    const struct sweeper *sweeper;
};

/* memory.c */
recurd_status cpu_alloc(struct device *device, enum device_memory where, size_t bytes,
                        void **memory, struct error *error);
void cpu_free(struct device *device, enum device_memory where, void *memory);
recurd_status cpu_pin(struct device *device, void *memory, size_t bytes, struct error *error);
void cpu_unpin(struct device *device, void *memory);
struct device_place cpu_locate(const struct device *device, const void *address);
recurd_status cpu_arena_create(struct device *device, size_t reserved_bytes,
                               struct device_arena **arena, struct error *error);
recurd_status cpu_arena_grow(struct device_arena *arena, size_t backed_bytes, struct error *error);
recurd_status cpu_arena_export(struct device_arena *arena, struct device_block *block,
                               struct error *error);
recurd_status cpu_arena_import(struct device_arena *arena, const struct device_block *block,
                               struct error *error);
void cpu_arena_destroy(struct device_arena *arena);

/* stream.c */
recurd_status cpu_stream_create(struct device_stream *stream, struct error *error);
void cpu_stream_destroy(struct device_stream *stream);
recurd_status cpu_stream_check(const struct device_stream *stream, struct error *error);
bool cpu_stream_is_recording(const struct device_stream *stream);
recurd_status cpu_copy(struct device_stream *stream, void *to, const void *from, size_t bytes,
                       struct error *error);
recurd_status cpu_fill(struct device_stream *stream, void *to, uint8_t byte, size_t bytes,
                       struct error *error);
recurd_status cpu_graph_begin(struct device_stream *stream, struct error *error);
recurd_status cpu_graph_end(struct device_stream *stream, struct device_graph **graph,
                            struct error *error);
recurd_status cpu_graph_launch(struct device_graph *graph, struct device_stream *stream,
                               struct error *error);
void cpu_graph_destroy(struct device_graph *graph);

/* Queues a copy of the job, or adds one to the graph that the stream is recording. */
recurd_status cpu_stream_submit(struct device_stream *stream, const struct job *job,
                                struct error *error);

/* strided.c */
recurd_status cpu_copy_strided(struct device_stream *stream, const struct strided_batch *batch,
                               struct error *error);

/* flag.c */
recurd_status cpu_flag_write(struct device_stream *stream, uint32_t *flag, uint32_t value,
                             struct error *error);
recurd_status cpu_flag_wait(struct device_stream *stream, const uint32_t *flag, uint32_t value,
                            struct error *error);

/* event.c */
recurd_status cpu_event_create(struct device *device, struct device_event **event,
                               struct error *error);
void cpu_event_destroy(struct device_event *event);
recurd_status cpu_event_record(struct device_event *event, struct device_stream *stream,
                               struct error *error);
recurd_status cpu_event_poll(struct device_event *event, bool *done, struct error *error);
recurd_status cpu_event_wait(struct device_event *event, int timeout_ms, struct error *error);
recurd_status cpu_event_elapsed(struct device_event *start, struct device_event *end,
                                double *elapsed_us, struct error *error);

/* launch.c */
recurd_status cpu_plan(const struct device *device, const struct advance *advance,
                       struct advance_choice choice, struct advance_plan *plan,
                       struct error *error);
recurd_status cpu_launch(struct device_stream *stream, const struct advance *advance,
                         const struct advance_plan *plan, void *workspace, struct error *error);
recurd_status cpu_profile(struct device_stream *stream, const struct advance *advance,
                          const struct advance_plan *plan, void *workspace, int timeout_ms,
                          struct advance_profile *profile, struct error *error);
recurd_status cpu_fold(struct device_stream *stream, const struct advance *advance,
                       struct error *error);

/* leftovers.c: stores the convolution's window and the spare bytes, behind an advance. */
recurd_status cpu_keep_leftovers(struct device_stream *stream, const struct advance *advance,
                                 struct error *error);

/* key_update.c */
recurd_status cpu_update_keys(struct device_stream *stream, const struct key_update *update,
                              struct error *error);

#endif
