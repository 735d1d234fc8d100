#include "spanstep/update.h"

#include "engine/gradients.h"
#include "engine/options.h"
#include "engine/state_check.h"
#include "engine/step.h"
#include "exec/cpu.h"
#include "exec/views.h"
#include "shard/plan.h"

namespace spanstep::internal {
namespace {

/// A caller that has a part is itself one of the host's threads.
Threads threads_for(const UpdateOptions& options) {
  check("update", fields_of(bindable(options)));
  if (options.part >= options.parts) {
    fail("update: part is ", options.part, ", but must be below parts, ", options.parts);
  }
  return options.parts > 1 ? Threads(1, nullptr) : Threads(options.threads, options.executor);
}

ScratchNeeds needs_of(const Rule& rule, const ConstView& weights, const Shard* shard) {
  validate(rule);
  check_shape(weights, {"weights"}, Float64::taken);
  if (shard == nullptr) {
    check_fit(rule, weights, {});
  } else {
    check_shard(rule, weights, *shard, {});
  }
  ScratchNeeds needs;
  needs.add(rule, weights, shard);
  return needs;
}

}  // namespace
}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

std::size_t scratch_bytes(const Rule& rule, const ConstView& weights,
                          const UpdateOptions& options) {
  return needs_of(rule, weights, options.shard).bytes(threads_for(options).workers());
}

bool update(const Rule& rule, const View& weights, const ConstView& gradient, const State& state,
            std::span<std::byte> scratch, std::int64_t step, const UpdateOptions& options) {
  const Threads threads = threads_for(options);
  const ScratchNeeds needs = needs_of(rule, weights, options.shard);
  if (step < 1) fail("update: step is ", step, ", but counts from 1");
  check_writable(weights, {"weights"}, Float64::taken);
  check_shape(gradient, {"gradient"}, Float64::taken);
  const Binding binding = {weights, gradient, options.output};
  check_state(state, rule, weights, options.precision, {});
  check_binding(binding, state, {});
  if (options.parts > 1 && options.check_finite && same_view(options.output, gradient)) {
    fail(
        "update: with parts, check_finite would read a gradient that other parts overwrite as "
        "their output; turn it off, or give the output its own memory");
  }
  const StepContext context = {
      threads,
      {resolve(options.isa), options.lr_scale, options.grad_scale, options.seed},
      needs.carve(scratch, threads.workers())};

  BoundParam param(rule, options.precision, binding, state, options.shard);
  param.step = step - 1;
  param.starting[StateLayout::kAverage] = step > 1 && param.average.data != nullptr;
  const std::span params(&param, 1);
  if (options.check_finite || options.part == 0)
    measure_gradients(context, params, options.check_finite);
  if (options.check_finite && judge_gradients(params, options.grad_scale).is_bad()) return false;
  take_step(context, params, {options.part, options.parts});
  return true;
}

}  // namespace spanstep
