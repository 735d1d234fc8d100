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

# A host needs `header`, if it names one, and the libraries that follow. They may be in the conda
# environment that .ci/run makes for it. (ggml's own CMake config would ask for every back end's SDK.)
function(spanstep_host name source header)
  set(prefix ${PROJECT_SOURCE_DIR}/build/conda/${name})
  set(missing "")
  set(libraries "")
  if(header)
    find_path(SPANSTEP_${name}_DIR ${header} HINTS ${prefix}/include)
    if(NOT SPANSTEP_${name}_DIR)
      set(missing ${name})
    endif()
  endif()
  foreach(library ${ARGN})
    find_library(SPANSTEP_${library}_LIBRARY ${library} HINTS ${prefix}/lib)
    list(APPEND libraries ${SPANSTEP_${library}_LIBRARY})
    if(NOT SPANSTEP_${library}_LIBRARY)
      set(missing ${name})
    endif()
  endforeach()
  if(NOT ZLIB_FOUND OR NOT SPANSTEP_FASHION_MNIST)
    set(missing "dataset-fashion-mnist or zlib1g-dev")
  endif()
  if(NOT missing)
    add_executable(${name}_host ${PROJECT_SOURCE_DIR}/docs/examples/fashion/${source})
    spanstep_own_target(${name}_host)
    target_include_directories(${name}_host SYSTEM PRIVATE ${SPANSTEP_${name}_DIR})
    target_link_libraries(${name}_host PRIVATE spanstep z ${libraries})
    # A conda library may need the newer C++ runtime that lies beside it.
    target_link_options(${name}_host PRIVATE LINKER:--allow-shlib-undefined)
  endif()
  spanstep_optional_test(hosts/${name} "${missing}" ${name}_host 200)
endfunction()

# A test of an adapter, which is built as its host is.
function(spanstep_adapter_test name host)
  if(TARGET ${host}_host)
    add_executable(${name} packaging/${name}.cpp)
    spanstep_own_target(${name})
    target_compile_options(${name} PRIVATE -O0)
    target_include_directories(${name} SYSTEM PRIVATE ${SPANSTEP_${host}_DIR})
    foreach(property LINK_LIBRARIES LINK_OPTIONS)
      get_target_property(value ${host}_host ${property})
      set_target_properties(${name} PROPERTIES ${property} "${value}")
    endforeach()
    spanstep_optional_test(hosts/${name} "" ${name})
  endif()
endfunction()

spanstep_host(plain plain.c "")
spanstep_host(ggml ggml_host.cpp ggml.h ggml ggml-base)
spanstep_adapter_test(ggml_graphs ggml)
spanstep_host(mlpack mlpack_host.cpp mlpack/core.hpp armadillo)
spanstep_adapter_test(ensmallen_steps mlpack)

foreach(way find_package pkg_config own_eigen add_subdirectory dependencies fetch_content)
  spanstep_optional_test(packaging/${way} "" ${CMAKE_CURRENT_SOURCE_DIR}/packaging/check.sh ${way}
                         ${PROJECT_BINARY_DIR} ${SPANSTEP_EIGEN_DIR})
endforeach()
# It builds most of the library, so it starts first.
set_tests_properties(packaging/fetch_content PROPERTIES COST 100)

add_executable(eigen_views packaging/eigen_views.cpp)
spanstep_own_target(eigen_views)
target_compile_options(eigen_views PRIVATE -O0)
target_include_directories(eigen_views PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_include_directories(eigen_views SYSTEM PRIVATE ${SPANSTEP_EIGEN_DIR})
spanstep_optional_test(packaging/eigen_views "" eigen_views)

# Gives clang-tidy their compile commands.
add_library(spanstep_consumers OBJECT EXCLUDE_FROM_ALL packaging/consumer.c packaging/eigen_host.cpp)
spanstep_own_target(spanstep_consumers)
target_include_directories(spanstep_consumers SYSTEM PRIVATE ${SPANSTEP_EIGEN_DIR})
target_link_libraries(spanstep_consumers PRIVATE spanstep)
