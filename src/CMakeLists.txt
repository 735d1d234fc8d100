add_library(spanstep
  c_api/boundary.cpp
  c_api/checkpoint.cpp
  c_api/kv.cpp
  c_api/lut.cpp
  c_api/optimizer.cpp
  c_api/rule.cpp
  lut/codec.cpp
  lut/finite.cpp
  lut/fit.cpp
  lut/kv/attention.cpp
  lut/kv/kv_cache.cpp
  lut/kv/layer.cpp
  lut/kv/page_codec.cpp
  lut/kv/storage.cpp
  lut/levels.cpp
  lut/lut.cpp
  lut/packed_calls.cpp
  lut/page_format.cpp
  optim/checkpoint/contents.cpp
  optim/checkpoint/format.cpp
  optim/checkpoint/load.cpp
  optim/checkpoint/safetensors.cpp
  optim/checkpoint/save.cpp
  optim/gradients.cpp
  optim/job.cpp
  optim/method.cpp
  optim/optimizer.cpp
  optim/options.cpp
  optim/pieces.cpp
  optim/recipes.cpp
  optim/registry.cpp
  optim/rule_json.cpp
  optim/rules/adam_cm.cpp
  optim/rules/adamw.cpp
  optim/rules/critical_momenta.cpp
  optim/rules/muon.cpp
  optim/rules/rmnp.cpp
  optim/rules/row_blend_adamw.cpp
  optim/rules/tiled_muon.cpp
  optim/schedule.cpp
  optim/scratch.cpp
  optim/state.cpp
  optim/step.cpp
  optim/update.cpp
  optim/worker.cpp
  runtime/cpu.cpp
  runtime/crc32.cpp
  runtime/fields.cpp
  runtime/files.cpp
  runtime/grid.cpp
  runtime/json.cpp
  runtime/json_options.cpp
  runtime/memory.cpp
  runtime/names.cpp
  runtime/overlap.cpp
  runtime/team.cpp
  runtime/views.cpp)
add_library(spanstep::spanstep ALIAS spanstep)

spanstep_add_kernels(spanstep
  kernels/eigen_product.cpp
  kernels/lut_kernels.cpp
  kernels/matrix_kernels.cpp
  kernels/memory_kernels.cpp
  kernels/packed.cpp
  kernels/page_kernels.cpp
  kernels/rule_kernels.cpp
  kernels/sort.cpp)

spanstep_internal_target(spanstep)
target_include_directories(spanstep PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_include_directories(spanstep SYSTEM PRIVATE ${SPANSTEP_JSON_DIR})
target_compile_definitions(spanstep PRIVATE nlohmann=spanstep_json)
target_compile_features(spanstep INTERFACE cxx_std_20)
set_target_properties(spanstep PROPERTIES VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
                      ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include(cmake/package.cmake)
