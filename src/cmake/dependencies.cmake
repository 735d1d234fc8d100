# Eigen, Highway and nlohmann/json are used as headers only, and do not show in the interface.

option(SPANSTEP_FETCH "Download a dependency that is neither a target nor installed" ON)

# A function keeps the policies that stood where it was defined.
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

# Sets `variable` to where `header` is: the include folders of the host's `target`, an installed
# package, or a pinned release, of which only the headers are used.
function(spanstep_dependency variable)
  cmake_parse_arguments(PARSE_ARGV 1 the "" "NAME;HEADER;DEBIAN;URL;SHA256;FOLDER" TARGET)
  foreach(target ${the_TARGET})
    if(NOT ${variable} AND TARGET ${target})
      set(${variable} "$<TARGET_PROPERTY:${target},INTERFACE_INCLUDE_DIRECTORIES>" PARENT_SCOPE)
      return()
    endif()
  endforeach()
  find_path(${variable} ${the_HEADER} PATH_SUFFIXES eigen3)
  if(${variable})
    return()
  elseif(NOT SPANSTEP_FETCH)
    message(FATAL_ERROR "spanstep needs <${the_HEADER}>. Install it (Debian and Ubuntu: ${the_DEBIAN}), "
                        "add its prefix to CMAKE_PREFIX_PATH, set ${variable}, or allow SPANSTEP_FETCH.")
  endif()
  message(STATUS "spanstep did not find <${the_HEADER}>, and takes it from ${the_URL}")
  include(FetchContent)
  # Under a name of our own, so that a host's later copy still gets its targets.
  FetchContent_Declare(spanstep_${the_NAME} URL ${the_URL} URL_HASH SHA256=${the_SHA256}
                       SOURCE_SUBDIR headers-only)
  FetchContent_MakeAvailable(spanstep_${the_NAME})
  set(${variable} ${spanstep_${the_NAME}_SOURCE_DIR}/${the_FOLDER} PARENT_SCOPE)
endfunction()

# Stops unless the three macros in `file` that match `pattern` spell at least version `least`.
function(spanstep_check_version name file pattern least)
  if(NOT EXISTS ${file})
    return() # A target of the host's, whose folders are not known yet.
  endif()
  file(STRINGS ${file} lines REGEX "#define ${pattern} +[0-9]+")
  list(TRANSFORM lines REPLACE ".* ([0-9]+).*" "\\1")
  list(JOIN lines "." found)
  if(found AND found VERSION_LESS least)
    message(FATAL_ERROR "spanstep needs ${name} ${least} or later, but ${file} is from ${found}.")
  endif()
endfunction()

spanstep_dependency(SPANSTEP_EIGEN_DIR NAME eigen TARGET Eigen3::Eigen HEADER Eigen/Core
                    DEBIAN libeigen3-dev
                    URL https://gitlab.com/libeigen/eigen/-/archive/3.4.0/eigen-3.4.0.tar.gz
                    SHA256 8586084f71f9bde545ee7fa6d00288b264a2b7ac3607b974e54d13e7162c1c72)
spanstep_dependency(SPANSTEP_HIGHWAY_DIR NAME highway TARGET hwy::hwy hwy HEADER hwy/highway.h
                    DEBIAN libhwy-dev
                    URL https://github.com/google/highway/archive/refs/tags/1.0.3.tar.gz
                    SHA256 566fc77315878473d9a6bd815f7de78c73734acdcb745c3dde8579560ac5440e)
spanstep_dependency(SPANSTEP_JSON_DIR NAME json TARGET nlohmann_json::nlohmann_json
                    HEADER nlohmann/json.hpp DEBIAN nlohmann-json3-dev FOLDER include
                    URL https://github.com/nlohmann/json/archive/refs/tags/v3.11.2.tar.gz
                    SHA256 d69f9deb6a75e2580465c6c4c5111b89c4dc2fa94e3a85fcd2ffcd9a143d9273)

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
  find_package(OpenMP QUIET COMPONENTS CXX)
  set(SPANSTEP_OPENMP ${OpenMP_CXX_FOUND})
endif()
if(SPANSTEP_OPENMP)
  message(STATUS "spanstep takes its threads from OpenMP")
else()
  find_package(Threads REQUIRED)
  message(STATUS "spanstep has no OpenMP, and uses its own pool of threads")
endif()
