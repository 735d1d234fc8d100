#include "engine/options.h"
#include "engine/rule_json.h"
#include "exec/views.h"
#include "optimizer/registry.h"

namespace spanstep {

using namespace internal;

std::string Optimizer::describe() const {
  const Catalog& catalog = registry_->catalog;
  Json::Array groups;
  for (const Group& group : catalog.groups)
    groups.push_back(rule_json(group.rule, group.precision));
  Json::Array params;
  for (const Parameter& param : catalog.params) {
    const View& weights = param.binding.weights;
    Json::Array shape;
    for (const std::int64_t side : param.folding.shape()) shape.push_back({side});
    params.push_back(
        {Json::Object{{"name", {param.name}},
                      {"group", {std::uint64_t{param.group}}},
                      {"shape", {shape}},
                      {"dtype", {std::string(name_of(weights.dtype))}},
                      {"steps", {param.state.steps()}},
                      {"state_bytes", {std::uint64_t{param.state.tensors().bytes()}}}}});
  }
  Json::Object all = {{"version", {std::string(version())}},
                      {"isa", {std::string(name_of(catalog.isa))}},
                      {"options", to_json(fields_of(bindable(catalog.options)))}};
  all["groups"] = {std::move(groups)};
  all["params"] = {std::move(params)};
  return Json{std::move(all)}.dump();
}

}  // namespace spanstep
