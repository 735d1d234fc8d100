#pragma once

#include "engine/block_loader.h"
#include "engine/typed_rule.h"

namespace spanstep::internal {

/// A rule with one stage, which treats all elements alike.
class ElementRule : public RuleDefinition {
 public:
  using KernelOf = kernels::BlockKernel* (*)(Isa);

  /// The default suits a kernel that goes through `walk_elements`.
  constexpr explicit ElementRule(KernelOf kernel,
                                 const RuleNeeds& own_needs = {.takes_doubles = true})
      : RuleDefinition(own_needs), kernel_(kernel) {}

  [[nodiscard]] Tasks divide(const BoundParam& param) const override {
    const Tiling boxes = Tiling::of_volume(param.joined_extent());
    const double each = cost(*param.rule, param.sides.whole);
    return {boxes, volume(boxes.tile()) * static_cast<std::int64_t>(each)};
  }

  void run(int /*stage*/, const BoundParam& param, std::int64_t task,
           BlockLoader& loader) const final {
    kernels::BlockKernel* update = kernel_(loader.isa());
    const Box box = param.tasks.boxes.box(task);
    if (param.listed_rows != nullptr) return loader.for_each_listed_row(param, box, update);
    loader.for_each_block(param, box, Touch::all,
                          [&](const kernels::Block& block, std::int64_t) { update(block); });
  }

 protected:
  ~ElementRule() = default;

 private:
  KernelOf kernel_;
};

}  // namespace spanstep::internal
