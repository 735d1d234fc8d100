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

  /// It gets no state before `place`. No parameter is ever removed, so ids and slots are equal.
  void admit(Parameter& param, const State* host_state) override;
  [[nodiscard]] std::vector<Shard> shards() const override;
  void check_rule(const Parameter& param, const Rule& rule) const override;

  void agree(const Call& call, const Action& checks) override;
  /// Gives new parameters their owners and their state.
  void place(const RuleOf& next) override;

  void run(const Action& body) override { collective_.run(std::ref(body)); }
  /// Rank 0 passes each part on, so all judge the same bytes, and need no common file system.
  void read(const Source* source, const std::function<void(const Source&)>& body) override;
  void share(std::span<std::byte> bytes, int owner) override;
  void cancel(std::string_view reason) noexcept override { collective_.cancel(reason); }

  /// This rank's shards, bound to the mean of all ranks' gradients.
  std::span<BoundParam> work_for(const StepContext& context, std::span<BoundParam> chosen) override;
  void combine(std::span<Sums> sums) override;
  void publish(const StepContext& context) override;

 private:
  [[nodiscard]] std::span<const Shard> shards_of(std::size_t param) const;
  [[nodiscard]] const Rule& next_rule(const Parameter& param, const RuleOf& next) const;
  [[nodiscard]] std::vector<Shard> new_shards(const RuleOf& next) const;

  Catalog& catalog_;
  std::unique_ptr<Transport> transport_;
  Collective collective_;
  ShardTransfer transfer_;
  std::vector<Shard> placed_;  ///< By parameter, and within one in the order of its state's parts.
  std::vector<const Shard*> by_rank_;
  std::size_t placed_params_ = 0;
  std::int64_t longest_stream_ = 0;

  // Of the step under way.
  std::vector<const Shard*> active_;  ///< By rank.
  Buffer averages_;
  std::vector<BoundParam> own_;
};

}  // namespace spanstep::internal
