add_library(spanstep
  c_api/boundary.cpp
  c_api/checkpoint.cpp
  c_api/kv.cpp
  c_api/lut.cpp
  c_api/optimizer.cpp
  c_api/rule.cpp
  c_api/shard.cpp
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
  optim/registry_step.cpp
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
  optim/shard/agreement.cpp
  optim/shard/collective.cpp
  optim/shard/plan.cpp
  optim/shard/sharding.cpp
  optim/shard/traffic.cpp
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

get_target_property(sources spanstep SOURCES)
foreach(source ${sources})
  cmake_path(GET source PARENT_PATH folder)
  string(MAKE_C_IDENTIFIER ${folder} folder)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
endforeach()
set_target_properties(spanstep PROPERTIES UNITY_BUILD ${SPANSTEP_UNITY} UNITY_BUILD_MODE GROUP)

spanstep_add_kernels(spanstep
  kernels/eigen_product.cpp
  kernels/lut_kernels.cpp
  kernels/matrix_kernels.cpp
  kernels/memory_kernels.cpp
  kernels/packed.cpp
  kernels/page_kernels.cpp
  kernels/rule_kernels.cpp
  kernels/sort.cpp)

target_include_directories(spanstep SYSTEM PRIVATE ${SPANSTEP_JSON_DIR})
target_compile_definitions(spanstep PRIVATE nlohmann=spanstep_json)
spanstep_public_library(spanstep spanstep c)

include(cmake/package.cmake)
if(SPANSTEP_MPI)
  include(cmake/mpi.cmake)
endif()
