#pragma once

#include "engine/block_loader.h"

namespace spanstep::internal {

/// A rule with one stage, which treats all elements alike.
class ElementRule : public RuleDefinition {
 public:
  [[nodiscard]] virtual kernels::BlockKernel* kernel(Isa isa) const = 0;

  /// Its kernel goes through `walk_elements`, unless it says otherwise.
  [[nodiscard]] RuleNeeds needs(const Rule& /*options*/) const override {
    return {.takes_doubles = true};
  }

  [[nodiscard]] Tasks divide(const BoundParam& param) const override {
    const Tiling boxes = Tiling::of_volume(param.joined_extent());
    const double each = cost(*param.rule, param.sides.whole);
    return {boxes, volume(boxes.tile()) * static_cast<std::int64_t>(each)};
  }

  void run(int /*stage*/, const BoundParam& param, std::int64_t task,
           BlockLoader& loader) const final {
    kernels::BlockKernel* update = kernel(loader.isa());
    const Box box = param.tasks.boxes.box(task);
    if (param.listed_rows != nullptr) return loader.for_each_listed_row(param, box, update);
    loader.for_each_block(param, box, Touch::all,
                          [&](const kernels::Block& block, std::int64_t) { update(block); });
  }

 protected:
  ~ElementRule() = default;
};

}  // namespace spanstep::internal
