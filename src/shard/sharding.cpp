#include "shard/sharding.h"

#include "base/files.h"
#include "exec/views.h"
#include "shard/plan.h"

namespace spanstep::internal {

Sharding::Sharding(Catalog& catalog, std::unique_ptr<Transport> transport)
    : catalog_(catalog),
      transport_(std::move(transport)),
      collective_(*transport_),
      transfer_(collective_) {
  rank = collective_.rank();
}

void Sharding::admit(Parameter& param, const State* host_state) {
  if (param.weights().dtype == DType::f64) {
    fail_as(ErrorCode::unsupported, Subject{"weights", param.name},
            ": they are f64, but a sharded optimizer averages gradients in f32");
  }
  if (host_state != nullptr) param.state.require_whole({"state", param.name}, "holds its own");
}

std::span<const Shard> Sharding::shards_of(std::size_t param) const {
  const auto start_of = [&](std::size_t id) {
    return std::ranges::lower_bound(placed_, static_cast<std::int64_t>(id), {}, &Shard::param);
  };
  return {start_of(param), start_of(param + 1)};
}

const Rule& Sharding::next_rule(const Parameter& param, const RuleOf& next) const {
  return next ? next(param) : catalog_.group_of(param).rule;
}

std::vector<Shard> Sharding::new_shards(const RuleOf& next) const {
  if (placed_params_ == catalog_.params.size()) return {};
  std::vector<ParamSpec> specs;
  specs.reserve(catalog_.params.size());
  for (const auto& param : catalog_.params) {
    specs.push_back(
        {next_rule(*param, next), param->weights(), catalog_.group_of(*param).precision});
  }
  return plan_more_shards(specs, collective_.ranks(), placed_);
}

std::vector<Shard> Sharding::shards() const {
  std::vector<Shard> result = placed_;
  std::ranges::copy(new_shards({}), std::back_inserter(result));
  return result;
}

void Sharding::check_rule(const Parameter& param, const Rule& rule) const {
  for (const Shard& shard : shards_of(param.slot))
    check_shard(rule, shard.of(param.weights()), shard, param.name);
}

void Sharding::agree(const Call& call, const Action& checks) {
  collective_.run([&] {
    checks();
    transfer_.reserve(placed_.size(), longest_stream_, catalog_.options.bucket_bytes);
  });
  // New parameters are about to be placed, for which the ranks must agree on all.
  const bool is_narrow = call.param && placed_params_ == catalog_.params.size();
  check_agreement(collective_, catalog_, call, is_narrow ? &catalog_.param(*call.param) : nullptr);
}

void Sharding::place(const RuleOf& next) {
  if (next) collective_.sync();
  const std::size_t first = placed_params_;
  if (first == catalog_.params.size()) return;
  std::vector<Shard> all;
  std::vector<std::vector<StatePart>> parts;  // Of each new parameter.
  std::vector<std::int64_t> streams;
  collective_.run([&] {
    all = placed_;
    parts.resize(catalog_.params.size() - first);
    for (const Shard& shard : new_shards(next)) {
      const Parameter& param = *catalog_.params[shard.param];
      const State tensors(next_rule(param, next), shard.of(param.weights()),
                          catalog_.group_of(param).precision);
      StatePart& part = parts[shard.param - first].emplace_back(StatePart{tensors, shard});
      if (shard.rank == rank) part.reserve(param.name);
      all.push_back(shard);
    }
    streams.resize(collective_.ranks());
    for (const Shard& shard : all)
      streams[shard.rank] += ShardTransfer::stream_bytes(volume(shard.size), DType::f32);
    by_rank_.reserve(all.size());
    active_.reserve(all.size());
    own_.reserve(all.size());
    averages_.reserve(streams[rank], {"averaged gradients"}, Buffer::Fill::none);
    transfer_.reserve(all.size(), std::ranges::max(streams), catalog_.options.bucket_bytes);
  });

  // All ranks have their memory, so nothing fails from here on.
  for (std::size_t i = 0; i < parts.size(); ++i)
    catalog_.params[first + i]->state.divide(std::move(parts[i]));
  placed_ = std::move(all);
  longest_stream_ = std::ranges::max(streams);
  placed_params_ = catalog_.params.size();
  by_rank_.clear();
  for (const Shard& shard : placed_) by_rank_.push_back(&shard);
  std::ranges::sort(by_rank_, {}, [](const Shard* shard) { return std::pair(shard->rank, shard); });
}

void Sharding::read(const Source* source, const std::function<void(const Source&)>& body) {
  collective_.run([&] {
    std::int64_t size = source != nullptr ? source->size() : 0;
    collective_.broadcast(std::as_writable_bytes(std::span(&size, 1)), 0);
    body(Source(collective_.text_of(0, source != nullptr ? source->name() : ""), size,
                [&](std::int64_t offset, std::span<std::byte> bytes) {
                  if (source != nullptr) source->read(offset, bytes);
                  share(bytes, 0);
                }));
  });
}

void Sharding::share(std::span<std::byte> bytes, int owner) {
  collective_.sync();
  collective_.broadcast(bytes, owner);
}

std::span<BoundParam> Sharding::work_for(const StepContext& context, std::span<BoundParam> chosen) {
  for (BoundParam& param : chosen) param.moves = false;
  collective_.gather(
      chosen.size(), [&](std::size_t i) { return !chosen[i].is_idle(); },
      [&](int, std::size_t i, bool has_gradient) { chosen[i].moves |= has_gradient; });
  const auto whole_of = [&](const Shard* shard) -> const BoundParam& {
    return chosen[shard->param - chosen[0].slot];
  };
  active_.clear();
  if (chosen.size() == 1) {
    for (const Shard& shard : shards_of(chosen[0].slot)) active_.push_back(&shard);
  } else {
    active_ = by_rank_;
  }
  std::erase_if(active_, [&](const Shard* shard) { return !whole_of(shard).moves; });

  transfer_.clear();
  own_.clear();
  for (const Shard* shard : active_) {
    const Parameter& param = *catalog_.params[shard->param];
    const Binding binding = param.places.step_views();
    const View& weights = binding.weights;
    const ConstView& gradient = binding.gradient;
    const ConstView zeros(nullptr, weights.dtype, weights.rank, weights.shape, weights.strides);
    const ConstView source = shard->of(gradient.rank > 0 ? gradient : zeros);
    const std::int64_t start = transfer_.add(shard->rank, source, DType::f32);
    if (shard->rank != rank) continue;
    const View mean(averages_.span().data() + start, DType::f32, source.rank, source.shape, {});
    const Group& group = catalog_.group_of(param);
    BoundParam& part = own_.emplace_back(
        group.rule, group.precision,
        Binding{shard->of(weights), row_major(mean), shard->of(binding.output)},
        param.state.parts()[shard - shards_of(shard->param).data()].tensors, shard);
    part.id = param.id;
    part.slot = param.slot;
    part.identity = whole_of(shard).identity;
  }
  transfer_.average(context, averages_.span().data());
  return own_;
}

void Sharding::combine(std::span<Sums> sums) {
  collective_.gather(
      sums.size(), [&](std::size_t i) { return std::exchange(sums[i], {}); },
      [&](int, std::size_t i, const Sums& theirs) { sums[i].add(theirs); });
}

void Sharding::publish(const StepContext& context) {
  transfer_.clear();
  for (const Shard* shard : active_) {
    const Binding binding = catalog_.params[shard->param]->places.step_views();
    const View result = shard->of(binding.output.rank > 0 ? binding.output : binding.weights);
    transfer_.add(shard->rank, result, result.dtype);
  }
  transfer_.publish(context);
}

}  // namespace spanstep::internal
