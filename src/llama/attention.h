#pragma once

#include "llama/stream.h"

namespace spanstep::llama {

/// One layer's attention for n tokens of one stream.
struct Batch {
  [[nodiscard]] CellSet seen_by(std::int64_t token) const {
    return CellSet({mask + token * mask_stride, static_cast<std::size_t>(mask_width)});
  }

  ConstView queries;  ///< [query_heads, n, head_dim]
  /// Where the n tokens go. It is empty if they have been written already, as by another layer.
  std::span<const std::int64_t> cells;
  std::array<const float*, 2> rows;  ///< For each side, a row for each of those cells.
  const CellSet::Mark* mask;         ///< A row for each token.
  std::int64_t mask_width;
  std::int64_t mask_stride;
  float scale;
  const float* sinks;  ///< Null, or for each query head the score of a token whose value is zero.
  float* out;          ///< [n, query_heads, value_dim]
};

/// Stores the batch's tokens, and attends under any mask. If it throws, the batch's cells are empty
/// and all others are as they were.
void attend(Stream& stream, const Batch& batch, int threads);

}  // namespace spanstep::llama
