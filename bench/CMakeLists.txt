add_library(spanstep_bench_common STATIC common/chart.cpp common/files.cpp common/flags.cpp)
spanstep_own_target(spanstep_bench_common)
target_include_directories(spanstep_bench_common PUBLIC .)

if(SPANSTEP_DEMO)
  # The model is not what is measured, so it may use this very CPU. The library stays portable.
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-march=native SPANSTEP_HAS_NATIVE)
  add_library(spanstep_demo_model STATIC demo/contenders.cpp demo/corpus.cpp demo/model.cpp
              demo/training.cpp)
  spanstep_own_target(spanstep_demo_model)
  target_include_directories(spanstep_demo_model SYSTEM PUBLIC ${SPANSTEP_EIGEN_DIR})
  target_compile_definitions(spanstep_demo_model PUBLIC EIGEN_DONT_PARALLELIZE EIGEN_NO_DEBUG
                             SPANSTEP_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_compile_options(spanstep_demo_model PUBLIC $<$<BOOL:${SPANSTEP_HAS_NATIVE}>:-march=native>
                         $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries(spanstep_demo_model PUBLIC spanstep spanstep_bench_common OpenMP::OpenMP_CXX)

  add_executable(spanstep_demo demo/compression.cpp demo/main.cpp)
  spanstep_own_target(spanstep_demo)
  target_link_libraries(spanstep_demo PRIVATE spanstep_demo_model)

  add_executable(spanstep_study demo/journal.cpp demo/study.cpp)
  spanstep_own_target(spanstep_study)
  target_link_libraries(spanstep_study PRIVATE spanstep_demo_model)

  if(SPANSTEP_MPI)
    add_executable(spanstep_parallel demo/parallel.cpp)
    spanstep_own_target(spanstep_parallel)
    target_link_libraries(spanstep_parallel PRIVATE spanstep_demo_model spanstep::mpi)
  endif()
endif()

if(SPANSTEP_BENCHMARKS)
  find_package(benchmark REQUIRED)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  add_executable(spanstep_micro micro/harness.cpp micro/kv_cache.cpp micro/optimizers.cpp
                 micro/quantizer.cpp micro/registry.cpp micro/sizing.cpp)
  spanstep_internal_target(spanstep_micro)
  spanstep_add_kernels(spanstep_micro micro/probes.cpp)
  target_link_libraries(spanstep_micro PRIVATE spanstep spanstep_bench_common benchmark::benchmark
                        OpenMP::OpenMP_CXX)
endif()
