/* The CUDA back end's objects, shared by its C half (the device) and its C++ half (the kernels). */
#ifndef KERNELS_CUDA_RUNTIME_GPU_H
#define KERNELS_CUDA_RUNTIME_GPU_H

#include <cuda.h>
#include <cuda_runtime_api.h>

#ifdef __cplusplus
extern "C" {
#endif

#include "kernels/backend.h"

/* Looked up through the runtime, so that a program still starts where there is no driver. */
struct gpu_driver {
    __typeof__(cuGetErrorString) *error_string;
    __typeof__(cuDeviceGet) *get_card;
    __typeof__(cuDeviceGetUuid) *get_uuid;
    __typeof__(cuDeviceGetAttribute) *get_attribute;
    __typeof__(cuDevicePrimaryCtxRetain) *retain_context;
    __typeof__(cuCtxPushCurrent) *push_context;
    __typeof__(cuCtxPopCurrent) *pop_context;
    __typeof__(cuMemGetAllocationGranularity) *granularity;
    __typeof__(cuMemAddressReserve) *reserve;
    __typeof__(cuMemAddressFree) *unreserve;
    __typeof__(cuMemCreate) *create;
    __typeof__(cuMemRelease) *release;
    __typeof__(cuMemMap) *map;
    __typeof__(cuMemUnmap) *unmap;
    __typeof__(cuMemSetAccess) *set_access;
    __typeof__(cuMemExportToShareableHandle) *export_handle;
    __typeof__(cuMemImportFromShareableHandle) *import_handle;
    __typeof__(cuStreamWriteValue32) *write_flag;
    __typeof__(cuStreamWaitValue32) *wait_for_flag;
    __typeof__(cuTensorMapEncodeTiled) *encode_tensor_map;
};

struct gpu_device {
    struct device base;
    int index;
    CUcontext context; /* the primary one */
    struct gpu_driver driver;
    size_t most_shared_bytes; /* that a block can be allowed */
    size_t l2_bytes;
    bool runs_hopper;       /* the card is a Hopper, and the build has code for it */
    bool overlaps_launches; /* a kernel may start while the one before it drains */
};

extern const struct backend gpu_backend;

/* Each turns a result into a status; `action` completes "cannot ...". */
recurd_status gpu_check(cudaError_t result, const char *action, struct error *error);
recurd_status gpu_check_driver(const struct gpu_device *gpu, CUresult result, const char *action,
                               struct error *error);

recurd_status gpu_poll(cudaEvent_t event, bool *done, struct error *error);

/* Waits for an event by polling, since the runtime's own wait has no time-out. */
recurd_status gpu_wait(cudaEvent_t event, int timeout_ms, struct error *error);

recurd_status gpu_arena_block_bytes(const struct gpu_device *gpu, size_t *bytes,
                                    struct error *error);
recurd_status gpu_arena_create(struct device *device, size_t reserved_bytes,
                               struct device_arena **created, struct error *error);
recurd_status gpu_arena_grow(struct device_arena *base, size_t backed_bytes, struct error *error);
recurd_status gpu_arena_export(struct device_arena *base, struct device_block *exported,
                               struct error *error);
recurd_status gpu_arena_import(struct device_arena *base, const struct device_block *imported,
                               struct error *error);
void gpu_arena_destroy(struct device_arena *base);

/* Loads every kernel now, so that no launch waits for that, and notes what the build can run. */
recurd_status gpu_load_kernels(struct gpu_device *gpu, struct error *error);

recurd_status gpu_plan(const struct device *device, const struct advance *advance,
                       struct advance_choice choice, struct advance_plan *plan,
                       struct error *error);
recurd_status gpu_launch(struct device_stream *stream, const struct advance *advance,
                         const struct advance_plan *plan, void *workspace, struct error *error);
recurd_status gpu_profile(struct device_stream *stream, const struct advance *advance,
                          const struct advance_plan *plan, void *workspace, int timeout_ms,
                          struct advance_profile *profile, struct error *error);
size_t gpu_ring_bytes(const struct op_shape *shape);
recurd_status gpu_fold(struct device_stream *stream, const struct advance *advance,
                       struct error *error);
recurd_status gpu_copy_strided(struct device_stream *stream, const struct strided_batch *batch,
                               struct error *error);
recurd_status gpu_update_keys(struct device_stream *stream, const struct key_update *update,
                              struct error *error);

#ifdef __cplusplus
}
#endif

#endif
