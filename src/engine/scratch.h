// The scratch of a step: its size, which does not depend on layouts, and its parts.
#pragma once

#include "engine/block_loader.h"

namespace spanstep::internal {

struct Scratch {
  Arena arena;  ///< That the parts came from, whose gaps last as long as it does.
  std::int64_t* starts = nullptr;  ///< Where each parameter begins in a phase, and one more.
  std::byte* carries = nullptr;    ///< For the guard's partial sums, and then for the rules.
  kernels::ChangeSums* changes = nullptr;
  WorkerScratch workers;
};

class ScratchNeeds {
 public:
  void add(const Rule& rule, const ConstView& weights, const Shard* shard = nullptr);

  [[nodiscard]] std::size_t bytes(int workers) const;
  /// These two throw if `memory` is too small.
  void check(std::span<std::byte> memory, int workers) const;
  [[nodiscard]] Scratch carve(std::span<std::byte> memory, int workers) const;

 private:
  Scratch carve(Arena& arena, int workers) const;

  std::int64_t params_ = 0;
  std::int64_t carry_bytes_ = 0;
  std::int64_t staging_bytes_ = 0;
  std::int64_t task_bytes_ = 0;
  std::int64_t shared_bytes_ = 0;
  /// Of the tasks that may run either on one worker or on all: the largest, and the sum.
  std::int64_t either_bytes_ = 0;
  double either_total_ = 0;
  /// Of the large tasks with an allowance: the largest, and the sum of the allowances.
  std::int64_t large_bytes_ = 0;
  std::int64_t allowance_ = 0;
};

}  // namespace spanstep::internal
