#include "engine/options.h"
#include "engine/rule_json.h"
#include "exec/views.h"
#include "optimizer/registry.h"

namespace spanstep {

using namespace internal;

std::string Optimizer::describe() const {
  const Catalog& catalog = registry_->catalog;
  Json::Array groups;
  Json::Array pairs;
  for (const Group& group : catalog.groups) {
    if (group.partner) pairs.push_back({std::uint64_t{groups.size()}});
    groups.push_back(rule_json(group.rule, group.precision));
  }
  Json::Array params;
  for (const ParamId id : this->params()) {
    const Parameter& param = catalog.param(id);
    const View& weights = param.weights();
    Json::Array shape;
    for (const std::int64_t side : param.places.folding().shape()) shape.push_back({side});
    Json::Array seen_as;
    for (int axis = 0; axis < weights.rank; ++axis) seen_as.push_back({weights.shape[axis]});
    params.push_back(
        {Json::Object{{"id", {static_cast<std::int64_t>(id)}},
                      {"name", {param.name}},
                      {"group", {std::uint64_t{param.group}}},
                      {"shape", {shape}},
                      {"seen_as", {seen_as}},
                      {"dtype", {std::string(name_of(weights.dtype))}},
                      {"steps", {param.state.steps()}},
                      {"state_bytes", {std::uint64_t{param.state.tensors().bytes()}}}}});
  }
  Json::Object all = {{"version", {std::string(version())}},
                      {"isa", {std::string(name_of(catalog.isa))}},
                      {"options", to_json(fields_of(bindable(catalog.options)))}};
  all["groups"] = {std::move(groups)};
  all["matrix_groups"] = {std::move(pairs)};
  all["params"] = {std::move(params)};
  return Json{std::move(all)}.dump();
}

}  // namespace spanstep
