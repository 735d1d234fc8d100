// An optimizer's calls on several ranks. Its catalog has the parameters whole, and each one's state
// divided; here is what the ranks exchange.
#pragma once

#include <memory>

#include "shard/agreement.h"
#include "shard/transfer.h"

namespace spanstep::internal {

class Sharding final : public Execution {
 public:
  Sharding(Catalog& catalog, std::unique_ptr<Transport> transport);

  [[nodiscard]] bool is_sharded() const override { return true; }
  [[nodiscard]] int rank() const override { return collective_.rank(); }
  [[nodiscard]] std::vector<Shard> shards() const override;
  void check_rule(std::size_t param, const Rule& rule) const override;
  void group_changed(std::size_t group) override { agreement_.group_changed(group); }
  void param_changed(std::size_t param) override { agreement_.param_changed(param); }

  void agree(const Call& call, const Action& checks) override;
  /// Gives new parameters their owners and their state.
  void place_new_params(const NextRules& next) override;

  void run(const Action& body) override { collective_.run(std::ref(body)); }
  /// Rank 0 passes each part on, so all judge the same bytes, and need no common file system.
  void read(const Source* source, const std::function<void(const Source&)>& body) override;
  void sync() override { collective_.sync(); }
  void share(std::span<std::byte> bytes, int owner) override;
  void cancel(std::string_view reason) noexcept override { collective_.cancel(reason); }

  /// This rank's shards, bound to the mean of all ranks' gradients.
  std::span<BoundParam> work_for(const StepContext& context, std::span<BoundParam> chosen) override;
  [[nodiscard]] bool steps(const BoundParam& param) const override {
    return stepping_[param.id] != 0;
  }
  void combine(GuardResult& guard) override { add_up(std::span(&guard, 1)); }
  void combine(std::span<StatSums> sums) override { add_up(sums); }
  void publish(const StepContext& context) override;

 private:
  template <class Value>
  void add_up(std::span<Value> values) {
    collective_.gather(
        values.size(), [&](std::size_t i) { return std::exchange(values[i], {}); },
        [&](int, std::size_t i, const Value& theirs) { values[i].add(theirs); });
  }

  [[nodiscard]] std::span<const Shard> shards_of(std::size_t param) const;
  [[nodiscard]] const Rule& next_rule(const Parameter& param, const NextRules& next) const;
  [[nodiscard]] std::vector<Shard> new_shards(const NextRules& next) const;

  Catalog& catalog_;
  std::unique_ptr<Transport> transport_;
  Collective collective_;
  Agreement agreement_;
  ShardTransfer transfer_;
  std::vector<Shard> placed_;  ///< By parameter, and within one in the order of its state's parts.
  std::vector<const Shard*> by_rank_;
  std::int64_t longest_stream_ = 0;

  // Of the step under way.
  std::vector<std::uint8_t> stepping_;  ///< For each parameter that has been placed.
  std::vector<const Shard*> active_;    ///< By rank.
  Buffer averages_;
  std::vector<BoundParam> own_;
};

}  // namespace spanstep::internal
