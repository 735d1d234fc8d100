# Programs that stand for users' projects: the three Fashion-MNIST hosts, and each way to link.

# Without `missing`, adds a test that runs `ARGN`. With it, one that ctest lists as skipped.
function(spanstep_optional_test name missing)
  if(missing)
    message(NOTICE "Skipping ${name}: ${missing} is not installed.")
    add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "Skipped: no ${missing}")
    set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
  else()
    add_test(NAME ${name} COMMAND ${ARGN})
  endif()
  string(REGEX MATCH "^[a-z]+" label ${name})
  set_tests_properties(${name} PROPERTIES LABELS ${label} TIMEOUT 900 ENVIRONMENT
                       "CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER};OMP_WAIT_POLICY=passive")
endfunction()

find_package(ZLIB QUIET)
find_path(SPANSTEP_FASHION_MNIST t10k-images-idx3-ubyte.gz
          PATHS ENV FASHION_MNIST /usr/share/datasets/fashion-mnist)

# The rest of the arguments are libraries.
function(spanstep_host name source missing)
  if(NOT ZLIB_FOUND OR NOT SPANSTEP_FASHION_MNIST)
    set(missing "dataset-fashion-mnist or zlib1g-dev")
  endif()
  if(NOT missing)
    add_executable(${name}_host ${PROJECT_SOURCE_DIR}/docs/examples/fashion/${source})
    spanstep_own_target(${name}_host)
    target_link_libraries(${name}_host PRIVATE ZLIB::ZLIB ${ARGN})
  endif()
  spanstep_optional_test(hosts/${name} "${missing}" ${name}_host 200)
endfunction()

spanstep_host(plain plain.c "" spanstep::c)

# A conda environment brings its own C++ and OpenMP runtimes, which its ggml needs.
set(environment ${PROJECT_SOURCE_DIR}/build/conda/ggml)
set(CMAKE_PREFIX_PATH_BEFORE ${CMAKE_PREFIX_PATH})
list(APPEND CMAKE_PREFIX_PATH ${environment})
find_package(ggml CONFIG QUIET)
set(CMAKE_PREFIX_PATH ${CMAKE_PREFIX_PATH_BEFORE})
if(ggml_FOUND)
  spanstep_host(ggml ggml_host.cpp "" spanstep ggml::ggml)
else()
  spanstep_host(ggml ggml_host.cpp "ggml (conda-forge: llama.cpp)")
endif()

find_path(SPANSTEP_MLPACK_DIR mlpack/core.hpp)
find_package(Armadillo QUIET)
if(SPANSTEP_MLPACK_DIR AND ARMADILLO_FOUND)
  spanstep_host(mlpack mlpack_host.cpp "" spanstep ${ARMADILLO_LIBRARIES})
else()
  spanstep_host(mlpack mlpack_host.cpp libmlpack-dev)
endif()

foreach(way find_package pkg_config own_eigen add_subdirectory fetch_content)
  spanstep_optional_test(packaging/${way} "" ${CMAKE_CURRENT_SOURCE_DIR}/packaging/check.sh ${way}
                         ${PROJECT_BINARY_DIR} ${SPANSTEP_EIGEN_DIR})
endforeach()

# Gives clang-tidy their compile commands.
add_library(spanstep_consumers OBJECT EXCLUDE_FROM_ALL packaging/consumer.c packaging/eigen_host.cpp)
spanstep_own_target(spanstep_consumers)
target_include_directories(spanstep_consumers SYSTEM PRIVATE ${SPANSTEP_EIGEN_DIR})
target_link_libraries(spanstep_consumers PRIVATE spanstep)
