#include "engine/worker.h"

namespace spanstep::internal {
namespace {

/// The output function of SplitMix64.
std::uint64_t scramble(std::uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

kernels::Noise noise_at(const Job& job, const Extents& at, std::uint64_t seed) {
  const std::uint64_t key = scramble(scramble(scramble(seed) + job.identity) + job.step);
  return {static_cast<std::uint32_t>(key),
          static_cast<std::uint32_t>(job.first_index + job.index.offset(at)),
          static_cast<std::uint32_t>(job.index.strides[1]),
          static_cast<std::uint32_t>(job.index.strides[2])};
}

}  // namespace

const kernels::Coefficients& Worker::coefficients(const Job& job) {
  if (job.plan != known_plan_ || job.step != known_step_) {
    known_plan_ = job.plan;
    known_step_ = job.step;
    coefficients_ = coefficients_of(*job.plan->rule, {job.step, settings_.lr_scale});
    coefficients_.grad_scale = static_cast<float>(settings_.grad_scale);
  }
  return coefficients_;
}

kernels::Block Worker::open(const Job& job, const Extents& at, const Extents& size, Touch touch) {
  kernels::Block block = {.lines = size[1],
                          .length = size[2],
                          .gradient = lines_at(job.gradient, at),
                          .first = lines_at(job.first, at),
                          .second = lines_at(job.second, at),
                          .weights = lines_at(job.weights, at),
                          .target = lines_at(job.target, at),
                          .master = lines_at(job.master, at),
                          .writes_change = job.writes_change,
                          .noise = noise_at(job, at, settings_.seed),
                          .slots = job.slots,
                          .changes = settings_.changes.of(job, index_)};
  if (job.priorities != nullptr) {
    block.slots.first = job.first_slots.address(at);
    block.slots.second = job.second_slots.address(at);
  }
  float* next = staging_;
  const auto stage = [&](kernels::Lines& lines, bool is_read) {
    if (lines.step == 1) return;
    const kernels::Lines copy = {next, lines.dtype, block.length, 1};
    if (is_read) kernels().memory.copy(lines, copy, block.lines, block.length);
    lines = copy;
    next += round_up(block.lines * block.length, kernels::kPatch);
  };
  if (touch != Touch::weights) stage(block.gradient, true);
  if (touch != Touch::gradient) {
    stage(block.weights, true);
    if (job.writes_change) {
      stage(block.target, false);
    } else {
      block.target = block.weights;
    }
  }
  return block;
}

void Worker::close(const Job& job, const Extents& at, const kernels::Block& block) const {
  kernels().memory.copy(block.target, lines_at(job.target, at), block.lines, block.length);
}

}  // namespace spanstep::internal
