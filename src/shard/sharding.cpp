#include "shard/sharding.h"

#include "exec/views.h"
#include "shard/plan.h"

namespace spanstep::internal {

Sharding::Sharding(const Catalog& catalog, std::unique_ptr<Transport> transport)
    : catalog_(catalog),
      transport_(std::move(transport)),
      collective_(*transport_),
      agreement_(catalog),
      transfer_(collective_) {}

std::span<const Sharding::Placed> Sharding::parts_of(std::size_t param) const {
  const auto start_of = [&](std::size_t id) {
    return std::ranges::lower_bound(parts_, static_cast<std::int64_t>(id), {},
                                    [](const Placed& part) { return part.shard.param; });
  };
  return {start_of(param), start_of(param + 1)};
}

std::optional<StatePart> Sharding::state_part(std::size_t param, std::size_t number) const {
  const std::span<const Placed> parts = parts_of(param);
  if (number >= parts.size()) return {};
  const int owner = parts[number].shard.rank;
  return StatePart{parts[number].state, owner, owner == collective_.rank(),
                   parts[number].shard.first};
}

void Sharding::zero_state(std::size_t param) const {
  for (const Placed& part : parts_of(param)) part.memory.zero();
}

std::vector<Shard> Sharding::placed_shards() const {
  std::vector<Shard> result(parts_.size());
  std::ranges::transform(parts_, result.begin(), &Placed::shard);
  return result;
}

std::vector<Shard> Sharding::new_shards(const NextRules& next) const {
  if (stepping_.size() == catalog_.param_count()) return {};
  std::vector<ParamSpec> specs;
  for (std::size_t id = 0; id < catalog_.param_count(); ++id) {
    const ParamInfo param = catalog_.param(id);
    const GroupInfo group = catalog_.group(param.group);
    specs.push_back({next.contains(param.group) ? next.at(param.group) : group.rule,
                     param.binding.weights, group.precision});
  }
  return plan_more_shards(specs, collective_.ranks(), placed_shards());
}

std::vector<Shard> Sharding::shards() const {
  std::vector<Shard> result = placed_shards();
  std::ranges::copy(new_shards({}), std::back_inserter(result));
  return result;
}

void Sharding::place_new_params(const NextRules& next) {
  if (stepping_.size() == catalog_.param_count()) return;
  std::vector<Placed> fresh;
  std::vector<std::int64_t> streams;
  std::vector<Placed> all;
  collective_.run([&] {
    for (const Shard& shard : new_shards(next)) {
      const ParamInfo param = catalog_.param(shard.param);
      const GroupInfo group = catalog_.group(param.group);
      Placed part = {shard, State(group.rule, shard.of(param.binding.weights), group.precision)};
      if (shard.rank == collective_.rank()) {
        part.memory = Buffer(part.state.bytes(), {"state", param.name},
                             param.is_blank ? Buffer::Fill::none : Buffer::Fill::zeros);
        part.state.place(part.memory.span());
      }
      fresh.push_back(std::move(part));
    }
    streams.resize(collective_.ranks());
    for (const std::vector<Placed>* list : {&parts_, &fresh}) {
      for (const Placed& part : *list) {
        streams[part.shard.rank] +=
            ShardTransfer::stream_bytes(volume(part.shard.size), DType::f32);
      }
    }
    const std::size_t count = parts_.size() + fresh.size();
    all.reserve(count);
    by_rank_.reserve(count);
    active_.reserve(count);
    own_.reserve(count);
    stepping_.reserve(catalog_.param_count());
    averages_.reserve(streams[collective_.rank()], {"averaged gradients"}, Buffer::Fill::none);
    transfer_.reserve(count, std::ranges::max(streams), catalog_.options().bucket_bytes);
  });

  // All ranks have their memory, so nothing fails from here on.
  std::ranges::move(parts_, std::back_inserter(all));
  std::ranges::move(fresh, std::back_inserter(all));
  parts_ = std::move(all);
  longest_stream_ = std::ranges::max(streams);
  stepping_.resize(catalog_.param_count());
  by_rank_.clear();
  for (const Placed& part : parts_) by_rank_.push_back(&part);
  std::ranges::sort(by_rank_, {},
                    [](const Placed* part) { return std::pair(part->shard.rank, part); });
}

void Sharding::check_rule(std::size_t param, const Rule& rule) const {
  const ParamInfo info = catalog_.param(param);
  for (const Placed& part : parts_of(param))
    check_shard(rule, part.shard.of(info.binding.weights), part.shard, info.name);
}

std::span<BoundParam> Sharding::average_gradients(const StepContext& context,
                                                  std::span<const BoundParam> candidates) {
  for (const BoundParam& param : candidates) stepping_[param.id] = 0;
  collective_.gather(
      candidates.size(), [&](std::size_t i) { return !candidates[i].is_idle(); },
      [&](int, std::size_t i, bool has_gradient) {
        if (has_gradient) stepping_[candidates[i].id] = 1;
      });
  active_.clear();
  if (candidates.size() == 1) {
    for (const Placed& part : parts_of(candidates[0].id)) active_.push_back(&part);
  } else {
    active_ = by_rank_;
  }
  std::erase_if(active_, [&](const Placed* part) { return !steps(part->shard.param); });

  transfer_.clear();
  own_.clear();
  for (const Placed* part : active_) {
    const Shard& shard = part->shard;
    const ParamInfo param = catalog_.param(shard.param);
    const View& weights = param.binding.weights;
    const ConstView& gradient = param.binding.gradient;
    const ConstView zeros(nullptr, weights.dtype, weights.rank, weights.shape, weights.strides);
    const ConstView source = shard.of(gradient.rank > 0 ? gradient : zeros);
    const std::int64_t start = transfer_.add(shard.rank, source, DType::f32);
    if (shard.rank != collective_.rank()) continue;
    const View mean(averages_.span().data() + start, DType::f32, source.rank, source.shape, {});
    const GroupInfo group = catalog_.group(param.group);
    own_.emplace_back(group.rule, group.precision,
                      Binding{shard.of(weights), row_major(mean), shard.of(param.binding.output)},
                      part->state, &shard)
        .continue_from(candidates[shard.param - candidates[0].id]);
  }
  transfer_.average(context, averages_.span().data());
  return own_;
}

void Sharding::publish(const StepContext& context) {
  transfer_.clear();
  for (const Placed* part : active_) {
    const Binding& binding = catalog_.param(part->shard.param).binding;
    const View result = part->shard.of(binding.output.rank > 0 ? binding.output : binding.weights);
    transfer_.add(part->shard.rank, result, result.dtype);
  }
  transfer_.publish(context);
}

}  // namespace spanstep::internal
