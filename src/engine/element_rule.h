#pragma once

#include "engine/block_loader.h"

namespace spanstep::internal {

/// A rule with one stage, which treats all elements alike.
class ElementRule : public RuleDefinition {
 public:
  [[nodiscard]] virtual kernels::BlockKernel* kernel(Isa isa) const = 0;

  [[nodiscard]] Tasks divide(const BoundParam& param) const override {
    const Tiling boxes = Tiling::of_volume(param.joined_extent());
    const double each = cost(*param.rule, param.sides.whole);
    return {boxes, volume(boxes.tile()) * static_cast<std::int64_t>(each)};
  }

  void run(int /*stage*/, const BoundParam& param, std::int64_t task,
           BlockLoader& loader) const final {
    kernels::BlockKernel* update = kernel(loader.isa());
    loader.for_each_block(param, param.tasks.boxes.box(task), Touch::all,
                          [&](const kernels::Block& block, std::int64_t) { update(block); });
  }

 protected:
  ~ElementRule() = default;
};

}  // namespace spanstep::internal
