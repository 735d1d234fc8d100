# The optional component: the sharded optimizer's transport on MPI.

add_library(spanstep_mpi mpi/transport.cpp)
spanstep_public_library(spanstep_mpi mpi mpi_c)
# Once installed, spanstepConfig.cmake adds MPI for the language that the host has.
target_link_libraries(spanstep_mpi PUBLIC spanstep $<BUILD_INTERFACE:MPI::MPI_C>)
target_link_libraries(spanstep_mpi_c INTERFACE spanstep_c $<BUILD_INTERFACE:MPI::MPI_C>)
# Otherwise <mpi.h> brings the C++ bindings that MPI 3 removed, and wants their library.
set(c_bindings OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
target_compile_definitions(spanstep_mpi PUBLIC ${c_bindings})
target_compile_definitions(spanstep_mpi_c INTERFACE ${c_bindings})

if(NOT SPANSTEP_INSTALL)
  return()
endif()

install(TARGETS spanstep_mpi spanstep_mpi_c EXPORT spanstep_mpi)
install(EXPORT spanstep_mpi NAMESPACE spanstep:: FILE mpi.cmake DESTINATION ${config_dir})
file(CONFIGURE OUTPUT spanstep-mpi.pc @ONLY CONTENT [[
Name: spanstep-mpi
Description: spanstep's sharded optimizer on MPI; compile with mpicc or mpicxx
Version: @PROJECT_VERSION@
Requires: spanstep = @PROJECT_VERSION@
Libs: -L${pcfiledir}/.. -lspanstep_mpi
]])
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/spanstep-mpi.pc
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
