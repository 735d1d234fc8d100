#include "optimizer/registry.h"

#include "base/names.h"
#include "engine/options.h"
#include "engine/state_check.h"
#include "exec/cpu.h"
#include "exec/views.h"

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

[[noreturn]] void fail_shared(std::string_view name, std::string_view other) {
  fail(Subject{"weights", name}, ": they share memory with those of \"", other,
       "\"; register tied weights once, with the sum of their gradients");
}

template <class T>
void make_room(std::vector<T>& list) {
  if (list.size() == list.capacity()) list.reserve(2 * list.size() + 8);
}

}  // namespace

void Registry::configure(const OptimizerOptions& wanted) {
  check("optimizer", fields_of(bindable(wanted)));
  const Isa resolved = resolve(wanted.isa);
  team = Threads(wanted.threads, wanted.executor);
  isa = resolved;
  options = wanted;
}

std::size_t Registry::index_of(GroupId group) const {
  return index_within(group, groups.size(), "group");
}

std::size_t Registry::index_of(ParamId param) const {
  return index_within(param, params.size(), "parameter");
}

ParamId Registry::add(GroupId group_id, std::string_view name, const View& weights,
                      const Gradient& gradient, const State* host_state) {
  const Group& group = groups[index_of(group_id)];
  check_name(name);
  if (ids.contains(name)) fail("a parameter named \"", name, "\" is already registered");
  check_writable(weights, {"weights", name});
  check_fit(group.rule, weights, name);
  Parameter param = {std::string(name),
                     group_id,
                     {weights, gradient.view},
                     gradient.writable,
                     State(group.rule, weights, group.precision),
                     {}};
  const AddressRange range = address_range(weights);
  for (const Claim& claim : claims) {
    if (!weights_moved && claim.range.meets(range) &&
        overlaps(weights, params[claim.param].binding.weights)) {
      fail_shared(name, params[claim.param].name);
    }
  }
  if (host_state != nullptr) {
    if (sharding) {
      fail_as(ErrorCode::unsupported, Subject{"state", name},
              ": a sharded optimizer holds its own");
    }
    check_state(*host_state, param.state, weights, name);
    param.state = *host_state;
    for (const Parameter& other : params) {
      for (const StateTensor& tensor : param.state.tensors()) {
        if (other.memory.span().empty())
          check_apart(tensor.view, other.state, {tensor.name, name}, other.name);
      }
    }
  } else if (!sharding) {
    param.memory = Buffer(param.state.bytes(), {"state", name});
    param.state.place(param.memory.span());
  }
  check_binding(param.binding, param.state, name);

  const std::size_t index = params.size();
  make_room(jobs);
  make_room(claims);
  params.push_back(std::move(param));
  try {
    ids.emplace(params.back().name, ParamId(index));
  } catch (...) {
    params.pop_back();
    throw;
  }
  claims.push_back({range, index});
  jobs.emplace_back().param = index;
  jobs.back().identity = hash_name(name);
  rebuild_job(index);
  needs.reset();
  return ParamId(index);
}

void Registry::check_rule(GroupId group, const Rule& rule) const {
  const Group& target = groups[index_of(group)];
  if (rule.index() != target.rule.index()) {
    fail("group ", static_cast<std::int64_t>(group), " is ", name_of(target.rule),
         " and cannot become ", name_of(rule));
  }
  validate(rule);
  for (const Parameter& param : params) {
    if (param.group != group) continue;
    check_fit(rule, param.binding.weights, param.name);
    if (!same_tensors(param.state, State(rule, param.binding.weights, target.precision))) {
      fail(name_of(rule), ": the new options would change the ", Subject{"state", param.name},
           "; buffer_capacity, and whether row_norm_beta is on, are fixed once a group has "
           "parameters");
    }
  }
  if (sharding) sharding->check_rule(group, rule);
}

void Registry::adopt_rule(GroupId group, Rule& rule) {
  Group& target = groups[index_of(group)];
  std::swap(target.rule, rule);
  target.plan = Plan(target.rule);
  for (std::size_t index = 0; index < params.size(); ++index) {
    if (params[index].group == group) rebuild_job(index);
  }
  needs.reset();
}

void Registry::check_whole() const {
  if (damaged_count > 0)
    fail_as(ErrorCode::io,
            "a file failed while it was being loaded, and the state is incomplete; load again");
}

void Registry::rebind(std::size_t param, const Binding& binding) {
  check_binding(binding, params[param].state, params[param].name);
  params[param].binding = binding;
  rebuild_job(param);
}

void Registry::rebuild_job(std::size_t param) {
  const Parameter& source = params[param];
  Job job(group_of(source).plan, source.binding, source.state);
  job.continue_from(jobs[param]);
  jobs[param] = job;
}

ScratchNeeds Registry::count_needs() const {
  ScratchNeeds result;
  for (const Parameter& param : params) {
    result.add(group_of(param).plan.method, param.binding.weights);
  }
  for (const Shard& shard : sharding ? sharding->shards() : std::vector<Shard>()) {
    if (shard.rank != sharding->collective().rank()) continue;
    const Parameter& param = params[shard.param];
    result.add(group_of(param).plan.method, shard.of(param.binding.weights), &shard);
  }
  return result;
}

// Not when weights are rebound, but at the next step: until all have moved, one parameter's new
// memory may well be another's old.
void Registry::check_claims() {
  if (!weights_moved) return;
  for (Claim& claim : claims) {
    const Parameter& param = params[claim.param];
    check_binding(param.binding, param.state, param.name);
    claim.range = address_range(param.binding.weights);
  }
  std::ranges::sort(claims, {}, [](const Claim& claim) { return claim.range.begin; });
  for (auto low = claims.begin(); low != claims.end(); ++low) {
    for (auto high = low + 1; high != claims.end() && high->range.begin < low->range.end; ++high) {
      const Parameter& a = params[std::max(low->param, high->param)];
      const Parameter& b = params[std::min(low->param, high->param)];
      if (overlaps(a.binding.weights, b.binding.weights)) fail_shared(a.name, b.name);
    }
  }
  weights_moved = false;
}

}  // namespace spanstep::internal
