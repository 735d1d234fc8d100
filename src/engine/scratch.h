// The scratch of a step: its size, which does not depend on layouts, and its parts.
#pragma once

#include "engine/pieces.h"

namespace spanstep::internal {

struct Scratch {
  std::int64_t* starts = nullptr;  ///< Where each job begins in a phase, and one more.
  std::byte* partials = nullptr;   ///< Sums of tasks, for the guard and for long rows in turn.
  kernels::ChangeSums* changes = nullptr;
  std::byte* shared_piece = nullptr;
  WorkerScratch workers;
};

class ScratchNeeds {
 public:
  void add(const Method& method, const ConstView& weights, const Shard* shard = nullptr);

  [[nodiscard]] std::size_t bytes(int workers) const;

  /// Throws if `memory` is too small.
  [[nodiscard]] Scratch carve(std::span<std::byte> memory, int workers) const;

 private:
  Scratch carve(Arena& arena, int workers) const;

  std::int64_t jobs_ = 0;
  std::int64_t partial_bytes_ = 0;
  std::int64_t staging_floats_ = 0;
  std::int64_t work_bytes_ = 0;
  std::int64_t shared_piece_bytes_ = 0;
};

/// The sums that a row rule keeps between its two phases; none if its rows are short.
inline std::int64_t row_sum_count(const Extents& extent) {
  return extent[2] > kRowPart ? extent[0] * extent[1] * divide_up(extent[2], kRowPart) : 0;
}

}  // namespace spanstep::internal
