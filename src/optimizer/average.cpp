// The weights to evaluate.

#include "exec/overlap.h"
#include "optimizer/registry.h"
#include "simd/array_copy.h"

namespace spanstep {

using namespace internal;

namespace {

/// `out(param)` gives the array to write, and may throw.
template <class Out>
void write_average(Registry& registry, ParamId id, Out out) {
  constexpr std::int64_t kBatch = 1 << 16;
  const FloatMode mode(FloatMode::keep);
  Catalog& catalog = registry.catalog;
  Operand target;
  Evaluation evaluation;
  std::vector<double> room;
  catalog.execution->begin({.name = "average", .param = id}, [&] {
    const Parameter& own = catalog.param(id);
    registry.stepper.refresh(&own);
    catalog.check_undamaged();
    const Operand& weights = own.places.operand(Places::Use::weights);
    const Subject subject = {"average", own.name};
    const Rule& rule = catalog.group_of(own).rule;
    if (!evaluation_of(rule)) fail(subject, ": there is none, as its group's average_decay is off");
    evaluation = own.state.evaluation(rule, weights.view());
    if (evaluation.uses_weights()) own.places.check_bound();
    target = Operand().rebound(out(own), own.places.folding(), Operand::Access::write, subject);
    check_writable(target.view(), subject, Float64::taken);
    check_apart(target.callers_memory(), own.state.tensors(), subject, own.name);
    registry.stepper.memory.check_free(target.callers_memory(), "average", own);
    if (!target.is_same(weights) && overlaps(target.callers_memory(), weights.callers_memory()))
      fail(subject, ": it shares memory with the weights without being the same view");
    room.resize(2 * std::min(kBatch, weights.view().size()));
  });

  Parameter& own = catalog.param(id);
  const auto write = [&] {
    for (const StatePart& part : own.state.parts()) {
      const View to = part.shard.of(target.view());
      for (std::int64_t first = 0; first < to.size(); first += kBatch) {
        const std::span values = std::span(room).first(std::min(kBatch, to.size() - first));
        if (part.is_here) {
          ParamState::evaluate(part, evaluation, own.weights(), first, values,
                               std::span(room).last(values.size()), catalog.isa);
        }
        const std::span bytes = std::as_writable_bytes(values);
        catalog.execution->share(bytes, part.shard.rank);
        copy_dense(kernels::memory_kernels(catalog.isa), to, first, first + std::ssize(values),
                   bytes.data(), DType::f64, Direction::to_view);
      }
    }
  };
  catalog.execution->run(std::ref(write));
  exchange_copy(target, own.places.folding(), Direction::to_view, catalog.isa);
  if (evaluation.share != 1) own.state.note_average(target.view(), own.weights());
}

}  // namespace

void Optimizer::average(ParamId param, const View& out) const {
  write_average(*registry_, param,
                [&](const Parameter& own) { return own.as_array(out, true, "average"); });
}

void Optimizer::average_array(ParamId param, const Array& out) const {
  write_average(*registry_, param, [&](const Parameter& /*own*/) { return out; });
}

}  // namespace spanstep
