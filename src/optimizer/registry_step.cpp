// The registry's passes over its parameters.

#include <cmath>

#include "engine/options.h"
#include "engine/step.h"
#include "optimizer/registry.h"

namespace spanstep::internal {

ScratchNeeds Registry::scratch_needs() const {
  if (needs_) return *needs_;
  ScratchNeeds result;
  for (const Parameter& entry : params_)
    result.add(groups_[entry.group].rule, entry.binding.weights);
  for (const Shard& shard : sharding_ ? sharding_->shards() : std::vector<Shard>()) {
    if (shard.rank != sharding_->collective().rank()) continue;
    const Parameter& entry = params_[shard.param];
    result.add(groups_[entry.group].rule, shard.of(entry.binding.weights), &shard);
  }
  return result;
}

std::size_t Registry::scratch_bytes() const { return scratch_needs().bytes(threads_.workers()); }

void Registry::set_scratch(std::span<std::byte> memory) {
  if (!memory.empty()) {
    static_cast<void>(scratch_needs().carve(memory, threads_.workers()));
    own_scratch_ = {};
  }
  host_scratch_ = memory;
  memory_map_.set_scratch(memory);
}

void Registry::reserve_scratch() {
  if (!needs_) needs_ = scratch_needs();
  if (host_scratch_.empty()) {
    own_scratch_.reserve(needs_->bytes(threads_.workers()), {"scratch"});
  } else {
    static_cast<void>(needs_->carve(host_scratch_, threads_.workers()));
  }
}

StepContext Registry::context_for(const StepOptions& step) const {
  return {threads_,
          {isa_, step.lr_scale, step.grad_scale, options_.seed},
          needs_->carve(host_scratch_.empty() ? own_scratch_.span() : host_scratch_,
                        threads_.workers())};
}

template <class MakeCall, class Checks>
void Registry::begin(MakeCall make_call, Checks checks) {
  const auto prepare = [&] {
    checks();
    reserve_scratch();
  };
  if (!sharding_) return prepare();
  sharding_->agree(make_call(), prepare);
  sharding_->place_new_params();
}

void Registry::zero_grad() {
  relocate(bound_);
  for (std::size_t id = 0; id < params_.size(); ++id) {
    const Parameter& entry = params_[id];
    if (entry.binding.is_sparse) rebuild(id);  // From the sums back to the caller's values.
    if (entry.binding.gradient.rank > 0 && !entry.gradient_is_writable) {
      fail("zero_grad: the ", Subject{"gradient", entry.name}, " was bound as const");
    }
  }
  memory_map_.check_all();
  reserve_scratch();
  zero_gradients(context_for({}), bound_);
}

StepReport Registry::inspect(const StepContext& context, std::span<BoundParam> work, bool guards) {
  measure_gradients(context, work, true);
  GuardResult guard = judge_gradients(work, context.settings.grad_scale);
  if (sharding_) sharding_->combine(std::span(&guard, 1));
  StepReport result = {.grad_norm = std::sqrt(guard.squared_norm) * context.settings.grad_scale};
  if (guards && guard.is_bad()) {
    result.bad_param = ParamId(guard.bad_param);
    result.bad_param_name = params_[guard.bad_param].name;
  }
  return result;
}

StepReport Registry::check_gradients(double grad_scale) {
  StepOptions step = {.grad_scale = grad_scale};
  begin(
      [&] {
        return Call{"check_gradients", fields_of(step)};
      },
      [&] {
        check("step", fields_of(step));
        ready(bound_, false);
      });
  const StepContext context = context_for(step);
  return inspect(context, sharding_ ? sharding_->average_gradients(context, bound_) : bound_, true);
}

bool Registry::has_stepped(const BoundParam& param) const {
  return sharding_ ? sharding_->steps(param.id) : !param.is_idle();
}

void Registry::record_stats(const StepContext& context, std::span<const BoundParam> chosen,
                            std::span<const BoundParam> work, double grad_scale) {
  if (chosen.empty()) return;
  const std::span<StatSums> sums = std::span(sums_).subspan(chosen[0].id, chosen.size());
  std::ranges::fill(sums, StatSums());
  for (const BoundParam& part : work) {
    sums_[part.id].gradient += part.squared_norm;
    for (int worker = 0; worker < threads_.workers(); ++worker) {
      const kernels::ChangeSums* own = context.settings.changes.of(part, worker);
      sums_[part.id].add({0, own->change, own->weights});
    }
  }
  if (sharding_) sharding_->combine(sums);
  for (const BoundParam& whole : chosen) {
    if (!has_stepped(whole)) continue;
    const StatSums& own = sums_[whole.id];
    // Rounded, because the last digits of the sums depend on which worker took which task.
    const auto root = [&](double divisor) {
      return own.change == 0 ? 0 : static_cast<float>(std::sqrt(own.change / divisor));
    };
    Parameter& entry = params_[whole.id];
    entry.stats = {std::sqrt(own.gradient) * grad_scale,
                   root(static_cast<double>(entry.binding.weights.size())), root(own.weights)};
  }
}

StepReport Registry::step(std::optional<ParamId> only, StepOptions step) {
  std::span<BoundParam> chosen = bound_;
  auto id = static_cast<std::int64_t>(only.value_or(ParamId(-1)));
  begin(
      [&] {
        return Call{only ? "step_param" : "step",
                    fields_of(step).append(
                        {{"collect_stats", &step.collect_stats}, {"the parameter", &id}})};
      },
      [&] {
        if (only) chosen = chosen.subspan(index_of(*only), 1);
        if (only && options_.max_grad_norm) {
          fail(
              "step_param cannot honor max_grad_norm, which needs every gradient; unset it, and "
              "clip through grad_scale");
        }
        check("step", fields_of(step));
        check_undamaged();
        ready(chosen, true);
        if (only) return memory_map_.check(id);
        memory_map_.check_all();
        memory_map_.check_outputs(sharding_ != nullptr);
      });

  StepContext context = context_for(step);
  report_ = {};
  const std::span<BoundParam> work =
      sharding_ ? sharding_->average_gradients(context, chosen) : chosen;
  if (options_.check_finite || options_.max_grad_norm) {
    report_ = inspect(context, work, options_.check_finite);
    if (report_.bad_param) return report_;
  } else if (step.collect_stats || std::ranges::any_of(work, &BoundParam::needs_norm)) {
    measure_gradients(context, work, step.collect_stats);
  }
  if (options_.max_grad_norm) {
    context.settings.grad_scale *=
        std::min(1.0, *options_.max_grad_norm / (*report_.grad_norm + 1e-6));
  }
  if (step.collect_stats) {
    std::fill_n(context.scratch.changes, threads_.workers() * work.size(), kernels::ChangeSums());
    context.settings.changes = {context.scratch.changes, work.data(), work.size()};
  }

  for (const BoundParam& whole : blank_count_ > 0 ? chosen : std::span<BoundParam>()) {
    if (whole.step == 0 && has_stepped(whole)) wake(whole.id);
  }
  report_.stepped = take_step(context, work);
  if (sharding_) {
    report_.stepped =
        std::ranges::count_if(chosen, [&](const BoundParam& whole) { return has_stepped(whole); });
    sharding_->publish(context);
    for (const BoundParam& whole : chosen) {
      if (has_stepped(whole)) set_step_count(whole.id, whole.step + 1);
    }
  }
  if (step.collect_stats) record_stats(context, chosen, work, step.grad_scale);
  report_.applied = true;
  return report_;
}

}  // namespace spanstep::internal
