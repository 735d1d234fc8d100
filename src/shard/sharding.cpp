#include "shard/sharding.h"

#include <numeric>

#include "exec/views.h"
#include "optimizer/registry.h"
#include "shard/plan.h"

namespace spanstep::internal {
namespace {

View without_data(View view) {
  view.data = nullptr;
  return view;
}

}  // namespace

Sharding::Sharding(Registry& registry, std::unique_ptr<Transport> transport)
    : registry_(registry),
      transport_(std::move(transport)),
      collective_(*transport_),
      traffic_(collective_) {}

std::vector<Shard> Sharding::placed_shards() const {
  std::vector<Shard> result(parts_.size());
  std::ranges::transform(parts_, result.begin(), &Part::shard);
  return result;
}

std::vector<Shard> Sharding::new_shards(const NextRules& next) const {
  if (stepping_.size() == registry_.params.size()) return {};
  std::vector<ParamSpec> specs;
  for (const Parameter& param : registry_.params) {
    const Group& group = registry_.group_of(param);
    const Rule& rule = next.contains(param.group) ? next.at(param.group) : group.rule;
    specs.push_back({rule, param.binding.weights, group.precision});
  }
  return plan_more_shards(specs, collective_.ranks(), placed_shards());
}

std::vector<Shard> Sharding::shards() const {
  std::vector<Shard> result = placed_shards();
  std::ranges::copy(new_shards({}), std::back_inserter(result));
  return result;
}

void Sharding::reserve() {
  traffic_.reserve(parts_.size(), longest_stream_, registry_.options.bucket_bytes);
}

void Sharding::place_new_params(const NextRules& next) {
  if (stepping_.size() == registry_.params.size()) return;
  std::vector<Part> fresh;
  std::vector<std::int64_t> streams;
  collective_.run([&] {
    for (const Shard& shard : new_shards(next)) {
      const Parameter& param = registry_.params[shard.param];
      const Group& group = registry_.group_of(param);
      Part part = {shard, State(group.rule, shard.of(param.binding.weights), group.precision)};
      if (shard.rank == collective_.rank()) {
        part.memory = Buffer(part.state.bytes(), {"state", param.name});
        part.state.place(part.memory.span());
      }
      fresh.push_back(std::move(part));
    }
    streams.resize(collective_.ranks());
    for (const std::vector<Part>* list : {&parts_, &fresh}) {
      for (const Part& part : *list) {
        streams[part.shard.rank] += Traffic::stream_bytes(volume(part.shard.size), DType::f32);
      }
    }
    const std::size_t count = parts_.size() + fresh.size();
    parts_.reserve(count);
    by_rank_.reserve(count);
    jobs_.reserve(count);
    stepping_.reserve(registry_.params.size());
    averages_.reserve(streams[collective_.rank()], {"averaged gradients"});
    traffic_.reserve(count, std::ranges::max(streams), registry_.options.bucket_bytes);
  });
  // All ranks have their memory, so nothing fails from here on.
  std::ranges::move(fresh, std::back_inserter(parts_));
  longest_stream_ = std::ranges::max(streams);
  stepping_.resize(registry_.params.size());
  by_rank_.resize(parts_.size());
  std::iota(by_rank_.begin(), by_rank_.end(), 0);
  std::ranges::sort(by_rank_, {},
                    [&](std::size_t i) { return std::pair(parts_[i].shard.rank, i); });
}

void Sharding::check_rule(GroupId group, const Rule& rule) const {
  for (const Part& part : parts_) {
    const Parameter& param = registry_.params[part.shard.param];
    if (param.group != group) continue;
    check_shard(rule, part.shard.of(param.binding.weights), part.shard, param.name);
  }
}

std::span<Job> Sharding::average_gradients(const Crew& crew, std::span<const Job> candidates) {
  std::ranges::fill(stepping_, 0);
  collective_.gather(
      candidates.size(), [&](std::size_t i) { return candidates[i].plan != nullptr; },
      [&](int, std::size_t i, bool has_gradient) {
        if (has_gradient) stepping_[candidates[i].param] = 1;
      });
  traffic_.clear();
  jobs_.clear();
  for (const std::size_t index : by_rank_) {
    const Shard& shard = parts_[index].shard;
    if (!steps(shard.param)) continue;
    const Parameter& param = registry_.params[shard.param];
    const auto& [weights, gradient, output] = param.binding;
    const ConstView source = shard.of(gradient.rank > 0 ? gradient : without_data(weights));
    const std::int64_t start = traffic_.add(shard.rank, source, DType::f32);
    if (shard.rank != collective_.rank()) continue;
    const View mean(averages_.span().data() + start, DType::f32, source.rank, source.shape, {});
    jobs_
        .emplace_back(registry_.group_of(param).plan,
                      Binding{shard.of(weights), row_major(mean), shard.of(output)},
                      parts_[index].state, &shard)
        .continue_from(registry_.jobs[shard.param]);
  }
  traffic_.average(crew, averages_.span().data());
  return jobs_;
}

void Sharding::combine(Verdict& verdict) {
  const Verdict own = std::exchange(verdict, {});
  collective_.gather(
      1, [&](std::size_t) { return own; },
      [&](int, std::size_t, const Verdict& theirs) { verdict.add(theirs); });
}

void Sharding::combine_sums() {
  collective_.gather(
      stepping_.size(), [&](std::size_t i) { return std::exchange(registry_.params[i].sums, {}); },
      [&](int, std::size_t i, const StatSums& theirs) { registry_.params[i].sums.add(theirs); });
}

void Sharding::publish(const Crew& crew) {
  traffic_.clear();
  for (const std::size_t index : by_rank_) {
    const Shard& shard = parts_[index].shard;
    if (!steps(shard.param)) continue;
    const Binding& binding = registry_.params[shard.param].binding;
    const View result = shard.of(binding.output.rank > 0 ? binding.output : binding.weights);
    traffic_.add(shard.rank, result, result.dtype);
  }
  traffic_.publish(crew);
  for (Job& job : registry_.jobs) job.step += stepping_[job.param];
}

}  // namespace spanstep::internal
