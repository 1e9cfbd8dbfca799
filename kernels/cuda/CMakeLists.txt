find_package(CUDAToolkit 12.5 REQUIRED)

set(hopper_sources chunk64/sm90/hopper.cu block16/sm90/additive.cu block16/sm90/channels.cu
                   block16/sm90/delta.cu block16/sm90/rank_two.cu)
add_library(recurd_cuda OBJECT
            block16/per_channel.cu block16/rank_two.cu block16/per_head.cu block16/blockwise.cu
            ${hopper_sources} context_parallel/correction.cu context_parallel/split.cu conv/conv.cu
            decode/decode.cu dispatch/plan.cu dispatch/stages.cu
            recurrent/channel_decode.cu recurrent/channel_steps.cu recurrent/deferred.cu
            recurrent/fold.cu recurrent/jobs.cu recurrent/key_update.cu recurrent/steps.cu
            runtime/arena.c runtime/device.c runtime/open.c runtime/status.c strided/strided.cu)
add_library(recurd_cuda_backward OBJECT
            backward/chunks.cu backward/correction.cu backward/exact.cu backward/launch.cu backward/prepare.cu
            backward/scan.cu backward/sm90/hopper.cu)
set_target_properties(recurd_cuda recurd_cuda_backward PROPERTIES
                      CUDA_ARCHITECTURES "${RECURD_GPU_CODE}"
                      CUDA_STANDARD 17
                      CUDA_VISIBILITY_PRESET hidden)
foreach(kernels recurd_cuda recurd_cuda_backward)
  target_compile_options(${kernels} PRIVATE
                         $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-fno-exceptions,-fno-threadsafe-statics>)
  target_link_libraries(${kernels} PRIVATE recurd_descriptors CUDA::cudart_static)
endforeach()
# The chunked kernels are left out: their roles share registers, and spill a little on rare paths.
set_source_files_properties(context_parallel/correction.cu decode/decode.cu recurrent/steps.cu PROPERTIES
                            COMPILE_OPTIONS -Xptxas=--warn-on-spills)

# A build for checks compiles every file for 8.0, and for 9.0a only those in an sm90 folder.
if(RECURD_HOPPER_CODE)
  file(GLOB_RECURSE sm90_sources */sm90/*.cu)
  set_property(SOURCE ${sm90_sources} APPEND PROPERTY
               COMPILE_OPTIONS --generate-code=arch=compute_90a,code=${RECURD_HOPPER_CODE})
  list(APPEND RECURD_GPU_CODE 90a)
endif()
set_source_files_properties(${hopper_sources} PROPERTIES COMPILE_DEFINITIONS
                            "RECURD_WITH_HOPPER=$<BOOL:$<FILTER:${RECURD_GPU_CODE},INCLUDE,^90a>>")

target_sources(recurd_kernels PRIVATE $<TARGET_OBJECTS:recurd_cuda>)
target_link_libraries(recurd_kernels PUBLIC CUDA::cudart_static)
