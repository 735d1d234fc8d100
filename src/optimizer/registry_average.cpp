// The weights to evaluate.

#include "checkpoint/state_stream.h"
#include "exec/overlap.h"
#include "exec/views.h"
#include "optimizer/registry.h"

namespace spanstep::internal {
namespace {

Evaluation evaluation_of(const Rule& rule, std::string_view name) {
  if (group_options(rule).average_decay) return {StateLayout::kAverageName};
  const std::optional<Evaluation> own = definition_of(rule).evaluation(rule);
  if (!own) fail(Subject{"average", name}, ": there is none, as its group's average_decay is off");
  return *own;
}

}  // namespace

void Registry::average(ParamId param, const std::function<View(std::size_t)>& out) {
  using checkpoint::StateStream;
  auto id = static_cast<std::int64_t>(param);
  View target;
  Evaluation evaluation;
  std::optional<StateStream> stream;
  Buffer weights;
  const auto prepare = [&] {
    relocate(std::span(bound_).subspan(index_of(param), 1));
    check_undamaged();
    const ParamInfo info = this->param(id);
    const Subject subject = {"average", info.name};
    evaluation = evaluation_of(groups_[info.group].rule, info.name);
    if (info.step == 0) evaluation = {};
    if (evaluation.tensor != StateLayout::kAverageName) info.check_bound();
    target = out(id);
    check_writable(target, subject, Float64::taken);
    check_same_shape(target, info.binding.weights, subject);
    check_apart(target, info.state, subject, info.name);
    memory_map_.check_free(target, "average", id, true);
    if (!same_view(target, info.binding.weights) && overlaps(target, info.binding.weights))
      fail(subject, ": it shares memory with the weights without being the same view");
    stream.emplace(*this);
    weights = Buffer(StateStream::kBufferValues * sizeof(double), subject, Buffer::Fill::none);
  };
  const auto blend = [&](std::int64_t offset, std::span<std::byte> bytes) {
    const kernels::MemoryKernels& memory = kernels::memory_kernels(isa_);
    const std::int64_t first = offset / size_of(DType::f64);
    const std::int64_t count = std::ssize(bytes) / size_of(DType::f64);
    if (evaluation.share != 1) {
      copy_dense(memory, params_[id].binding.weights, first, first + count, weights.span().data(),
                 DType::f64, Direction::from_view);
      const auto* w = reinterpret_cast<const double*>(weights.span().data());
      auto* x = reinterpret_cast<double*>(bytes.data());
      for (std::int64_t i = 0; i < count; ++i) x[i] = w[i] + evaluation.share * (x[i] - w[i]);
    }
    copy_dense(memory, target, first, first + count, bytes.data(), DType::f64, Direction::to_view);
  };
  // With no tensor named, before the first step, the stream gives the weights themselves.
  const auto write = [&] {
    const FloatMode mode(FloatMode::keep);
    stream->move_folded(id, {evaluation.tensor}, DType::f64, Direction::from_view, blend);
  };
  if (!sharding_) {
    prepare();
    return write();
  }
  sharding_->agree({"average", {{"the parameter", &id}}}, prepare);
  sharding_->place_new_params();
  sharding_->collective().run(write);
}

}  // namespace spanstep::internal
