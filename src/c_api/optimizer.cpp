#include "c_api/optimizer.h"

#include "c_api/rule.h"
#include "engine/options.h"
#include "engine/rule_json.h"
#include "optimizer/recipe_json.h"

using namespace spanstep;
using namespace spanstep::internal;
using namespace spanstep::internal::c_api;

OptimizerOptions c_api::parse_options(const char* json, OptimizerOptions options) {
  JsonOptions("optimizer", json).read("optimizer", fields_of(options));
  return options;
}

namespace {

std::string_view name_from(const char* name) { return &required(name, "name"); }

StepOptions step_options(const spanstep_step_options* options) {
  return options == nullptr
             ? StepOptions()
             : StepOptions{options->lr_scale, options->grad_scale, options->collect_stats != 0};
}

spanstep_status conclude(const StepReport& result, spanstep_step_report* out) {
  if (out != nullptr) {
    *out = {result.applied ? 1 : 0, result.grad_norm.value_or(-1),
            static_cast<int64_t>(result.bad_param.value_or(ParamId(-1))),
            result.bad_param_name.data()};
  }
  if (!result.bad_param) return SPANSTEP_OK;
  return report(SPANSTEP_SKIPPED, {"the gradient of \"", result.bad_param_name,
                                   "\" holds NaN, Inf or a value whose square overflows"});
}

}  // namespace

spanstep_status spanstep_optimizer_create(const char* options, spanstep_optimizer** out) {
  return guarded([&] {
    required(out, "out") = nullptr;
    *out = new spanstep_optimizer{Optimizer(parse_options(options, {}))};
  });
}

void spanstep_optimizer_destroy(spanstep_optimizer* optimizer) { delete optimizer; }

spanstep_status spanstep_optimizer_set_options(spanstep_optimizer* optimizer, const char* options) {
  return with(optimizer, [&](Optimizer& o) { o.set_options(parse_options(options, o.options())); });
}

spanstep_status spanstep_optimizer_set_executor(spanstep_optimizer* optimizer,
                                                const spanstep_executor* executor) {
  return with(optimizer, [&](Optimizer& o) {
    auto adapter = std::make_unique<HostExecutor>(executor);
    OptimizerOptions options = o.options();
    options.executor = adapter->or_null();
    o.set_options(options);
    optimizer->executor = std::move(adapter);
  });
}

spanstep_status spanstep_optimizer_add_group(spanstep_optimizer* optimizer, const char* rule,
                                             int64_t* group) {
  return with(optimizer, [&](Optimizer& o) {
    Precision precision;
    const Rule parsed = parse_rule({"group", rule}, precision);
    give(o.add_group(parsed, precision), group);
  });
}

spanstep_status spanstep_optimizer_add_groups(spanstep_optimizer* optimizer, const char* rule,
                                              const char* partner, int64_t* matrix_group,
                                              int64_t* partner_group) {
  return with(optimizer, [&](Optimizer& o) {
    Precision precision;
    const Rule first = parse_rule({"rule", rule}, precision);
    Precision partners = precision;
    const Rule second = parse_rule({"partner", partner}, partners);
    if (partners != precision) fail("partner: its state_dtype and half_weights must be the rule's");
    const RecipeGroups groups = o.add_groups(first, second, precision);
    give(groups.matrix, matrix_group);
    give(groups.partner, partner_group);
  });
}

spanstep_status spanstep_optimizer_add_recipe(spanstep_optimizer* optimizer, const char* recipe,
                                              int64_t* matrix_group, int64_t* partner_group) {
  return with(optimizer, [&](Optimizer& o) {
    Precision precision;
    const Recipe parsed = parse_recipe(recipe, precision);
    const RecipeGroups groups = o.add_recipe(parsed, precision);
    give(groups.matrix, matrix_group);
    give(groups.partner, partner_group);
  });
}

spanstep_status spanstep_optimizer_set_rule(spanstep_optimizer* optimizer, int64_t group,
                                            const char* rule) {
  return with(optimizer, [&](Optimizer& o) {
    o.set_rule(GroupId(group),
               amend_rule(o.rule(GroupId(group)), o.precision(GroupId(group)), rule));
  });
}

spanstep_status spanstep_optimizer_get_rule(spanstep_optimizer* optimizer, int64_t group,
                                            const char** rule) {
  return with(optimizer, [&](Optimizer& o) {
    optimizer->text = rule_json(o.rule(GroupId(group)), o.precision(GroupId(group))).dump();
    required(rule, "rule") = optimizer->text.c_str();
  });
}

spanstep_status spanstep_optimizer_describe(spanstep_optimizer* optimizer, const char** json) {
  return with(optimizer, [&](const Optimizer& o) {
    optimizer->text = o.describe();
    required(json, "json") = optimizer->text.c_str();
  });
}

