# The optional plugin for llama.cpp. Its bookkeeping, in llama/, needs nothing of llama.cpp and has
# tests of its own; llama/device/ joins it to ggml.

file(GLOB sources CONFIGURE_DEPENDS llama/*.cpp)
add_library(spanstep_llama OBJECT EXCLUDE_FROM_ALL ${sources})
spanstep_internal_target(spanstep_llama)
target_link_libraries(spanstep_llama PUBLIC spanstep)

if(NOT SPANSTEP_LLAMA_SOURCE)
  return()
endif()
set(ggml ${SPANSTEP_LLAMA_SOURCE}/ggml)
if(NOT EXISTS ${ggml}/src/ggml-backend-impl.h)
  message(FATAL_ERROR "SPANSTEP_LLAMA_SOURCE is \"${SPANSTEP_LLAMA_SOURCE}\", but must be the top "
                      "folder of llama.cpp's sources, which holds ggml/src/ggml-backend-impl.h.")
endif()
file(STRINGS ${ggml}/include/ggml.h recent REGEX GGML_TENSOR_FLAG_COMPUTE)
if(NOT recent)
  message(FATAL_ERROR "The llama.cpp in \"${SPANSTEP_LLAMA_SOURCE}\" is too old for the plugin. "
                      "That of llama-cpp-python 0.3.19 is the oldest that has been tried.")
endif()

# It links no library of ggml's: those functions come from the program that loads it.
file(GLOB sources CONFIGURE_DEPENDS llama/device/*.cpp)
add_library(ggml-spanstep MODULE ${sources})
spanstep_internal_target(ggml-spanstep)
target_include_directories(ggml-spanstep SYSTEM PRIVATE ${ggml}/include ${ggml}/src)
target_link_libraries(ggml-spanstep PRIVATE spanstep_llama)
target_link_options(ggml-spanstep PRIVATE
                    "LINKER:$<IF:$<PLATFORM_ID:Darwin>,-undefined$<COMMA>dynamic_lookup,--exclude-libs$<COMMA>ALL>")
set_target_properties(ggml-spanstep PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
configure_file(llama/with-spanstep ${PROJECT_BINARY_DIR} COPYONLY)
