#include "engine/param_state.h"

#include "simd/grid_lines.h"

namespace spanstep::internal {
namespace {

void read_doubles(const ConstView& view, std::int64_t first, std::span<double> out, Isa isa) {
  copy_dense(kernels::memory_kernels(isa), view, first, first + std::ssize(out),
             std::as_writable_bytes(out).data(), DType::f64, Direction::from_view);
}

bool is_all_zeros(const ConstView& view) {
  return all_elements(view, [&](const std::byte* at) { return read_double(at, view.dtype) == 0; });
}

/// Gives a view memory for any strides.
std::shared_ptr<ZeroPages> reserve_view(View& view, const Subject& subject) {
  std::int64_t before = 0;  // Elements in front of the first, by negative strides.
  std::int64_t count = view.size() > 0 ? 1 : 0;
  for (int axis = 0; axis < view.rank && count > 0; ++axis) {
    const std::int64_t reach = (view.shape[axis] - 1) * view.strides[axis];
    before += std::max<std::int64_t>(-reach, 0);
    count += std::abs(reach);
  }
  auto memory = std::make_shared<ZeroPages>(count * size_of(view.dtype), subject);
  view.data = memory->span().data() + before * size_of(view.dtype);
  return memory;
}

StatePart reshaped_part(const StatePart& old, const Rule& rule, const ConstView& weights,
                        const Precision& precision, std::string_view name) {
  StatePart part = {State(rule, weights, precision), old.shard, old.is_here};
  if (!part.is_here) return part;
  // Kernels walk all per-weight tensors with one stride, so new ones take that of those that stay.
  const StateLayout layout(rule, weights, precision);
  const View* leader = nullptr;
  for (const StateSpec& spec : layout.specs) {
    if (leader == nullptr && spec.axes == StateSpec::Axes::weights)
      leader = find_tensor(old.tensors, spec.name);
  }
  const std::span<const StateTensor> before = old.tensors.tensors();
  std::size_t i = 0;
  for (const StateSpec& spec : layout.specs) {
    if (spec.name.empty()) continue;
    View& view = part.tensors.tensors()[i].view;
    const auto kept = std::ranges::find(before, spec.name, &StateTensor::name);
    if (kept != before.end()) {
      view = kept->view;
      part.memory.at(i++) = old.memory.at(kept - before.begin());
    } else {
      if (leader != nullptr && spec.axes == StateSpec::Axes::weights)
        view.strides = leader->strides;
      part.memory.at(i++) = reserve_view(view, {spec.name, name});
    }
  }
  return part;
}

}  // namespace

void StatePart::reserve(std::string_view name) {
  const auto all = std::make_shared<ZeroPages>(tensors.bytes(), Subject{"state", name});
  tensors.place(all->span());
  std::fill_n(memory.begin(), tensors.tensors().size(), all);
  is_here = true;
}

ParamState::ParamState(const Rule& rule, const ConstView& weights, const Precision& precision)
    : whole_{State(rule, weights, precision),
             {.whole = extent_of(weights), .size = extent_of(weights)}} {}

void ParamState::reserve(std::string_view name) {
  whole_.reserve(name);
  is_whole_ = true;
}

void ParamState::borrow(const State& host) {
  whole_.tensors = host;
  whole_.is_here = is_whole_ = lacks_count_ = true;
  expose();
}

void ParamState::require_whole(const Subject& subject, std::string_view what) const {
  if (!is_whole_) fail_as(ErrorCode::unsupported, subject, ": a sharded optimizer ", what);
}

void ParamState::check_count(const Rule& rule, std::string_view name) const {
  if (definition_of(rule).needs(rule).assumed_steps) return;
  for (const auto& [label, view] : tensors().tensors()) {
    if (StateLayout::is_reserved(label) || is_all_zeros(view)) continue;
    fail(Subject{label, name}, ": it is not zeros, but has no step count; call set_step_count, ",
         "with 0 if a new run is to start from these values");
  }
}

void ParamState::reset() {
  for (const StatePart& part : parts()) {
    for (const StateTensor& tensor : part.tensors.tensors()) {
      // Only where it must, so that pages which no step has written stay out of memory.
      const auto clear = [width = size_of(tensor.view.dtype)](std::byte* address) {
        if (std::count(address, address + width, std::byte{0}) < width)
          std::fill_n(address, width, std::byte{0});
        return true;
      };
      if (part.is_here) all_elements(tensor.view, clear);
    }
  }
  restore({});
  is_blank_ = !is_exposed_;
}

ParamState ParamState::reshaped(const Rule& rule, const ConstView& weights,
                                const Precision& precision, std::string_view name) const {
  ParamState next = *this;
  next.whole_ = reshaped_part(whole_, rule, weights, precision, name);
  for (StatePart& part : next.shards_)
    part = reshaped_part(part, rule, part.shard.of(weights), precision, name);
  return next;
}

void ParamState::adopt(ParamState&& next) noexcept {
  has_average_ &= find_tensor(tensors(), StateLayout::kAverageName) != nullptr;
  use_ = ZeroPages::Use::unknown;
  whole_ = std::move(next.whole_);
  // A load may have divided this state since, and then for the new options.
  if (!next.shards_.empty()) shards_ = std::move(next.shards_);
}

bool ParamState::holds(std::string_view tensor) const {
  if (tensor == StateLayout::kMasterName) return !is_blank_ || has_master_;
  if (tensor != StateLayout::kAverageName || is_blank_) return !is_blank_;
  return has_average_ || (whole_.is_here && !is_all_zeros(tensors()[tensor]));
}

void ParamState::expect(ZeroPages::Use use) {
  if (use <= use_) return;
  use_ = use;
  for (const StatePart& part : parts()) {
    for (const std::shared_ptr<ZeroPages>& pages : part.memory) {
      if (pages) pages->expect(use);
    }
  }
}

void ParamState::set_steps(std::int64_t steps) {
  is_blank_ &= steps == 0;
  steps_ = steps;
  lacks_count_ = false;
}

void ParamState::begin_step(const View& weights, BoundParam& work) {
  expect(work.is_sparse ? ZeroPages::Use::scattered : ZeroPages::Use::dense);
  work.step = steps_;
  work.starting.reset();
  // The first step replaces the average whole, so only a later one has to start it.
  work.starting[StateLayout::kAverage] =
      !has_average_ && steps_ > 0 && work.average.data != nullptr;
  work.undoes_average = has_average_in(weights);
}

void ParamState::end_step() {
  set_steps(steps_ + 1);
  has_average_ = true;
  average_in_weights_.reset();
}

void ParamState::restore(const Loaded& loaded) {
  set_steps(loaded.steps);
  is_blank_ &= loaded.is_blank;
  has_master_ = loaded.has_master;
  has_average_ = loaded.has_average;
  average_in_weights_ = loaded.average_in_weights;
}

void ParamState::note_average(const ConstView& view, const ConstView& weights) {
  average_in_weights_ = fingerprints_of(view);
  // Weights that have not been written, and equal it all the same, need no turning back.
  if (view.data != weights.data && has_average_in(weights)) average_in_weights_.reset();
}

Evaluation ParamState::evaluation(const Rule& rule, const ConstView& weights) const {
  const Evaluation own = evaluation_of(rule).value_or(Evaluation());
  if (steps_ == 0 || !holds(own.tensor) || has_average_in(weights)) return {};
  for (const StateSpec& spec : definition_of(rule).state(rule, weights.rank)) {
    if (spec.name != own.tensor || spec.witness.empty()) continue;
    for (const StatePart& part : parts()) {
      if (part.is_here && is_all_zeros(part.tensors[spec.witness])) return {};
    }
  }
  return own;
}

void ParamState::evaluate(const StatePart& part, const Evaluation& evaluation,
                          const ConstView& weights, std::int64_t first, std::span<double> out,
                          std::span<double> room, Isa isa) {
  if (!evaluation.uses_weights())
    return read_doubles(part.tensors[evaluation.tensor], first, out, isa);
  read_doubles(part.shard.of(weights), first, out, isa);
  if (const View* master = find_tensor(part.tensors, StateLayout::kMasterName)) {
    read_doubles(*master, first, room, isa);
    for (std::size_t i = 0; i < out.size(); ++i)
      out[i] = true_weight(out[i], weights.dtype, static_cast<float>(room[i]));
  }
  if (evaluation.tensor.empty()) return;
  read_doubles(part.tensors[evaluation.tensor], first, room, isa);
  for (std::size_t i = 0; i < out.size(); ++i) out[i] = evaluation.of(out[i], room[i]);
}

std::optional<Evaluation> evaluation_of(const Rule& rule) {
  if (group_options(rule).average_decay) return Evaluation{StateLayout::kAverageName};
  return definition_of(rule).evaluation(rule);
}

}  // namespace spanstep::internal
