target_sources(recurd_kernels PRIVATE
  chunk.c cpu.c host.c huge_pages.c key_update.c launch.c leftovers.c pane.c reader.c recurrence.c
  ring.c rules.c slot.c strided.c
  runtime/event.c runtime/flag.c runtime/memory.c runtime/stream.c runtime/workers.c)

# One build of the inner loops for each instruction set; cpu.c chooses among them at run time.
function(add_sweep name)
  add_library(recurd_sweep_${name} OBJECT elementwise.c sweep.c)
  target_compile_options(recurd_sweep_${name} PRIVATE -O2 -ffp-contract=fast ${ARGN})
  target_sources(recurd_kernels PRIVATE $<TARGET_OBJECTS:recurd_sweep_${name}>)
endfunction()

add_sweep(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|amd64|AMD64)$")
  add_sweep(avx2 -DSWEEP_AVX2 -mavx2 -mfma)
  add_sweep(avx512 -DSWEEP_AVX512 -mavx512f -mfma)
endif()
