// What one task works with: a step's shared settings, and its worker's scratch.
#pragma once

#include "engine/job.h"
#include "linalg/matrix_kernels.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {

struct Kernels {
  explicit Kernels(Isa isa)
      : memory(kernels::memory_kernels(isa)),
        rules(kernels::rule_kernels(isa)),
        matrices(kernels::matrix_kernels(isa)) {}

  const kernels::MemoryKernels& memory;
  const kernels::RuleKernels& rules;
  const kernels::MatrixKernels& matrices;
};

/// Sums for statistics, by worker and job.
struct ChangeTable {
  kernels::ChangeSums* sums = nullptr;  ///< Null if none are wanted.
  const Job* first_job = nullptr;
  std::size_t jobs = 0;

  [[nodiscard]] kernels::ChangeSums* of(const Job& job, int worker) const {
    return sums == nullptr ? nullptr : sums + worker * jobs + (&job - first_job);
  }
};

struct StepSettings {
  Kernels kernels;
  double lr_scale = 1;
  double grad_scale = 1;  ///< With the clipping factor.
  std::uint64_t seed = 0;
  ChangeTable changes = {};
};

/// Which of the caller's operands a kernel touches.
enum class Touch { gradient = 1, weights = 2, all = 3 };

class Worker {
 public:
  /// Floats of staging for parameters of at most this many values.
  static std::int64_t staging_floats(std::int64_t values) {
    return 3 * round_up(std::min(values, kBoxValues), kernels::kPatch);
  }

  Worker(const StepSettings& settings, int index, float* staging)
      : settings_(settings), index_(index), staging_(staging) {}

  [[nodiscard]] const Kernels& kernels() const { return settings_.kernels; }

  /// Neighboring parameters mostly share these, so the last ones are kept.
  const kernels::Coefficients& coefficients(const Job& job);

  /// Calls `body(block, matrix)` for each matrix of a box, given in the order of the walk.
  /// Operands whose lines are not contiguous go through a copy.
  template <class Body>
  void for_each_block(const Job& job, const Box& box, Touch touch, Body body) {
    for (Extents at = box.first; at[0] < box.first[0] + box.size[0]; ++at[0]) {
      kernels::Block block = open(job, at, box.size, touch);
      body(block, at[0]);
      if (touch != Touch::gradient && job.target.strides[2] != 1) close(job, at, block);
    }
  }

 private:
  kernels::Block open(const Job& job, const Extents& at, const Extents& size, Touch touch);
  void close(const Job& job, const Extents& at, const kernels::Block& block) const;

  const StepSettings& settings_;
  int index_;
  float* staging_;
  const Plan* known_plan_ = nullptr;
  std::int64_t known_step_ = 0;
  kernels::Coefficients coefficients_;
};

}  // namespace spanstep::internal
