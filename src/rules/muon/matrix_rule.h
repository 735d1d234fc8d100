#pragma once

#include "engine/block_loader.h"
#include "linalg/newton_schulz.h"
#include "rules/muon/muon_kernel.h"

namespace spanstep::internal {

inline constexpr Range kIterationSteps = between(0, 1000);

/// How a matrix is cut into pieces, and how each is orthogonalized.
struct Orthogonalization {
  std::int64_t head_splits = 1;
  std::int64_t tile_size = 0;  ///< 0 for no tiles.
  Iteration iteration = {};
  int poles = 0;                            ///< Of the direct method; 0 to iterate.
  Arithmetic arithmetic = Arithmetic::f32;  ///< Of the direct method's two large products.
  double norm_added = 0;                    ///< X is divided by max(|X| + norm_added, norm_floor).
  double norm_floor = 0;
  double (*scale)(double rows, double columns) = nullptr;
  std::optional<double> row_norm_beta = {};  ///< Its running means are state tensor 1.
};

/// A rule that orthogonalizes its momentum, piece by piece: a matrix, a head or a tile. Each piece
/// is a task. Its scalars are `MuonScalars`.
class MatrixRule : public RuleDefinition {
 public:
  [[nodiscard]] virtual Orthogonalization method(const Rule& options) const = 0;

  [[nodiscard]] RuleNeeds needs(const Rule& /*options*/) const final {
    return {.whole = RuleNeeds::Whole::part_of_matrix, .assumed_steps = 0};
  }
  [[nodiscard]] std::int64_t unit_rows(const Rule& options, const Extents& whole) const final;
  [[nodiscard]] double cost(const Rule& options, const Extents& whole) const final;
  [[nodiscard]] RuleScratch scratch(const Rule& options, const Sides& sides) const final;
  [[nodiscard]] Tasks divide(const BoundParam& param) const final;
  void run(int stage, const BoundParam& param, std::int64_t task, BlockLoader& loader) const final;
  void run_shared(const BoundParam& param, std::int64_t task,
                  const StepContext& context) const final;

 protected:
  ~MatrixRule() = default;
};

}  // namespace spanstep::internal
