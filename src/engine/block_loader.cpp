#include "engine/block_loader.h"

#include "engine/true_weights.h"

namespace spanstep::internal {
namespace {

kernels::Noise noise_at(const BoundParam& param, const Extents& at, std::uint64_t seed) {
  const std::uint64_t key = scramble(scramble(scramble(seed) + param.identity) + param.step);
  return {static_cast<std::uint32_t>(key),
          static_cast<std::uint32_t>(param.first_index + param.index.offset(at)),
          static_cast<std::uint32_t>(param.index.strides[1]),
          static_cast<std::uint32_t>(param.index.strides[2])};
}

}  // namespace

const kernels::StepScalars& BlockLoader::scalars(const BoundParam& param) {
  if (param.rule != known_rule_ || param.step != known_step_) {
    known_rule_ = param.rule;
    known_step_ = param.step;
    const GroupOptions group = group_options(*param.rule);
    scalars_.grad_scale = group.maximize ? -settings_.grad_scale : settings_.grad_scale;
    scalars_.average_rate = param.step == 1 ? 1 : 1 - group.average_decay.value_or(0);
    param.definition->set_scalars(*param.rule, {param.step, settings_.lr_scale}, scalars_);
  }
  return scalars_;
}

kernels::Block& BlockLoader::open(const BoundParam& param, const Extents& at,
                                  const Extents& gradient_at, const Extents& size, Touch touch) {
  kernels::Block& block = block_;
  block.lines = size[1];
  block.length = size[2];
  block.gradient = lines_at(param.gradient, gradient_at);
  block.weights = lines_at(param.weights, at);
  block.target = param.writes_change ? lines_at(param.target, at) : block.weights;
  block.master = param.master.data == nullptr ? nullptr : param.master.address(at);
  block.average = param.average.data == nullptr ? nullptr : param.average.address(at);
  block.state_stride = param.state_stride;
  block.moment_type = param.moment_type;
  block.writes_change = param.writes_change;
  if (param.rounds_randomly) block.noise = noise_at(param, at, settings_.seed);
  block.scalars = &scalars(param);
  block.carry = param.carry;
  block.changes = settings_.changes.of(param, worker_);
  for (int k = 0; k < param.state_count; ++k) block.state[k] = param.state[k].address(at);
  block.narrow_count = param.narrow_count;
  if (param.narrow_count > 0) {
    SPANSTEP_ASSERT(touch == Touch::weights || at[2] % kernels::kNarrowBlock == 0);
    block.scale_stride = blocks_in(param.sides.own[2]);
    for (int k = kernels::kMaxNarrow; k < param.state_count; ++k)
      block.state[k] = scales_at(param.state[k].data, param.sides.own, at);
  }

  std::byte* next = scratch_.of(worker_);
  const auto stage = [&](kernels::Lines& lines, bool is_read) {
    const DType dtype = param.moment_type == DType::f64 ? DType::f64 : lines.dtype;
    if (lines.step == 1 && lines.dtype == dtype) return;
    const kernels::Lines copy = {next, dtype, block.length, 1};
    if (is_read) kernels::memory_kernels(isa()).copy(lines, copy, block.lines, block.length);
    lines = copy;
    next += round_up(block.lines * block.length * size_of(copy.dtype), kCacheLine);
  };
  if (touch != Touch::weights) stage(block.gradient, true);
  if (touch != Touch::gradient) {
    stage(block.weights, true);
    if (param.writes_change) {
      stage(block.target, false);
    } else {
      block.target = block.weights;
    }
  }
  SPANSTEP_ASSERT(next <= task_scratch());
  if (param.starting.any() && moves_weights(touch)) start_from_weights(param, at, block, isa());
  if (param.undoes_average && moves_weights(touch)) undo_average(param, at, block);
  return block;
}

void BlockLoader::for_each_listed_row(const BoundParam& param, const Box& box,
                                      kernels::BlockKernel* update) {
  const auto place = [&](std::int64_t row) { return param.oriented({0, row, box.first[2]}); };
  for (std::int64_t i = box.first[1]; i < box.first[1] + box.size[1]; ++i) {
    const Extents at = place(param.listed_rows[i]);
    const kernels::Block& block =
        open(param, at, place(i), param.oriented({1, 1, box.size[2]}), Touch::all);
    update(block);
    if (param.target.strides[2] != 1) close(param, at, block);
  }
}

void BlockLoader::close(const BoundParam& param, const Extents& at,
                        const kernels::Block& block) const {
  kernels::memory_kernels(isa()).copy(block.target, lines_at(param.target, at), block.lines,
                                      block.length);
}

}  // namespace spanstep::internal
