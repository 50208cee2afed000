# Fused multiply-adds are written out, so that results do not depend on the optimiser.
add_compile_options(${FASTSDE_WARNINGS} -ffp-contract=off -fno-math-errno)
if(FASTSDE_SANITIZE)
  add_compile_options(-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

# No OpenMP: threads.h borrows the runtime that torch has loaded.
find_package(Threads REQUIRED)
pybind11_add_module(_cpu NO_EXTRAS bindings.cpp engine.cpp threads.cpp work_space.cpp)
target_link_libraries(_cpu PRIVATE Threads::Threads)

function(add_kernel name vector_bytes)
  add_library(kernel_${name} OBJECT kernel.cpp)
  target_compile_definitions(kernel_${name} PRIVATE FASTSDE_ISA=${name} FASTSDE_VECTOR_BYTES=${vector_bytes})
  target_compile_options(kernel_${name} PRIVATE ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT FASTSDE_SANITIZE)
    # Interleaves the long chains of independent draws, which GCC leaves off on x86.
    target_compile_options(kernel_${name} PRIVATE -fschedule-insns -fsched-pressure)
  endif()
  target_link_libraries(_cpu PRIVATE kernel_${name})
endfunction()

add_kernel(baseline 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_kernel(avx2 32 -mavx2 -mfma)
  target_compile_definitions(_cpu PRIVATE FASTSDE_AVX2)
  # A sanitized build stays on this machine, and each instruction set adds to its time.
  set(wants_avx512 ON)
  if(FASTSDE_SANITIZE)
    include(CheckCXXSourceRuns)
    check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"avx512dq\"); }" RUNS_AVX512)
    set(wants_avx512 ${RUNS_AVX512})
  endif()
  if(wants_avx512)
    add_kernel(avx512 64 -mavx512f -mavx512dq -mfma)
    target_compile_definitions(_cpu PRIVATE FASTSDE_AVX512)
  endif()
endif()
