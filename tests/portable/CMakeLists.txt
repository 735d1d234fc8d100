# A host for a system whose programs cannot run here: it links all of the library from C and C++.
cmake_minimum_required(VERSION 3.21)
project(portable LANGUAGES C CXX)

add_subdirectory(../.. spanstep)
add_executable(consumer ../packaging/consumer.c)
target_link_libraries(consumer PRIVATE spanstep::c)
foreach(example whole_run kv_cache)
  add_executable(${example} ../../docs/examples/${example}.cpp)
  target_link_libraries(${example} PRIVATE spanstep::spanstep)
endforeach()
