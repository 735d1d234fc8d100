if(BUILD_SHARED_LIBS)
  message(FATAL_ERROR "The tests look inside the library, so they need the static one.")
endif()

find_package(Catch2 REQUIRED)
if(Catch2_VERSION VERSION_LESS 2.13)
  message(FATAL_ERROR "The tests need Catch2 2.13 or later, not ${Catch2_VERSION}.")
endif()
find_package(Threads REQUIRED)

# These run twice: with threads as the ranks, and on MPI.
set(sharded shard/checkpoints_test.cpp shard/failures_test.cpp shard/steps_test.cpp)

file(GLOB suites CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp)
list(REMOVE_ITEM suites ${sharded} mpi/setup_test.cpp)
if(NOT SPANSTEP_DEMO)
  list(FILTER suites EXCLUDE REGEX "^demo/")
endif()
list(TRANSFORM suites REPLACE "\\.cpp$" "")

add_library(spanstep_test_support OBJECT support/allocations.cpp support/exact.cpp
            support/golden.cpp support/gradients.cpp support/main.cpp support/tensor.cpp
            support/trial.cpp)
spanstep_internal_target(spanstep_test_support)
target_include_directories(spanstep_test_support PUBLIC .)
target_include_directories(spanstep_test_support SYSTEM PUBLIC ${SPANSTEP_EIGEN_DIR}
                           ${SPANSTEP_JSON_DIR})
target_compile_definitions(spanstep_test_support PUBLIC SPANSTEP_OPENMP=$<BOOL:${SPANSTEP_OPENMP}>
                           SPANSTEP_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data")
target_link_libraries(spanstep_test_support PUBLIC spanstep spanstep_bench_common Catch2::Catch2
                      Threads::Threads)
target_link_options(spanstep_test_support PUBLIC LINKER:--wrap=malloc,--wrap=calloc)

# The loops that need speed are in the library and in support/; the rest builds faster unoptimized.
set_source_files_properties(support/golden.cpp support/main.cpp PROPERTIES COMPILE_OPTIONS -O0)
# The models in double call nothing of the library, and are many times slower when instrumented.
set_source_files_properties(support/exact.cpp PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")

function(spanstep_test_code target)
  spanstep_internal_target(${target})
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE spanstep_test_support)
  # Objects and programs would otherwise get different flags, and could not share the header.
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE OFF)
  if(target STREQUAL test_header)
    target_precompile_headers(${target} PRIVATE support/catch.h)
  else()
    target_precompile_headers(${target} REUSE_FROM test_header)
  endif()
endfunction()

function(spanstep_suite name source)
  add_executable(${name} ${source})
  spanstep_test_code(${name})
endfunction()

