// Tokens in plain numbers, wherever they are: in a host's view, in the open page or in scratch.
// They are copied as `Lines`, which take any type and strides, with a line for each token.
#pragma once

#include "kv/page.h"
#include "simd/grid_lines.h"

namespace spanstep::internal::kv {

/// Each is [kv_heads, tokens, dim].
using KeysAndValues = std::array<ConstView, 2>;

/// One head's tokens in a [heads, tokens, dim] view, from `first` on.
inline kernels::Lines tokens_of(const ConstView& view, std::int64_t head, std::int64_t first) {
  return lines_at(grid_of(view), {head, first, 0});
}

/// The tokens of a [tokens, dim] matrix, from `first` on.
inline kernels::Lines tokens_in_rows(FloatMatrix x, std::int64_t first) {
  return {x[first], DType::f32, x.stride, 1};
}

/// The tokens of a [dim, tokens] matrix, from `first` on.
inline kernels::Lines tokens_in_columns(FloatMatrix x, std::int64_t first) {
  return {x.data + first, DType::f32, 1, x.stride};
}

inline void copy_tokens(const PageFormat& format, const kernels::Lines& from,
                        const kernels::Lines& to, std::int64_t count, std::int64_t dim) {
  if (count == 0) return;
  if (from.stride == 1 && to.stride == 1) {  // Channel by channel, both are contiguous.
    format.memory.copy({from.data, from.dtype, from.step}, {to.data, to.dtype, to.step}, dim,
                       count);
  } else {
    format.memory.copy(from, to, count, dim);
  }
}

/// Grouped-query attention: the query heads that share a KV head form one list of rows. It goes
/// token by token, and within a token head by head, so neighbors see nearly the same tokens.
class QueryRows {
 public:
  /// `queries` is [query_heads, tokens, dim].
  QueryRows(const ConstView& queries, std::int64_t kv_heads)
      : group_(queries.shape[0] / kv_heads), count_(group_ * queries.shape[1]) {}

  /// For each KV head.
  [[nodiscard]] std::int64_t count() const { return count_; }
  /// Which of the queries' tokens a row belongs to.
  [[nodiscard]] std::int64_t token_of(std::int64_t row) const { return row / group_; }

  /// Where a row is in the queries, or in any output that has their first two axes.
  [[nodiscard]] kernels::Lines line(const ConstView& view, std::int64_t kv_head,
                                    std::int64_t row) const {
    const std::int64_t offset =
        (kv_head * group_ + row % group_) * view.strides[0] + token_of(row) * view.strides[1];
    return {static_cast<std::byte*>(const_cast<void*>(view.data)) + offset * size_of(view.dtype),
            view.dtype, 0, view.strides[2]};
  }

 private:
  std::int64_t group_;  ///< The query heads that share a KV head.
  std::int64_t count_;
};

}  // namespace spanstep::internal::kv
