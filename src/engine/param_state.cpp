#include "engine/param_state.h"

#include "engine/true_weights.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {
namespace {

void read_doubles(const ConstView& view, std::int64_t first, std::span<double> out, Isa isa) {
  copy_dense(kernels::memory_kernels(isa), view, first, first + std::ssize(out),
             std::as_writable_bytes(out).data(), DType::f64, Direction::from_view);
}

}  // namespace

void StatePart::reserve(std::string_view name) {
  memory = Buffer(tensors.bytes(), {"state", name}, Buffer::Fill::none);
  tensors.place(memory.span());
}

ParamState::ParamState(const Rule& rule, const ConstView& weights, const Precision& precision)
    : whole_{State(rule, weights, precision),
             {.whole = extent_of(weights), .size = extent_of(weights)}} {}

void ParamState::borrow(const State& host) {
  whole_.tensors = host;
  is_blank_ = false;
}

StatePart ParamState::part_for(const Shard& shard, State tensors, int rank,
                               std::string_view name) const {
  StatePart part = {std::move(tensors), shard, shard.rank == rank};
  if (part.is_here) part.reserve(name);
  if (!is_blank_) part.memory.zero();
  return part;
}

void ParamState::wake() {
  if (!std::exchange(is_blank_, false)) return;
  for (const StatePart& part : parts()) part.memory.zero();
}

void ParamState::set_steps(std::int64_t steps) {
  if (steps > 0) wake();
  steps_ = steps;
}

void ParamState::begin_step(BoundParam& work) {
  wake();
  work.step = steps_;
  work.starting.reset();
}

void ParamState::read_average(const StatePart& part, const Evaluation& evaluation,
                              const ConstView& weights, std::int64_t first, std::span<double> out,
                              std::span<double> room, Isa isa) const {
  const bool has_started = steps_ > 0;
  if (has_started && evaluation.share == 1)
    return read_doubles(part.tensors[evaluation.tensor], first, out, isa);
  read_doubles(part.shard.of(weights), first, out, isa);
  if (const View* master = find_tensor(part.tensors, StateLayout::kMasterName);
      master != nullptr && !is_blank_) {
    read_doubles(*master, first, room, isa);
    for (std::size_t i = 0; i < out.size(); ++i)
      out[i] = true_weight(out[i], weights.dtype, static_cast<float>(room[i]));
  }
  if (!has_started) return;
  read_doubles(part.tensors[evaluation.tensor], first, room, isa);
  for (std::size_t i = 0; i < out.size(); ++i) out[i] += evaluation.share * (room[i] - out[i]);
}

std::optional<Evaluation> evaluation_of(const Rule& rule) {
  if (group_options(rule).average_decay) return Evaluation{StateLayout::kAverageName};
  return definition_of(rule).evaluation(rule);
}

}  // namespace spanstep::internal
