# Every source of these folders is built, so a new rule needs no entry here. Those whose names end
# in _kernel or _kernels are compiled once per instruction set.
set(sources "")
set(kernels "")
foreach(folder base exec simd linalg engine rules checkpoint shard optimizer lut kv c_api)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${folder}/*.cpp)
  foreach(file ${files})
    if(file MATCHES "_kernels?\\.cpp$")
      list(APPEND kernels ${file})
      set_source_files_properties(${file} PROPERTIES UNITY_GROUP ${folder}_kernels)
    else()
      list(APPEND sources ${file})
      set_source_files_properties(${file} PROPERTIES UNITY_GROUP ${folder})
    endif()
  endforeach()
endforeach()
# A C program that uses one half of the library must not link the other.
set_source_files_properties(c_api/kv.cpp c_api/lut.cpp PROPERTIES UNITY_GROUP c_api_quantizer)
set_source_files_properties(c_api/boundary.cpp PROPERTIES UNITY_GROUP c_api_boundary)
# It must see only the declaration of what each rule instantiates.
set_source_files_properties(rules/list.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_library(spanstep ${sources})
set_target_properties(spanstep PROPERTIES UNITY_BUILD ${SPANSTEP_UNITY} UNITY_BUILD_MODE GROUP)
spanstep_add_kernels(spanstep ${kernels})

target_include_directories(spanstep SYSTEM PRIVATE ${SPANSTEP_JSON_DIR})
target_compile_definitions(spanstep PRIVATE nlohmann=spanstep_json)
spanstep_public_library(spanstep spanstep c)

include(cmake/package.cmake)
include(cmake/llama.cmake)
if(SPANSTEP_MPI)
  include(cmake/mpi.cmake)
endif()
