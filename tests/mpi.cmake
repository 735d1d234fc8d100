# The tests labelled mpi. The target mpi_tests builds all that they need.

set(mpirun ${PROJECT_SOURCE_DIR}/bench/local_mpirun)
function(spanstep_mpi_test name)
  add_test(NAME mpi/${name} COMMAND ${ARGN})
  set_tests_properties(mpi/${name} PROPERTIES LABELS mpi TIMEOUT 300 RUN_SERIAL ON ENVIRONMENT
                       "CC=${CMAKE_C_COMPILER};CXX=${CMAKE_CXX_COMPILER};OMP_WAIT_POLICY=passive")
endfunction()

spanstep_suite(mpi_sharded_test mpi/ranks.cpp)
target_link_libraries(mpi_sharded_test PRIVATE sharded_cases spanstep::mpi)
spanstep_mpi_test(sharded_test ${mpirun} 4 $<TARGET_FILE:mpi_sharded_test>)

spanstep_suite(mpi_setup_test mpi/setup_test.cpp)
target_link_libraries(mpi_setup_test PRIVATE spanstep::mpi)
spanstep_mpi_test(setup_test ${mpirun} 2 $<TARGET_FILE:mpi_setup_test>)
# Their flags differ from those of the precompiled header.
set_target_properties(mpi_sharded_test mpi_setup_test PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)

add_executable(example_data_parallel ${PROJECT_SOURCE_DIR}/docs/examples/data_parallel.c)
spanstep_own_target(example_data_parallel)
target_link_libraries(example_data_parallel PRIVATE spanstep::mpi_c)
spanstep_mpi_test(example ${mpirun} 3 $<TARGET_FILE:example_data_parallel>)

spanstep_mpi_test(packaging ${CMAKE_CURRENT_SOURCE_DIR}/packaging/check.sh mpi ${PROJECT_BINARY_DIR}
                  ${SPANSTEP_EIGEN_DIR})
add_custom_target(mpi_tests DEPENDS mpi_sharded_test mpi_setup_test example_data_parallel)

if(SPANSTEP_DEMO)
  spanstep_mpi_test(demo ${CMAKE_CURRENT_SOURCE_DIR}/mpi/check_demo.sh ${mpirun}
                    $<TARGET_FILE:spanstep_parallel>)
  add_dependencies(mpi_tests spanstep_parallel)
endif()
