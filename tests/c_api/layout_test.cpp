// Bindings in other languages spell these structs and numbers out. Only add to this file.

#include <cstddef>

#include "support/c_api.h"

#define SIZE(Struct, bytes) CHECK(sizeof(Struct) == (bytes))
#define MEMBER(Struct, member, offset, bytes) \
  CHECK((offsetof(Struct, member) == (offset) && sizeof(decltype(Struct::member)) == (bytes)))

namespace test {
namespace {

TEST_CASE("released C structs keep their layout on 64-bit targets") {
  if (sizeof(void*) != 8) return;

  SIZE(spanstep_view, 64);
  MEMBER(spanstep_view, data, 0, 8);
  MEMBER(spanstep_view, dtype, 8, 4);
  MEMBER(spanstep_view, rank, 12, 4);
  MEMBER(spanstep_view, shape, 16, 24);
  MEMBER(spanstep_view, strides, 40, 24);

  SIZE(spanstep_array, 32);
  MEMBER(spanstep_array, data, 0, 8);
  MEMBER(spanstep_array, dtype, 8, 4);
  MEMBER(spanstep_array, rank, 12, 4);
  MEMBER(spanstep_array, shape, 16, 8);
  MEMBER(spanstep_array, strides, 24, 8);

  SIZE(spanstep_executor, 24);
  MEMBER(spanstep_executor, run, 0, 8);
  MEMBER(spanstep_executor, host, 8, 8);
  MEMBER(spanstep_executor, workers, 16, 4);

  SIZE(spanstep_state, 584);
  MEMBER(spanstep_state, count, 0, 4);
  MEMBER(spanstep_state, names, 8, 64);
  MEMBER(spanstep_state, tensors, 72, 512);

  SIZE(spanstep_shard, 88);
  MEMBER(spanstep_shard, param, 0, 8);
  MEMBER(spanstep_shard, rank, 8, 4);
  MEMBER(spanstep_shard, whole, 16, 24);
  MEMBER(spanstep_shard, first, 40, 24);
  MEMBER(spanstep_shard, size, 64, 24);

  SIZE(spanstep_block, 56);
  MEMBER(spanstep_block, count, 0, 8);
  MEMBER(spanstep_block, step, 8, 8);
  MEMBER(spanstep_block, lr, 16, 8);
  MEMBER(spanstep_block, gradient, 24, 8);
  MEMBER(spanstep_block, weights, 32, 8);
  MEMBER(spanstep_block, state, 40, 8);
  MEMBER(spanstep_block, direction, 48, 8);

  SIZE(spanstep_custom_rule, 40);
  MEMBER(spanstep_custom_rule, name, 0, 8);
  MEMBER(spanstep_custom_rule, state_names, 8, 8);
  MEMBER(spanstep_custom_rule, state_count, 16, 4);
  MEMBER(spanstep_custom_rule, function, 24, 8);
  MEMBER(spanstep_custom_rule, host, 32, 8);

  SIZE(spanstep_step_options, 24);
  MEMBER(spanstep_step_options, lr_scale, 0, 8);
  MEMBER(spanstep_step_options, grad_scale, 8, 8);
  MEMBER(spanstep_step_options, collect_stats, 16, 4);

  SIZE(spanstep_step_report, 32);
  MEMBER(spanstep_step_report, applied, 0, 4);
  MEMBER(spanstep_step_report, grad_norm, 8, 8);
  MEMBER(spanstep_step_report, bad_param, 16, 8);
  MEMBER(spanstep_step_report, bad_param_name, 24, 8);

  SIZE(spanstep_param_stats, 24);
  MEMBER(spanstep_param_stats, grad_norm, 0, 8);
  MEMBER(spanstep_param_stats, update_rms, 8, 8);
  MEMBER(spanstep_param_stats, update_ratio, 16, 8);

  SIZE(spanstep_update_options, 56);
  MEMBER(spanstep_update_options, lr_scale, 0, 8);
  MEMBER(spanstep_update_options, grad_scale, 8, 8);
  MEMBER(spanstep_update_options, seed, 16, 8);
  MEMBER(spanstep_update_options, output, 24, 8);
  MEMBER(spanstep_update_options, executor, 32, 8);
  MEMBER(spanstep_update_options, part, 40, 4);
  MEMBER(spanstep_update_options, parts, 44, 4);
  MEMBER(spanstep_update_options, shard, 48, 8);

  SIZE(spanstep_transport, 40);
  MEMBER(spanstep_transport, all_to_all, 0, 8);
  MEMBER(spanstep_transport, all_gather, 8, 8);
  MEMBER(spanstep_transport, broadcast, 16, 8);
  MEMBER(spanstep_transport, host, 24, 8);
  MEMBER(spanstep_transport, rank, 32, 4);
  MEMBER(spanstep_transport, ranks, 36, 4);

  SIZE(spanstep_lut_report, 24);
  MEMBER(spanstep_lut_report, mean_squared_error, 0, 8);
  MEMBER(spanstep_lut_report, largest_error, 8, 8);
  MEMBER(spanstep_lut_report, bits_per_value, 16, 8);

  SIZE(spanstep_page_info, 32);
  MEMBER(spanstep_page_info, stored, 0, 8);
  MEMBER(spanstep_page_info, bytes, 8, 8);
  MEMBER(spanstep_page_info, tokens, 16, 8);
  MEMBER(spanstep_page_info, dim, 24, 8);
}

TEST_CASE("released C constants keep their values") {
  CHECK(std::vector<int>{SPANSTEP_OK, SPANSTEP_SKIPPED, SPANSTEP_INVALID_ARGUMENT,
                         SPANSTEP_OUT_OF_MEMORY, SPANSTEP_UNSUPPORTED, SPANSTEP_INTERNAL_ERROR,
                         SPANSTEP_IO_ERROR, SPANSTEP_CORRUPT,
                         SPANSTEP_MISMATCH} == std::vector{0, 1, 2, 3, 4, 5, 6, 7, 8});
  CHECK(std::vector<int>{SPANSTEP_F32, SPANSTEP_BF16, SPANSTEP_F16, SPANSTEP_F64} ==
        std::vector{0, 1, 2, 3});
}

}  // namespace
}  // namespace test
