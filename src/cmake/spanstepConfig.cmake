# find_package(spanstep) gives spanstep::spanstep and spanstep::c.
# With COMPONENTS mpi it also gives spanstep::mpi and spanstep::mpi_c.
include(${CMAKE_CURRENT_LIST_DIR}/core.cmake)

if("mpi" IN_LIST spanstep_FIND_COMPONENTS AND EXISTS ${CMAKE_CURRENT_LIST_DIR}/mpi.cmake)
  enable_language(C)
  find_package(MPI QUIET COMPONENTS C)
  if(MPI_C_FOUND)
    include(${CMAKE_CURRENT_LIST_DIR}/mpi.cmake)
    set(spanstep_mpi_FOUND TRUE)
  endif()
endif()

foreach(spanstep_component ${spanstep_FIND_COMPONENTS})
  if(spanstep_FIND_REQUIRED_${spanstep_component} AND NOT spanstep_${spanstep_component}_FOUND)
    set(spanstep_FOUND FALSE)
    string(CONCAT spanstep_NOT_FOUND_MESSAGE "There is no component ${spanstep_component}. The only "
           "one is mpi, which needs MPI, and a spanstep built with -DSPANSTEP_MPI=ON.")
  endif()
endforeach()
