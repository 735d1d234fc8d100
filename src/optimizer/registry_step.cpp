// The registry's passes over its parameters.
#include "engine/options.h"
#include "engine/step.h"
#include "optimizer/registry.h"

namespace spanstep::internal {

void Registry::reserve_scratch() {
  if (!needs) needs = count_needs();
  if (host_scratch.empty()) {
    own_scratch.reserve(needs->bytes(team.workers()), {"scratch"});
  } else {
    static_cast<void>(needs->carve(host_scratch, team.workers()));
  }
}

Crew Registry::assemble(const StepOptions& step) const {
  return {team,
          {Kernels(isa), step.lr_scale, step.grad_scale, options.seed},
          needs->carve(host_scratch.empty() ? own_scratch.span() : host_scratch, team.workers())};
}

template <class MakeCall, class Checks>
void Registry::begin(MakeCall make_call, Checks checks) {
  const auto prepare = [&] {
    checks();
    reserve_scratch();
  };
  if (!sharding) return prepare();
  sharding->agree(make_call(), prepare);
  sharding->place_new_params();
}

StepReport Registry::inspect(const Crew& crew, std::span<Job> work, bool guards) {
  measure_gradients(crew, work, true);
  Verdict verdict = judge_gradients(work, crew.settings.grad_scale);
  if (sharding) sharding->combine(verdict);
  StepReport result = {.grad_norm = std::sqrt(verdict.squared_norm) * crew.settings.grad_scale};
  if (guards && verdict.is_bad()) {
    result.bad_param = ParamId(verdict.bad_param);
    result.bad_param_name = params[verdict.bad_param].name;
  }
  return result;
}

StepReport Registry::check_gradients(double grad_scale) {
  StepOptions step = {.grad_scale = grad_scale};
  begin(
      [&] {
        return Call{"check_gradients", fields_of(step)};
      },
      [&] { check("step", fields_of(bindable(step))); });
  const Crew crew = assemble(step);
  return inspect(crew, sharding ? sharding->average_gradients(crew, jobs) : jobs, true);
}

void Registry::record_stats(const Crew& crew, std::span<const Job> chosen,
                            std::span<const Job> work, double grad_scale) {
  for (const Job& job : chosen) params[job.param].sums = {};
  for (const Job& job : work) {
    StatSums& sums = params[job.param].sums;
    sums.gradient += job.squared_norm;
    for (int worker = 0; worker < team.workers(); ++worker) {
      const kernels::ChangeSums* part = crew.settings.changes.of(job, worker);
      sums.add({0, part->change, part->weights});
    }
  }
  if (sharding) sharding->combine_sums();
  for (const Job& job : chosen) {
    if (sharding ? !sharding->steps(job.param) : job.plan == nullptr) continue;
    Parameter& param = params[job.param];
    // Rounded, because the last digits of the sums depend on which worker took which task.
    const auto root = [change = param.sums.change](double divisor) {
      return change == 0 ? 0 : static_cast<float>(std::sqrt(change / divisor));
    };
    param.stats = {std::sqrt(param.sums.gradient) * grad_scale,
                   root(static_cast<double>(param.binding.weights.size())),
                   root(param.sums.weights)};
  }
}

StepReport Registry::step(std::optional<ParamId> only, StepOptions step) {
  std::span<Job> chosen = jobs;
  auto id = static_cast<std::int64_t>(only.value_or(ParamId(-1)));
  begin(
      [&] {
        return Call{only ? "step_param" : "step",
                    fields_of(step).append(
                        {{"collect_stats", &step.collect_stats}, {"the parameter", &id}})};
      },
      [&] {
        if (only) chosen = chosen.subspan(index_of(*only), 1);
        if (only && options.max_grad_norm) {
          fail(
              "step_param cannot honor max_grad_norm, which needs every gradient; unset it, and "
              "clip through grad_scale");
        }
        check("step", fields_of(bindable(step)));
        check_whole();
        check_claims();
      });
  Crew crew = assemble(step);
  report = {};
  const std::span<Job> work = sharding ? sharding->average_gradients(crew, chosen) : chosen;
  if (options.check_finite || options.max_grad_norm) {
    report = inspect(crew, work, options.check_finite);
    if (report.bad_param) return report;
  } else if (step.collect_stats || std::ranges::any_of(groups, [](const Group& g) {
               return g.plan.method.memory.capacity > 0;
             })) {
    measure_gradients(crew, work, step.collect_stats);
  }
  if (options.max_grad_norm) {
    crew.settings.grad_scale *= std::min(1.0, *options.max_grad_norm / (*report.grad_norm + 1e-6));
  }
  if (step.collect_stats) {
    std::fill_n(crew.scratch.changes, team.workers() * work.size(), kernels::ChangeSums());
    crew.settings.changes = {crew.scratch.changes, work.data(), work.size()};
  }
  take_step(crew, work);
  if (sharding) sharding->publish(crew);
  if (step.collect_stats) record_stats(crew, chosen, work, step.grad_scale);
  report.applied = true;
  return report;
}

}  // namespace spanstep::internal
