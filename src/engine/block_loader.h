// Turns boxes of a parameter into the blocks that kernels take, on one worker.
#pragma once

#include "engine/bound_param.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {

/// The output function of SplitMix64.
constexpr std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

/// Sums for statistics, by worker and parameter.
struct ChangeTable {
  kernels::ChangeSums* sums = nullptr;  ///< Null if none are wanted.
  const BoundParam* first = nullptr;
  std::size_t params = 0;

  [[nodiscard]] kernels::ChangeSums* of(const BoundParam& param, int worker) const {
    return sums == nullptr ? nullptr : sums + worker * params + (&param - first);
  }
};

struct StepSettings {
  Isa isa = Isa::baseline;
  double lr_scale = 1;
  double grad_scale = 1;  ///< With the clipping factor.
  std::uint64_t seed = 0;
  ChangeTable changes = {};
};

/// Each worker's scratch, one after another: room to stage operands, then room for its task.
struct WorkerScratch {
  std::byte* start = nullptr;
  std::int64_t staging_bytes = 0;
  std::int64_t task_bytes = 0;
  /// Apart from that, each worker's room for a shareable task. A shared task takes all the rooms.
  std::byte* rooms = nullptr;
  std::int64_t room_bytes = 0;

  [[nodiscard]] std::byte* of(int worker) const {
    return start + worker * (staging_bytes + task_bytes);
  }
};

/// Which of the caller's operands a kernel touches. `inputs` reads both, and writes neither.
enum class Touch { gradient, weights, inputs, all };

/// A step has one such pass over each element.
inline bool moves_weights(Touch touch) { return touch == Touch::weights || touch == Touch::all; }

class BlockLoader {
 public:
  /// For a gradient of any type, and the weights and an output.
  static std::int64_t staging_bytes(const ConstView& weights) {
    const std::int64_t values = round_up(std::min(weights.size(), kBoxValues), kCacheLine);
    return values * (weights.dtype == DType::f64 ? 24 : 16);
  }

  BlockLoader(const StepSettings& settings, const WorkerScratch& scratch, int worker)
      : settings_(settings), scratch_(scratch), worker_(worker) {}

  [[nodiscard]] Isa isa() const { return settings_.isa; }
  /// `RuleScratch::task`
  [[nodiscard]] std::byte* task_scratch() const {
    return scratch_.of(worker_) + scratch_.staging_bytes;
  }
  /// `RuleScratch::shareable`
  [[nodiscard]] std::byte* room() const { return scratch_.rooms + worker_ * scratch_.room_bytes; }

  /// Calls `body(block, matrix)` for each matrix of a box, given in the order of the walk. Operands
  /// whose lines are not contiguous, or too narrow for float64 arithmetic, go through a copy, which
  /// holds `kBoxValues`.
  template <class Body>
  void for_each_block(const BoundParam& param, const Box& box, Touch touch, Body body) {
    for (Extents at = box.first; at[0] < box.first[0] + box.size[0]; ++at[0]) {
      kernels::Block& block = open(param, at, at, box.size, touch);
      body(block, at[0]);
      if (moves_weights(touch) && param.target.strides[2] != 1) close(param, at, block);
    }
  }

  /// Calls `update` for each listed row in a box of a sparse gradient.
  void for_each_listed_row(const BoundParam& param, const Box& box, kernels::BlockKernel* update);

 private:
  /// Neighboring parameters mostly share these, so the last ones are kept.
  const kernels::StepScalars& scalars(const BoundParam& param);
  kernels::Block& open(const BoundParam& param, const Extents& at, const Extents& gradient_at,
                       const Extents& size, Touch touch);
  void close(const BoundParam& param, const Extents& at, const kernels::Block& block) const;

  const StepSettings& settings_;
  const WorkerScratch& scratch_;
  int worker_;
  const Rule* known_rule_ = nullptr;
  std::int64_t known_step_ = 0;
  kernels::StepScalars scalars_;
  kernels::Block block_;  ///< Reused: clearing a new one would show with small parameters.
};

}  // namespace spanstep::internal
