# Eigen, Highway and nlohmann/json are used as headers only, and do not show in the interface.

# Sets `variable` to the directory that holds `header`, or stops and names what to install.
function(spanstep_find_header variable header package)
  find_path(${variable} ${header} PATH_SUFFIXES eigen3)
  if(NOT ${variable})
    message(FATAL_ERROR "spanstep needs <${header}>. Install it (Debian and Ubuntu: ${package}), "
                        "add its prefix to CMAKE_PREFIX_PATH, or set ${variable}.")
  endif()
endfunction()

# Stops unless the three macros in `file` that match `pattern` spell at least version `least`.
function(spanstep_check_version name file pattern least)
  file(STRINGS ${file} lines REGEX "#define ${pattern} +[0-9]+")
  list(TRANSFORM lines REPLACE ".* ([0-9]+).*" "\\1")
  list(JOIN lines "." found)
  if(found AND found VERSION_LESS least)
    message(FATAL_ERROR "spanstep needs ${name} ${least} or later, but ${file} is from ${found}.")
  endif()
endfunction()

spanstep_find_header(SPANSTEP_EIGEN_DIR Eigen/Core libeigen3-dev)
spanstep_find_header(SPANSTEP_HIGHWAY_DIR hwy/highway.h libhwy-dev)
spanstep_find_header(SPANSTEP_JSON_DIR nlohmann/json.hpp nlohmann-json3-dev)

# Later versions keep their numbers in other files, and are recent enough.
spanstep_check_version(Eigen ${SPANSTEP_EIGEN_DIR}/Eigen/src/Core/util/Macros.h
                       "EIGEN_(WORLD|MAJOR|MINOR)_VERSION" 3.4.0)
spanstep_check_version(Highway ${SPANSTEP_HIGHWAY_DIR}/hwy/highway.h "HWY_(MAJOR|MINOR|PATCH)" 1.0.3)

if(SPANSTEP_MPI)
  find_package(MPI COMPONENTS C)
  if(NOT MPI_C_FOUND)
    message(FATAL_ERROR "SPANSTEP_MPI needs MPI. Install it (Debian and Ubuntu: libopenmpi-dev).")
  endif()
endif()

if(SPANSTEP_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
  if(NOT OpenMP_CXX_FOUND)
    message(FATAL_ERROR "spanstep did not find OpenMP. Install it (for clang: libomp-dev), or "
                        "build without by -DSPANSTEP_OPENMP=OFF.")
  endif()
endif()
