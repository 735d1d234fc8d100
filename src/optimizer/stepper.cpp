#include "optimizer/stepper.h"

#include <cmath>

#include "base/names.h"
#include "engine/options.h"
#include "engine/step.h"

namespace spanstep::internal {

using Use = Places::Use;

void Stepper::catch_up() {
  if (bound_.size() != catalog_.params.size()) needs_.reset();
  bound_.resize(catalog_.params.size());
  sums_.resize(bound_.size());
  memory.resize();
  catalog_.take_changes([this](Parameter& param, Change change) {
    memory.update(param, change);
    BoundParam& known = bound_[param.slot];
    if (change == Change::gradient_address) {  // As in every step of many hosts.
      known.sweep.grid.data = known.gradient.data =
          static_cast<std::byte*>(param.places.operand(Use::gradient).view().data);
      return;
    }
    const Group& group = catalog_.group_of(param);
    BoundParam fresh(group.rule, group.precision, param.places.step_views(), param.state.tensors());
    fresh.id = param.id;
    fresh.slot = param.slot;
    fresh.identity = hash_name(param.name);
    if (known.id != fresh.id || known.scratch != fresh.scratch) needs_.reset();
    known = fresh;
  });
}

std::span<BoundParam> Stepper::refresh(const Parameter* only) {
  const std::size_t first = only == nullptr ? 0 : only->slot;
  const std::size_t count = only == nullptr ? catalog_.params.size() : 1;
  for (const auto& param : std::span(catalog_.params).subspan(first, count)) {
    if (param->places.locate) {
      const auto [weights, gradient] = param->places.locate();
      catalog_.bind(*param, Use::weights, weights, true);
      catalog_.bind(*param, Use::gradient, gradient.view, gradient.writable);
    }
    if (!param->places.is_plain())
      param->places.exchange(Use::weights, Direction::from_view, catalog_.isa);
  }
  catch_up();
  return std::span(bound_).subspan(first, count);
}

ScratchNeeds Stepper::needs() const {
  ScratchNeeds result;
  for (const auto& param : catalog_.params)
    result.add(catalog_.group_of(*param).rule, param->weights());
  for (const Shard& shard : catalog_.execution->shards()) {
    if (shard.rank != catalog_.execution->rank) continue;
    const Parameter& param = *catalog_.params[shard.param];
    result.add(catalog_.group_of(param).rule, shard.of(param.weights()), &shard);
  }
  return result;
}

void Stepper::set_scratch(std::span<std::byte> bytes) {
  if (!bytes.empty()) {
    needs().check(bytes, threads.workers());
    own_scratch_ = {};
  }
  host_scratch_ = bytes;
  memory.set_scratch(bytes);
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
  for (const BoundParam& bound : refresh()) {
    owner_of(bound).places.check_gradient_writable();
    if (bound.is_sparse) catalog_.note_change(bound.slot);  // It points to the sums of the rows.
  }
  catch_up();
  memory.check_all();
  reserve_scratch();
  zero_gradients(context_for({}), bound_);
  for (const auto& param : catalog_.params)
    param->places.exchange(Use::gradient, Direction::to_view, catalog_.isa);
}

void Stepper::ready_to_move(std::span<BoundParam> chosen) {
  for (BoundParam& bound : chosen) {
    Parameter& param = owner_of(bound);
    // If it is divided, another rank's gradient may move it.
    if (bound.is_idle() && param.state.is_whole()) continue;
    if (param.state.lacks_count()) param.state.check_count(*bound.rule, param.name);
    if (param.places.is_plain()) continue;
    param.places.check_bound();
    if (param.places.step_views().output.rank > 0 && param.state.has_average_in(param.weights())) {
      fail(Subject{"weights", param.name},
           ": they hold their average, and a step with an output cannot turn them back");
    }
    param.places.read_gradient(bound, catalog_.isa);
  }
}

StepReport Stepper::inspect(const StepContext& context, std::span<BoundParam> work, bool guards) {
  measure_gradients(context, work, true);
  Sums sums = judge_gradients(work, context.settings.grad_scale);
  catalog_.execution->combine({&sums, 1});
  StepReport result = {.grad_norm = std::sqrt(sums.gradient) * context.settings.grad_scale};
  if (guards && sums.is_bad()) {
    result.bad_param = sums.bad_param;
    result.bad_param_name = catalog_.param(sums.bad_param).name;
  }
  return result;
}

StepReport Stepper::check_gradients(double grad_scale) {
  StepOptions step = {.grad_scale = grad_scale};
  const Call call = {"check_gradients", fields_of(step)};
  catalog_.execution->begin(call, [&] {
    check("step", call.arguments);
    for (BoundParam& bound : refresh()) owner_of(bound).places.read_gradient(bound, catalog_.isa);
    reserve_scratch();
  });
  const StepContext context = context_for(step);
  return inspect(context, catalog_.execution->work_for(context, bound_), true);
}

void Stepper::record_stats(const StepContext& context, std::span<const BoundParam> chosen,
                           std::span<const BoundParam> work, double grad_scale) {
  if (chosen.empty()) return;
  const std::span<Sums> sums = std::span(sums_).subspan(chosen[0].slot, chosen.size());
  std::ranges::fill(sums, Sums());
  for (const BoundParam& part : work) {
    sums_[part.slot].gradient += part.squared_norm;
    for (int worker = 0; worker < threads.workers(); ++worker) {
      const kernels::ChangeSums* own = context.settings.changes.of(part, worker);
      sums_[part.slot].add({0, own->change, own->weights});
    }
  }
  catalog_.execution->combine(sums);
  for (const BoundParam& whole : chosen) {
    if (!whole.moves) continue;
    const Sums& own = sums_[whole.slot];
    // Rounded, because the last digits of the sums depend on which worker took which task.
    const auto root = [&](double divisor) {
      return own.change == 0 ? 0 : static_cast<float>(std::sqrt(own.change / divisor));
    };
    Parameter& param = owner_of(whole);
    param.stats = {std::sqrt(own.gradient) * grad_scale,
                   root(static_cast<double>(param.weights().size())), root(own.weights)};
  }
}

StepReport Stepper::step(std::optional<ParamId> only, StepOptions step) {
  Execution& execution = *catalog_.execution;
  const OptimizerOptions& options = catalog_.options;
  std::span<BoundParam> chosen;
  Call call = {only ? "step_param" : "step", fields_of(step), only};
  call.arguments.append({{"collect_stats", &step.collect_stats}});
  execution.begin(call, [&] {
    const Parameter* const param = only ? &catalog_.param(*only) : nullptr;
    if (only && options.max_grad_norm) {
      fail(
          "step_param cannot honor max_grad_norm, which needs every gradient; unset it, and "
          "clip through grad_scale");
    }
    check("step", call.arguments);
    catalog_.check_undamaged();
    chosen = refresh(param);
    ready_to_move(chosen);
    only ? memory.check(*param) : memory.check_all();
    if (!only) memory.check_outputs();
    reserve_scratch();
  });

  StepContext context = context_for(step);
  last_report = {};
  has_recalled = false;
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
    if (!part.is_idle()) owner_of(part).state.begin_step(owner_of(part).weights(), part);
  }
  take_step(context, work);
  execution.publish(context);
  for (const BoundParam& whole : chosen) {
    if (!whole.moves) continue;
    Parameter& param = owner_of(whole);
    param.state.end_step();
    if (!param.places.is_plain()) {
      const Use result = param.places.step_views().output.rank > 0 ? Use::output : Use::weights;
      param.places.exchange(result, Direction::to_view, catalog_.isa);
    }
    ++last_report.stepped;
  }
  if (step.collect_stats) record_stats(context, chosen, work, step.grad_scale);
  last_report.applied = true;
  return last_report;
}

}  // namespace spanstep::internal
