add_library(recurd_kernels STATIC advance.c choice.c device.c no_gpu.c strided.c)
target_link_libraries(recurd_kernels PUBLIC recurd_descriptors Threads::Threads m)

add_subdirectory(cpu)
if(RECURD_WITH_CUDA)
  target_compile_definitions(recurd_kernels PRIVATE RECURD_WITH_CUDA)
  add_subdirectory(cuda)
endif()
