#include "optimizer/stepper.h"

#include <cmath>

#include "engine/options.h"
#include "engine/step.h"

namespace spanstep::internal {

void Stepper::make_room_for(std::size_t params) {
  make_room(sums_, params);
  make_room(stats, params);
}

void Stepper::add(const Rule& rule, const ConstView& weights) {
  sums_.emplace_back();
  stats.emplace_back();
  if (catalog_.execution->is_sharded()) needs_.reset();
  if (needs_) needs_->add(rule, weights);
}

void Stepper::change(const Rule& before, const Rule& after, const ConstView& weights) {
  const RuleDefinition& definition = definition_of(after);
  const Sides sides = sides_of(weights);
  if (weights.size() > 0 && definition.scratch(before, sides) != definition.scratch(after, sides))
    needs_.reset();
}

ScratchNeeds Stepper::needs() const {
  if (needs_) return *needs_;
  ScratchNeeds result;
  for (const Parameter& param : catalog_.params)
    result.add(catalog_.group_of(param).rule, param.binding.weights);
  for (const Shard& shard : catalog_.execution->shards()) {
    if (shard.rank != catalog_.execution->rank()) continue;
    const Parameter& param = catalog_.params[shard.param];
    result.add(catalog_.group_of(param).rule, shard.of(param.binding.weights), &shard);
  }
  return result;
}

void Stepper::set_scratch(std::span<std::byte> memory) {
  if (!memory.empty()) {
    needs().check(memory, threads.workers());
    own_scratch_ = {};
  }
  host_scratch_ = memory;
  bindings_.memory().set_scratch(memory);
}

void Stepper::reserve_scratch() {
  if (!needs_) needs_ = needs();
  if (!host_scratch_.empty()) return needs_->check(host_scratch_, threads.workers());
  own_scratch_.reserve(needs_->bytes(threads.workers()), {"scratch"});
}

StepContext Stepper::context_for(const StepOptions& step) const {
  return {threads,
          {catalog_.isa, step.lr_scale, step.grad_scale, catalog_.options.seed},
          needs_->carve(host_scratch_.empty() ? own_scratch_.span() : host_scratch_,
                        threads.workers())};
}

void Stepper::zero_grad() {
  bindings_.ready_for_zeros();
  reserve_scratch();
  zero_gradients(context_for({}), bindings_.bound());
  for (const BoundParam& param : bindings_.bound())
    bindings_.write_back(param.id, Bindings::Use::gradient);
}

StepReport Stepper::inspect(const StepContext& context, std::span<BoundParam> work, bool guards) {
  measure_gradients(context, work, true);
  GuardResult guard = judge_gradients(work, context.settings.grad_scale);
  catalog_.execution->combine(guard);
  StepReport result = {.grad_norm = std::sqrt(guard.squared_norm) * context.settings.grad_scale};
  if (guards && guard.is_bad()) {
    result.bad_param = ParamId(guard.bad_param);
    result.bad_param_name = catalog_.params[guard.bad_param].name;
  }
  return result;
}

StepReport Stepper::check_gradients(double grad_scale) {
  StepOptions step = {.grad_scale = grad_scale};
  const Call call = {"check_gradients", fields_of(step)};
  catalog_.execution->begin(call, [&] {
    check("step", call.arguments);
    bindings_.ready(bindings_.bound(), false);
    reserve_scratch();
  });
  const StepContext context = context_for(step);
  return inspect(context, catalog_.execution->work_for(context, bindings_.bound()), true);
}

void Stepper::record_stats(const StepContext& context, std::span<const BoundParam> chosen,
                           std::span<const BoundParam> work, double grad_scale) {
  if (chosen.empty()) return;
  const std::span<StatSums> sums = std::span(sums_).subspan(chosen[0].id, chosen.size());
  std::ranges::fill(sums, StatSums());
  for (const BoundParam& part : work) {
    sums_[part.id].gradient += part.squared_norm;
    for (int worker = 0; worker < threads.workers(); ++worker) {
      const kernels::ChangeSums* own = context.settings.changes.of(part, worker);
      sums_[part.id].add({0, own->change, own->weights});
    }
  }
  catalog_.execution->combine(sums);
  for (const BoundParam& whole : chosen) {
    if (!catalog_.execution->steps(whole)) continue;
    const StatSums& own = sums_[whole.id];
    // Rounded, because the last digits of the sums depend on which worker took which task.
    const auto root = [&](double divisor) {
      return own.change == 0 ? 0 : static_cast<float>(std::sqrt(own.change / divisor));
    };
    stats[whole.id] = {std::sqrt(own.gradient) * grad_scale,
                       root(static_cast<double>(catalog_.params[whole.id].binding.weights.size())),
                       root(own.weights)};
  }
}

StepReport Stepper::step(std::optional<ParamId> only, StepOptions step) {
  Execution& execution = *catalog_.execution;
  const OptimizerOptions& options = catalog_.options;
  std::span<BoundParam> chosen = bindings_.bound();
  auto id = static_cast<std::int64_t>(only.value_or(ParamId(0)));
  Call call = {only ? "step_param" : "step", fields_of(step)};
  call.arguments.append({{"collect_stats", &step.collect_stats}, {"the parameter", &id}});
  execution.begin(call, [&] {
    if (only) chosen = chosen.subspan(catalog_.index_of(*only), 1);
    if (only && options.max_grad_norm) {
      fail(
          "step_param cannot honor max_grad_norm, which needs every gradient; unset it, and "
          "clip through grad_scale");
    }
    check("step", call.arguments);
    catalog_.check_undamaged();
    bindings_.ready(chosen, true);
    only ? bindings_.memory().check(id) : bindings_.memory().check_all();
    if (!only) bindings_.memory().check_outputs(execution.is_sharded());
    reserve_scratch();
  });

  StepContext context = context_for(step);
  last_report = {};
  const std::span<BoundParam> work = execution.work_for(context, chosen);
  if (options.check_finite || options.max_grad_norm) {
    last_report = inspect(context, work, options.check_finite);
    if (last_report.bad_param) return last_report;
  } else if (step.collect_stats || std::ranges::any_of(work, &BoundParam::needs_norm)) {
    measure_gradients(context, work, step.collect_stats);
  }
  if (options.max_grad_norm) {
    context.settings.grad_scale *=
        std::min(1.0, *options.max_grad_norm / (*last_report.grad_norm + 1e-6));
  }
  if (step.collect_stats) {
    std::fill_n(context.scratch.changes, threads.workers() * work.size(), kernels::ChangeSums());
    context.settings.changes = {context.scratch.changes, work.data(), work.size()};
  }

  for (BoundParam& part : work) {
    Parameter& param = catalog_.params[part.id];
    if (!part.is_idle()) param.state.begin_step(param.binding, part);
  }
  take_step(context, work);
  execution.publish(context);
  for (const BoundParam& whole : chosen) {
    if (!execution.steps(whole)) continue;
    Parameter& param = catalog_.params[whole.id];
    param.state.end_step();
    bindings_.write_back(
        whole.id, param.binding.output.rank > 0 ? Bindings::Use::output : Bindings::Use::weights);
    execution.param_changed(whole.id);
    ++last_report.stepped;
  }
  if (step.collect_stats) record_stats(context, chosen, work, step.grad_scale);
  last_report.applied = true;
  return last_report;
}

}  // namespace spanstep::internal
