#pragma once

#include "engine/block_loader.h"
#include "simd/rows.h"

namespace spanstep::internal {

/// A rule that measures each row and then moves it; simd/row_walk.h makes its kernel. Long rows are
/// measured in parts that threads can share, and moved in a second stage.
class RowRule : public RuleDefinition {
 public:
  [[nodiscard]] virtual kernels::RowKernel* kernel(Isa isa) const = 0;

  [[nodiscard]] RuleNeeds needs(const Rule& /*options*/) const override {
    return {RuleNeeds::Whole::part_of_matrix};
  }
  [[nodiscard]] RuleScratch scratch(const Rule& options, const Sides& sides) const final;
  [[nodiscard]] Tasks divide(const BoundParam& param) const final;
  void begin(int stage, const BoundParam& param, const StepContext& context) const final;
  void run(int stage, const BoundParam& param, std::int64_t task, BlockLoader& loader) const final;

 protected:
  ~RowRule() = default;
};

}  // namespace spanstep::internal
