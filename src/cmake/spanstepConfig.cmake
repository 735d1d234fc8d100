# find_package(spanstep) gives spanstep::spanstep and spanstep::c.
# With COMPONENTS mpi it also gives spanstep::mpi and spanstep::mpi_c.
include(${CMAKE_CURRENT_LIST_DIR}/core.cmake)

if("mpi" IN_LIST spanstep_FIND_COMPONENTS AND EXISTS ${CMAKE_CURRENT_LIST_DIR}/mpi.cmake)
  set(spanstep_language CXX)
  if(CMAKE_C_COMPILER_LOADED)
    set(spanstep_language C)
  endif()
  find_package(MPI QUIET COMPONENTS ${spanstep_language})
  set(spanstep_mpi_FOUND ${MPI_${spanstep_language}_FOUND})
  if(spanstep_mpi_FOUND AND NOT TARGET spanstep::mpi)
    include(${CMAKE_CURRENT_LIST_DIR}/mpi.cmake)
    set_property(TARGET spanstep::mpi spanstep::mpi_c APPEND PROPERTY INTERFACE_LINK_LIBRARIES
                 MPI::MPI_${spanstep_language})
  endif()
endif()

foreach(spanstep_component ${spanstep_FIND_COMPONENTS})
  if(spanstep_FIND_REQUIRED_${spanstep_component} AND NOT spanstep_${spanstep_component}_FOUND)
    set(spanstep_FOUND FALSE)
    string(CONCAT spanstep_NOT_FOUND_MESSAGE "There is no component ${spanstep_component}. The only "
           "one is mpi, which needs MPI, and a spanstep built with -DSPANSTEP_MPI=ON.")
  endif()
endforeach()
