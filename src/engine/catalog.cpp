#include "engine/catalog.h"

#include "engine/rule_json.h"
#include "engine/sparse_rows.h"

namespace spanstep::internal {
namespace {

template <class Id>
std::size_t index_within(Id id, std::size_t count, std::string_view kind) {
  if (static_cast<std::uint64_t>(id) >= count) {
    fail(kind, " id is ", static_cast<std::int64_t>(id), ", but this optimizer has ", count, ' ',
         kind, 's');
  }
  return static_cast<std::size_t>(id);
}

/// Such as "; buffer_capacity was 10".
std::string differences(const Rule& before, const Rule& after) {
  std::string result;
  for (const auto& change : changes({}, rule_json(before, {}), rule_json(after, {})))
    result += text("; ", change.option, " was ", change.before);
  return result;
}

}  // namespace

void Parameter::check_bound() const {
  if (binding.weights.data == nullptr && binding.weights.size() > 0)
    fail(Subject{"weights", name}, ": none are bound; call set_weights_array first");
}

std::size_t Catalog::index_of(GroupId group) const {
  return index_within(group, groups.size(), "group");
}

std::size_t Catalog::index_of(ParamId param) const {
  return index_within(param, params.size(), "parameter");
}

std::optional<std::size_t> Catalog::find(std::string_view name) const {
  const auto entry = ids.find(name);
  return entry == ids.end() ? std::nullopt : std::optional(entry->second);
}

bool Catalog::check_rule(std::size_t group, const Rule& rule) const {
  const Group& target = groups[group];
  if (!same_kind(rule, target.rule)) {
    fail("group ", group, " is ", name_of(target.rule), " and cannot become ", name_of(rule));
  }
  validate(rule);
  bool reshapes = false;
  for (const std::size_t id : target.members) {
    const Parameter& param = params[id];
    check_fit(rule, param.binding.weights, param.name);
    if (param.binding.is_sparse) SparseRows::check_rule(rule, param.name);
    execution->check_rule(id, rule);
    const State& now = param.state.tensors();
    const State next(rule, param.binding.weights, target.precision);
    reshapes |= !same_tensors(now, next);
    for (const auto& [label, view] : next.tensors()) {
      const View* kept = find_tensor(now, label);
      if (kept == nullptr || (kept->dtype == view.dtype && same_shape(*kept, view))) continue;
      fail(name_of(rule), ": the new options would change the ", Subject{"state", param.name},
           " from ", tensors_text(now), " to ", tensors_text(next),
           "; a tensor's shape and type are fixed once a group has parameters",
           differences(target.rule, rule));
    }
  }
  return reshapes;
}

void Catalog::check_undamaged() const {
  if (damaged_count == 0) return;
  fail_as(ErrorCode::io,
          "a file failed while it was being loaded, and the state is incomplete; load again");
}

}  // namespace spanstep::internal
