target_sources(recurd_kernels PRIVATE
  chunk.c cpu.c event.c flag.c host.c launch.c memory.c recurrence.c stream.c workers.c)

# One build of the inner loop for each instruction set; cpu.c chooses among them at run time.
function(add_sweep name)
  add_library(recurd_sweep_${name} OBJECT sweep.c)
  target_compile_options(recurd_sweep_${name} PRIVATE -O2 -ffp-contract=fast ${ARGN})
  target_sources(recurd_kernels PRIVATE $<TARGET_OBJECTS:recurd_sweep_${name}>)
endfunction()

add_sweep(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_sweep(avx2 -DSWEEP_AVX2 -mavx2 -mfma)
  add_sweep(avx512 -DSWEEP_AVX512 -mavx512f -mfma)
endif()
