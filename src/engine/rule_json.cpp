#include "engine/rule_json.h"

#include "base/fail.h"
#include "engine/definition.h"

namespace spanstep::internal {

Rule parse_rule(JsonOptions options, Precision& precision, const Fields& more) {
  const std::optional<Json> name = options.take("rule");
  Rule rule = rule_named(name ? &*name : nullptr, options.owner());
  return read_rule(std::move(rule), std::move(options), precision, more);
}

Rule read_rule(Rule rule, JsonOptions options, Precision& precision, const Fields& more) {
  if (const std::optional<Json> name = options.take("rule")) {
    const Rule named = rule_named(&*name, options.owner());
    if (!same_kind(named, rule))
      fail("the group is ", name_of(rule), " and cannot become ", name_of(named));
  }
  const Fields fields = fields_of(rule).append_all(fields_of(precision)).append_all(more);
  options.read(name_of(rule), fields);
  check(name_of(rule), fields);
  return rule;
}

Rule amend_rule(const Rule& rule, const Precision& precision, const char* json) {
  Precision given = precision;
  Rule amended = read_rule(rule, {"group", json}, given);
  if (given != precision)
    fail(name_of(rule), ": a group's state_dtype and half_weights cannot change");
  return amended;
}

Json rule_json(Rule rule, Precision precision) {
  Json json = to_json(fields_of(rule).append_all(fields_of(precision)));
  std::get<Json::Object>(json.value).emplace("rule", Json{std::string(name_of(rule))});
  return json;
}

std::vector<LoadReport::Change> changes(std::optional<GroupId> group, const Json& before,
                                        const Json& after) {
  std::vector<LoadReport::Change> result;
  for (const auto& [name, value] : *before.as<Json::Object>()) {
    if (after.find(name) == nullptr) continue;
    LoadReport::Change change = {group, name, value.dump(), after.find(name)->dump()};
    if (change.before != change.after) result.push_back(std::move(change));
  }
  return result;
}

Json report_json(const LoadReport& report) {
  Json::Array left_out;
  for (const auto& [name, reason] : report.left_out)
    left_out.push_back({Json::Object{{"name", {name}}, {"reason", {reason}}}});
  Json::Array changed;
  for (const auto& [group, option, before, after] : report.changed) {
    changed.push_back(
        {Json::Object{{"group", group ? Json{static_cast<std::int64_t>(*group)} : Json()},
                      {"option", {option}},
                      {"before", parse_json(before, option, ErrorCode::corrupt)},
                      {"after", parse_json(after, option, ErrorCode::corrupt)}}});
  }
  Json::Object metadata;
  for (const auto& [key, value] : report.metadata) metadata[key] = {value};
  return {Json::Object{{"loaded", {report.loaded}},
                       {"weights", {report.weights}},
                       {"left_out", {left_out}},
                       {"changed", {changed}},
                       {"metadata", {metadata}}}};
}

}  // namespace spanstep::internal
