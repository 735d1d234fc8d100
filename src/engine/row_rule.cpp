#include "engine/row_rule.h"

namespace spanstep::internal {
namespace {

using kernels::RowPass;
using kernels::RowSums;

constexpr std::int64_t kRowPart = 16384;
/// The most values in a box of rows that is walked by columns.
constexpr std::int64_t kCrossValues = 1 << 19;

/// The sums that pass from one stage to the next; none if the rows are short.
std::int64_t sum_count(const Extents& extent) {
  return extent[2] > kRowPart ? extent[0] * extent[1] * divide_up(extent[2], kRowPart) : 0;
}

}  // namespace

RuleScratch RowRule::scratch(const Rule& /*options*/, const Sides& sides) const {
  return {.carry = sum_count(sides.own) * std::int64_t{sizeof(RowSums)},
          .task = std::min(sides.own[1] * sides.own[2], kCrossValues) * size_of(DType::f32)};
}

// The boxes are in [matrices, rows, columns], whatever the order of the walk.
Tasks RowRule::divide(const BoundParam& param) const {
  const Extents& extent = param.sides.own;
  const std::int64_t columns = std::min(extent[2], kRowPart);
  std::int64_t rows = kBoxValues / columns;
  if (param.by_columns) {
    // Tall boxes make long runs in memory, but a box that is copied must fit the copy.
    const bool in_place = param.gradient.strides[2] == 1 && param.weights.strides[2] == 1 &&
                          param.target.strides[2] == 1;
    rows = std::min(in_place ? kCrossValues / columns / 16 * 16 : rows, kernels::kMaxCrossRows);
  }
  const Tiling boxes(extent, {kBoxValues / (extent[1] * extent[2]), rows, columns});
  const std::int64_t parts = boxes.counts()[2];
  return {boxes, volume(boxes.tile()), parts > 1 ? 2 : 1, parts};
}

// Leaves each row's totals in the place of its first part.
void RowRule::begin(int stage, const BoundParam& param, const StepContext& /*context*/) const {
  if (stage == 0) return;
  const std::int64_t parts = param.tasks.boxes.counts()[2];
  auto* row = static_cast<RowSums*>(param.carry);
  for (const RowSums* end = row + sum_count(param.sides.own); row < end; row += parts) {
    for (std::int64_t part = 1; part < parts; ++part) {
      for (int k = 0; k < RowSums::kCount; ++k) row->values[k] += row[part].values[k];
    }
  }
}

void RowRule::run(int stage, const BoundParam& param, std::int64_t task,
                  BlockLoader& loader) const {
  const Box box = param.tasks.boxes.box(task);
  const std::int64_t parts = param.tasks.boxes.counts()[2];
  const RowPass pass =
      parts == 1 ? RowPass::both : (stage == 0 ? RowPass::measure : RowPass::apply);
  kernels::Rows rows = {pass, param.by_columns, param.sides.whole[1], param.sides.own[2], nullptr,
                        parts};
  const auto update = [&](kernels::Block& block, std::int64_t matrix) {
    if (pass == RowPass::both) {
      block.work = {loader.task_scratch(), DType::f32, param.by_columns ? block.length : 0};
    } else {
      const std::int64_t row = matrix * param.sides.own[1] + box.first[1];
      const std::int64_t part = pass == RowPass::measure ? task % parts : 0;
      rows.sums = static_cast<RowSums*>(param.carry) + row * parts + part;
    }
    kernel_(loader.isa())(block, rows);
  };
  loader.for_each_block(param, {param.oriented(box.first), param.oriented(box.size)},
                        pass == RowPass::measure ? Touch::gradient : Touch::all, update);
}

}  // namespace spanstep::internal