file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(test_header OBJECT ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
spanstep_test_code(test_header)

add_library(sharded_cases OBJECT ${sharded})
spanstep_test_code(sharded_cases)

# Suites spend their compile time on the same templates, so ctest runs those of a large folder from
# one program, FOLDER_suites. A suite's own program is then built only when it is asked for.
if(SPANSTEP_JOIN_SUITES)
  foreach(folder c_api checkpoint engine exec kv lut optimizer rules)
    file(GLOB members ${folder}/*_test.cpp)
    spanstep_suite(${folder}_suites "${members}")
    set_target_properties(${folder}_suites PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endforeach()
endif()

foreach(suite ${suites})
  string(REPLACE "/" "_" name ${suite})
  cmake_path(GET suite PARENT_PATH folder)
  cmake_path(GET suite FILENAME file)
  spanstep_suite(${name} ${suite}.cpp)
  set(cases "")
  if(CMAKE_CXX_FLAGS MATCHES "sanitize=thread" AND suite STREQUAL engine/properties_test)
    set(cases "[threads]") # The rest run on one thread there, and slowly.
  endif()
  if(TARGET ${folder}_suites)
    set_target_properties(${name} PROPERTIES EXCLUDE_FROM_ALL ON)
    # The cases of that file which are not hidden.
    add_test(NAME ${suite} COMMAND ${folder}_suites --filenames-as-tags "[#${file}]${cases}~[.]")
  else()
    add_test(NAME ${suite} COMMAND ${name} ${cases})
  endif()
  set(labels ${folder})
  if(suite MATCHES golden)
    list(APPEND labels golden)
  endif()
  # Tests run side by side with more threads than cores, where spinning only wastes time.
  set_tests_properties(${suite} PROPERTIES LABELS "${labels}" TIMEOUT 900
                       ENVIRONMENT OMP_WAIT_POLICY=passive FAIL_REGULAR_EXPRESSION "No tests ran")
endforeach()

target_link_libraries(shard_threads_test PRIVATE sharded_cases)
target_link_libraries(llama_stream_test PRIVATE spanstep_llama)

foreach(example custom_rule eigen_fit first_steps kv_cache quantize whole_run)
  add_executable(example_${example} ${PROJECT_SOURCE_DIR}/docs/examples/${example}.cpp)
  spanstep_own_target(example_${example})
  target_compile_options(example_${example} PRIVATE -O0)
  target_include_directories(example_${example} SYSTEM PRIVATE ${SPANSTEP_EIGEN_DIR})
  target_link_libraries(example_${example} PRIVATE spanstep)
  add_test(NAME examples/${example} COMMAND example_${example})
  set_tests_properties(examples/${example} PROPERTIES LABELS examples)
endforeach()

if(NOT CMAKE_CXX_FLAGS MATCHES "sanitize")
  add_test(NAME simd/symbols
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/simd/check_symbols.sh ${CMAKE_NM}
                   $<TARGET_FILE:spanstep> $<TARGET_FILE:example_first_steps>
                   $<TARGET_FILE:example_quantize>)
  set_tests_properties(simd/symbols PROPERTIES LABELS simd)
endif()

add_test(NAME c_api/functions COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/c_api/check_functions.sh
                                      ${CMAKE_NM} $<TARGET_FILE:spanstep>)
set_tests_properties(c_api/functions PROPERTIES LABELS c_api)

if(SPANSTEP_DEMO)
  add_test(NAME demo/run COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/demo/check_run.sh
                                 $<TARGET_FILE:spanstep_demo> $<TARGET_FILE:spanstep_study>)
  set_tests_properties(demo/run PROPERTIES LABELS demo)
endif()

# Without SPANSTEP_FUZZERS these are not built, but clang-tidy needs their compile commands.
# A target's seeds are the files of data/ that match the pattern.
function(spanstep_fuzzer name pattern)
  add_executable(${name}_fuzzer EXCLUDE_FROM_ALL fuzz/${name}_fuzzer.cpp support/tensor.cpp
                 support/trial.cpp)
  spanstep_internal_target(${name}_fuzzer)
  target_include_directories(${name}_fuzzer PRIVATE .)
  target_link_libraries(${name}_fuzzer PRIVATE spanstep)
  if(SPANSTEP_FUZZERS)
    set_target_properties(${name}_fuzzer PROPERTIES EXCLUDE_FROM_ALL OFF)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
    file(GLOB seeds data/${pattern})
    file(COPY ${seeds} DESTINATION corpus/${name})
    add_test(NAME fuzz/${name} COMMAND ${name}_fuzzer -runs=3000 -seed=1 corpus/${name})
    set_tests_properties(fuzz/${name} PROPERTIES LABELS fuzz)
  endif()
endfunction()

if(SPANSTEP_FUZZERS)
  target_compile_options(spanstep PRIVATE -fsanitize=fuzzer-no-link
                         -fno-sanitize-coverage=stack-depth)
endif()
spanstep_fuzzer(checkpoint "*_[vs]*.safetensors")
spanstep_fuzzer(kv "kv_*.bin")
spanstep_fuzzer(page "page_*.bin")
spanstep_fuzzer(options "option_seeds/*")

if(SPANSTEP_MPI)
  include(mpi.cmake)
endif()
if(SPANSTEP_HOST_TESTS)
  include(hosts.cmake)
endif()
