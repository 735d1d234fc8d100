// The weights to evaluate.

#include "exec/overlap.h"
#include "exec/views.h"
#include "optimizer/registry.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {

void Registry::average(ParamId param, const std::function<View(const Parameter&)>& out) {
  constexpr std::int64_t kBatch = 1 << 16;
  const FloatMode mode(FloatMode::keep);
  auto id = static_cast<std::int64_t>(param);
  View target;
  std::optional<Evaluation> evaluation;
  std::vector<double> room;
  catalog.execution->begin({"average", {{"the parameter", &id}}}, [&] {
    bindings.relocate(bindings.bound().subspan(catalog.index_of(param), 1));
    catalog.check_undamaged();
    const Parameter& own = catalog.params[id];
    const View& weights = own.binding.weights;
    const Subject subject = {"average", own.name};
    evaluation = evaluation_of(catalog.group_of(own).rule);
    if (!evaluation) fail(subject, ": there is none, as its group's average_decay is off");
    if (evaluation->share != 1 || own.state.steps() == 0) own.check_bound();
    target = out(own);
    check_writable(target, subject, Float64::taken);
    check_same_shape(target, weights, subject);
    check_apart(target, own.state.tensors(), subject, own.name);
    bindings.memory().check_free(target, "average", id, true);
    if (!same_view(target, weights) && overlaps(target, weights))
      fail(subject, ": it shares memory with the weights without being the same view");
    room.resize(2 * std::min(kBatch, weights.size()));
  });

  const Parameter& own = catalog.params[id];
  const auto write = [&] {
    for (const StatePart& part : own.state.parts()) {
      const View to = part.shard.of(target);
      for (std::int64_t first = 0; first < to.size(); first += kBatch) {
        const std::span values = std::span(room).first(std::min(kBatch, to.size() - first));
        if (part.is_here) {
          own.state.read_average(part, *evaluation, own.binding.weights, first, values,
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
}

}  // namespace spanstep::internal
