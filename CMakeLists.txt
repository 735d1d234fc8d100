cmake_minimum_required(VERSION 3.21)

file(STRINGS include/spanstep/version.h version_line REGEX "define SPANSTEP_VERSION \"")
string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_line}")
project(spanstep VERSION ${version} LANGUAGES C CXX
        DESCRIPTION "Modern optimizers and a lookup-table quantizer for the CPU")

if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(FATAL_ERROR "spanstep builds with GCC or Clang, not ${CMAKE_CXX_COMPILER_ID}.")
endif()

option(SPANSTEP_OPENMP "Take threads from OpenMP if the compiler has it" ON)
option(SPANSTEP_MPI "Also build spanstep::mpi, the sharded optimizer on MPI" OFF)
set(SPANSTEP_LLAMA_SOURCE "" CACHE PATH "llama.cpp's sources, to also build the plugin for it")
option(SPANSTEP_TESTS "Build the tests" OFF)
option(SPANSTEP_HOST_TESTS "With the tests, also test packaging and example hosts" OFF)
option(SPANSTEP_JOIN_SUITES "With the tests, build one program per folder, which is faster" OFF)
option(SPANSTEP_FUZZERS "With the tests, also build the libFuzzer targets" OFF)
option(SPANSTEP_DEMO "Build the training demo" OFF)
option(SPANSTEP_BENCHMARKS "Build the microbenchmarks" OFF)
option(SPANSTEP_UNITY "Compile each folder of the library as one unit, which is faster" ON)
option(SPANSTEP_WERROR "Treat warnings as errors" OFF)
option(SPANSTEP_INSTALL "Add install rules" ${PROJECT_IS_TOP_LEVEL})

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
endif()

include(src/cmake/dependencies.cmake)
include(src/cmake/targets.cmake)
add_subdirectory(src)

if(SPANSTEP_DEMO OR SPANSTEP_BENCHMARKS OR SPANSTEP_TESTS)
  add_subdirectory(bench)
endif()
if(SPANSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
