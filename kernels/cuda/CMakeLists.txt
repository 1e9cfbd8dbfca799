find_package(CUDAToolkit 12.5 REQUIRED)

add_library(recurd_cuda OBJECT
            runtime/arena.c runtime/device.c runtime/open.c
            block16/blockwise.cu block16/per_channel.cu block16/per_head.cu block16/rank_two.cu
            context_parallel/correction.cu recurrent/deferred.cu conv/conv.cu chunk64/sm90/hopper.cu recurrent/key_update.cu dispatch/plan.cu chunk64/sm80/portable.cu recurrent/jobs.cu
            recurrent/steps.cu context_parallel/split.cu dispatch/stages.cu)
set_target_properties(recurd_cuda PROPERTIES
                      CUDA_ARCHITECTURES "${RECURD_GPU_CODE}"
                      CUDA_STANDARD 17
                      CUDA_VISIBILITY_PRESET hidden)
target_compile_definitions(recurd_cuda PRIVATE
                           RECURD_WITH_HOPPER=$<BOOL:$<FILTER:${RECURD_GPU_CODE},INCLUDE,^90a>>)
target_compile_options(recurd_cuda PRIVATE
                       $<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-fno-exceptions,-fno-threadsafe-statics>)
# The portable kernel does spill a little, by choice: it gains more from a further resident block.
# So does the blockwise one, which shares its registers between two roles.
set_source_files_properties(context_parallel/correction.cu recurrent/deferred.cu chunk64/sm90/hopper.cu recurrent/steps.cu PROPERTIES
                            COMPILE_OPTIONS -Xptxas=--warn-on-spills)
target_link_libraries(recurd_cuda PRIVATE recurd_descriptors CUDA::cudart_static)

target_sources(recurd_kernels PRIVATE $<TARGET_OBJECTS:recurd_cuda>)
target_link_libraries(recurd_kernels PUBLIC CUDA::cudart_static)
