# The Python package. pip configures this folder, which builds the library as a subproject.
cmake_minimum_required(VERSION 3.21)
project(spanstep_python LANGUAGES C CXX)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/library) # An sdist.
  set(library ${CMAKE_CURRENT_SOURCE_DIR}/library)
else()
  set(library ${CMAKE_CURRENT_SOURCE_DIR}/../..)
endif()
if(spanstep_ROOT) # Where the static library of this same checkout is installed already.
  find_package(spanstep CONFIG REQUIRED)
else()
  add_subdirectory(${library} library EXCLUDE_FROM_ALL)
endif()

nanobind_add_module(_core NB_SUPPRESS_WARNINGS core.cpp optimizer.cpp quantizer.cpp tables.cpp
                    xla_step.cpp)
target_include_directories(_core PRIVATE ${library}/src)
target_link_libraries(_core PRIVATE spanstep::spanstep)

# The stubs of the rules and recipes come from the library's tables, as their classes do.
add_custom_command(TARGET _core POST_BUILD VERBATIM
                   COMMAND Python::Interpreter ${CMAKE_CURRENT_SOURCE_DIR}/write_stubs.py
                           $<TARGET_FILE_DIR:_core> ${CMAKE_CURRENT_BINARY_DIR})
install(TARGETS _core DESTINATION spanstep)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/rules.pyi ${CMAKE_CURRENT_BINARY_DIR}/recipes.pyi
        DESTINATION spanstep)
