# A library that takes the place of the CUDA runtime, and interprets the kernels' PTX on the CPU.
if(NOT RECURD_WITH_CUDA OR NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  message(FATAL_ERROR "RECURD_EMULATOR needs nvcc and an x86-64 machine")
endif()

add_library(recurd_emulator SHARED
            allocations.c arithmetic.c block.c card.c collectives.c decode.c mbarriers.c memory.c
            parse.c races.c streams.c tensor_copies.c tokens.c wgmma.c)
set_target_properties(recurd_emulator PROPERTIES C_VISIBILITY_PRESET default)
target_compile_options(recurd_emulator PRIVATE -O3 -march=x86-64-v3 -fno-strict-aliasing -fwrapv
                       -fno-math-errno -fno-trapping-math -fno-semantic-interposition)
target_link_options(recurd_emulator PRIVATE LINKER:-Bsymbolic)
target_link_libraries(recurd_emulator PRIVATE Threads::Threads m)
recurd_add_test(test_emulator SOURCES test_emulator.c LIBRARIES recurd_emulator)

add_test(NAME test_hopper COMMAND test_kernels)
set_tests_properties(test_hopper PROPERTIES TIMEOUT 1800 ENVIRONMENT
                     "RECURD_EMULATOR_CARD=hopper;RECURD_EMULATOR_RACES=1;RECURD_TEST_BRIEF=1;RECURD_TEST_KERNELS=hopper*")

# FindCUDAToolkit leaves a target alone if it exists already.
add_library(CUDA::cudart_static INTERFACE IMPORTED GLOBAL)
target_link_libraries(CUDA::cudart_static INTERFACE recurd_emulator)
set(CMAKE_CUDA_RUNTIME_LIBRARY None PARENT_SCOPE)
find_package(CUDAToolkit REQUIRED)
target_include_directories(recurd_emulator SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})

# Where CUDAFLAGS asks for plain PTX already, nvcc's command lines stay the same as in a build for a
# GPU, and ccache serves both builds from one compile.
if(NOT CMAKE_CUDA_FLAGS MATCHES "--no-compress")
  set(CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS} --no-compress -lineinfo" PARENT_SCOPE)
endif()
