// The weights to evaluate.

#include "exec/overlap.h"
#include "exec/views.h"
#include "optimizer/registry.h"
#include "simd/array_copy.h"

namespace spanstep::internal {

void Registry::average(ParamId param, const std::function<Operand(const Parameter&)>& out) {
  constexpr std::int64_t kBatch = 1 << 16;
  const FloatMode mode(FloatMode::keep);
  auto id = static_cast<std::int64_t>(param);
  Operand target;
  Evaluation evaluation;
  bool is_in_place = false;
  std::vector<double> room;
  catalog.execution->begin({"average", {{"the parameter", &id}}}, [&] {
    bindings.refresh(bindings.bound().subspan(catalog.index_of(param), 1));
    catalog.check_undamaged();
    const Parameter& own = catalog.params[id];
    const View& weights = own.binding.weights;
    const Subject subject = {"average", own.name};
    const Rule& rule = catalog.group_of(own).rule;
    if (!evaluation_of(rule)) fail(subject, ": there is none, as its group's average_decay is off");
    evaluation = own.state.evaluation(rule, weights);
    if (evaluation.uses_weights()) own.check_bound();
    target = out(own);
    check_writable(target.view(), subject, Float64::taken);
    check_same_shape(target.view(), weights, subject);
    check_apart(target.place(), own.state.tensors(), subject, own.name);
    bindings.memory().check_free(target.place(), "average", id, true);
    is_in_place = target.is_same(bindings.operand(id, Bindings::Use::weights));
    if (!is_in_place && overlaps(target.place(), own.places.weights))
      fail(subject, ": it shares memory with the weights without being the same view");
    room.resize(2 * std::min(kBatch, weights.size()));
  });

  Parameter& own = catalog.params[id];
  const auto write = [&] {
    for (const StatePart& part : own.state.parts()) {
      const View to = part.shard.of(target.view());
      for (std::int64_t first = 0; first < to.size(); first += kBatch) {
        const std::span values = std::span(room).first(std::min(kBatch, to.size() - first));
        if (part.is_here) {
          ParamState::evaluate(part, evaluation, own.binding.weights, first, values,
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
  exchange_copy(target, own.folding, Direction::to_view, catalog.isa);
  if (is_in_place && evaluation.share != 1) own.state.note_average_in(target.view());
}

}  // namespace spanstep::internal
