#pragma once

#include "engine/block_loader.h"
#include "engine/typed_rule.h"
#include "simd/rows.h"

namespace spanstep::internal {

/// A rule that measures each row and then moves it; simd/row_walk.h makes its kernel. Long rows are
/// measured in parts that threads can share, and moved in a second stage.
class RowRule : public RuleDefinition {
 public:
  using KernelOf = kernels::RowKernel* (*)(Isa);

  constexpr explicit RowRule(KernelOf kernel,
                             const RuleNeeds& own_needs = {RuleNeeds::Whole::part_of_matrix})
      : RuleDefinition(own_needs), kernel_(kernel) {}

  [[nodiscard]] RuleScratch scratch(const Rule& options, const Sides& sides) const final;
  [[nodiscard]] Tasks divide(const BoundParam& param) const final;
  void begin(int stage, const BoundParam& param, const StepContext& context) const final;
  void run(int stage, const BoundParam& param, std::int64_t task, BlockLoader& loader) const final;

 protected:
  ~RowRule() = default;

 private:
  KernelOf kernel_;
};

}  // namespace spanstep::internal
