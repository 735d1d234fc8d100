// What a sharded optimizer has beside its catalog. There the parameters are whole, and their state
// is only described; here are the shards, and the state of this rank's.
#pragma once

#include <map>
#include <memory>
#include <utility>

#include "engine/gradients.h"
#include "shard/agreement.h"
#include "shard/transfer.h"

namespace spanstep::internal {

class Sharding {
 public:
  Sharding(const Catalog& catalog, std::unique_ptr<Transport> transport);

  [[nodiscard]] Collective& collective() { return collective_; }
  [[nodiscard]] Agreement& agreement() { return agreement_; }

  /// Starts a collective call, or throws on all ranks: runs the rank's own checks, and compares the
  /// ranks.
  template <class Checks>
  void agree(const Call& call, Checks checks) {
    collective_.run([&] {
      checks();
      agreement_.catch_up();
      transfer_.reserve(parts_.size(), longest_stream_, catalog_.options().bucket_bytes);
    });
    agreement_.check(collective_, call);
  }

  /// Rules that groups are about to take.
  using NextRules = std::map<std::size_t, Rule>;

  /// Gives new parameters their owners and their state, or throws on all ranks.
  void place_new_params(const NextRules& next = {});

  /// With those that new parameters would get now.
  [[nodiscard]] std::vector<Shard> shards() const;

  /// Throws if the rule needs whole what has been cut of this parameter.
  void check_rule(std::size_t param, const Rule& rule) const;

  /// `candidates` are one parameter or all; those step that have a gradient on any rank. Returns
  /// this rank's shards among them, bound to the averaged gradients.
  std::span<BoundParam> average_gradients(const StepContext& context,
                                          std::span<const BoundParam> candidates);
  /// For one of the last candidates.
  [[nodiscard]] bool steps(std::size_t param) const { return stepping_[param] != 0; }

  /// Turns each of this rank's values into the sum, by `add`, of all ranks'.
  template <class Value>
  void combine(std::span<Value> values) {
    collective_.gather(
        values.size(), [&](std::size_t i) { return std::exchange(values[i], {}); },
        [&](int, std::size_t i, const Value& theirs) { values[i].add(theirs); });
  }

  /// Ends the step: all ranks get the results.
  void publish(const StepContext& context);

  [[nodiscard]] std::optional<StatePart> state_part(std::size_t param, std::size_t number) const;
  void zero_state(std::size_t param) const;

 private:
  struct Placed {
    Shard shard;
    State state;
    Buffer memory = {};
  };

  [[nodiscard]] std::span<const Placed> parts_of(std::size_t param) const;
  [[nodiscard]] std::vector<Shard> placed_shards() const;
  [[nodiscard]] std::vector<Shard> new_shards(const NextRules& next) const;

  const Catalog& catalog_;
  std::unique_ptr<Transport> transport_;
  Collective collective_;
  Agreement agreement_;
  ShardTransfer transfer_;
  std::vector<Placed> parts_;  ///< By parameter, and within one by rank.
  std::vector<const Placed*> by_rank_;
  std::int64_t longest_stream_ = 0;

  // Of the step under way.
  std::vector<std::uint8_t> stepping_;  ///< For each parameter that has been placed.
  std::vector<const Placed*> active_;   ///< By rank.
  Buffer averages_;
  std::vector<BoundParam> own_;
};

}  // namespace spanstep::internal