spanstep_status spanstep_optimizer_add_param(spanstep_optimizer* optimizer, int64_t group,
                                             const char* name, const spanstep_view* weights,
                                             int64_t* param) {
  return with(optimizer, [&](Optimizer& o) {
    give(o.add(GroupId(group), name_from(name), view_of(weights, "weights")), param);
  });
}

spanstep_status spanstep_optimizer_add_param_with_state(spanstep_optimizer* optimizer,
                                                        int64_t group, const char* name,
                                                        const spanstep_view* weights,
                                                        const spanstep_state* state,
                                                        int64_t* param) {
  return with(optimizer, [&](Optimizer& o) {
    const auto id = GroupId(group);
    const View view = view_of(weights, "weights");
    const State needed(o.rule(id), view, o.precision(id));
    give(o.add(id, name_from(name), view, {}, with_views(needed, state)), param);
  });
}

spanstep_status spanstep_optimizer_remove(spanstep_optimizer* optimizer, int64_t param) {
  return with(optimizer, [&](Optimizer& o) { o.remove(ParamId(param)); });
}

spanstep_status spanstep_optimizer_reset(spanstep_optimizer* optimizer, int64_t param) {
  return with(optimizer, [&](Optimizer& o) { o.reset(ParamId(param)); });
}

spanstep_status spanstep_optimizer_find_param(const spanstep_optimizer* optimizer, const char* name,
                                              int64_t* param) {
  return with(optimizer, [&](const Optimizer& o) {
    const std::optional<ParamId> id = o.find(name_from(name));
    if (!id) fail("no parameter is named \"", name, '"');
    give(*id, param);
  });
}

spanstep_status spanstep_optimizer_get_state(const spanstep_optimizer* optimizer, int64_t param,
                                             spanstep_state* state, int64_t* step_count) {
  return with(optimizer, [&](const Optimizer& o) {
    give(o.step_count(ParamId(param)), step_count);
    if (state != nullptr) *state = to_c(o.state(ParamId(param)));
  });
}

spanstep_status spanstep_optimizer_set_step_count(spanstep_optimizer* optimizer, int64_t param,
                                                  int64_t steps) {
  return with(optimizer, [&](Optimizer& o) { o.set_step_count(ParamId(param), steps); });
}

spanstep_status spanstep_optimizer_scratch_bytes(const spanstep_optimizer* optimizer,
                                                 int64_t* bytes) {
  return with(optimizer,
              [&](const Optimizer& o) { give(o.scratch_bytes(), &required(bytes, "bytes")); });
}

spanstep_status spanstep_optimizer_set_scratch(spanstep_optimizer* optimizer, void* memory,
                                               int64_t bytes) {
  return with(optimizer, [&](Optimizer& o) { o.set_scratch(bytes_of(memory, bytes, "scratch")); });
}

spanstep_status spanstep_optimizer_step(spanstep_optimizer* optimizer,
                                        const spanstep_step_options* options,
                                        spanstep_step_report* report) {
  return with(optimizer,
              [&](Optimizer& o) { return conclude(o.step(step_options(options)), report); });
}

spanstep_status spanstep_optimizer_step_param(spanstep_optimizer* optimizer, int64_t param,
                                              const spanstep_step_options* options,
                                              spanstep_step_report* report) {
  return with(optimizer, [&](Optimizer& o) {
    return conclude(o.step_param(ParamId(param), step_options(options)), report);
  });
}

spanstep_status spanstep_optimizer_stepped(const spanstep_optimizer* optimizer, int64_t* count) {
  return with(optimizer,
              [&](const Optimizer& o) { required(count, "count") = o.last_report().stepped; });
}

spanstep_status spanstep_optimizer_check_gradients(spanstep_optimizer* optimizer, double grad_scale,
                                                   spanstep_step_report* report) {
  return with(optimizer,
              [&](Optimizer& o) { return conclude(o.check_gradients(grad_scale), report); });
}

spanstep_status spanstep_optimizer_zero_grad(spanstep_optimizer* optimizer) {
  return with(optimizer, [](Optimizer& o) { o.zero_grad(); });
}

spanstep_status spanstep_optimizer_get_stats(const spanstep_optimizer* optimizer, int64_t param,
                                             spanstep_param_stats* stats) {
  return with(optimizer, [&](const Optimizer& o) {
    const std::optional<ParamStats> found = o.stats(ParamId(param));
    if (!found) fail("no step with collect_stats has moved \"", o.name(ParamId(param)), '"');
    required(stats, "stats") = {found->grad_norm, found->update_rms, found->update_ratio};
  });
}
