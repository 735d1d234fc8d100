// What a sharded optimizer has beside its registry. There the parameters are whole, and their state
// is only described; here are the shards, and the state of this rank's.
#pragma once

#include <map>
#include <memory>

#include "engine/gradients.h"
#include "shard/agreement.h"
#include "shard/traffic.h"
#include "spanstep/optimizer.h"

namespace spanstep::internal {

class Sharding {
 public:
  Sharding(Registry& registry, std::unique_ptr<Transport> transport);

  [[nodiscard]] Collective& collective() { return collective_; }

  /// Starts a collective call, or throws on all ranks: runs the rank's own checks, and compares the
  /// ranks.
  template <class Checks>
  void agree(const Call& call, Checks checks) {
    collective_.run([&] {
      checks();
      reserve();
    });
    check_agreement(collective_, registry_, call);
  }

  /// Rules that groups are about to take.
  using NextRules = std::map<GroupId, Rule>;

  /// Gives new parameters their owners and their state, or throws on all ranks.
  void place_new_params(const NextRules& next = {});

  /// With those that new parameters would get now.
  [[nodiscard]] std::vector<Shard> shards() const;

  /// Throws if the rule needs whole what has been cut.
  void check_rule(GroupId group, const Rule& rule) const;

  /// Of the parameters that `candidates` stand for, those step that have a gradient on any rank.
  /// Returns this rank's jobs among them, bound to the averaged gradients.
  std::span<Job> average_gradients(const Crew& crew, std::span<const Job> candidates);
  [[nodiscard]] bool steps(std::size_t param) const { return stepping_[param] != 0; }

  /// Turns this rank's verdict into that of all.
  void combine(Verdict& verdict);
  /// The same for each parameter's `sums`.
  void combine_sums();

  /// Ends the step: all ranks get the results, and count it.
  void publish(const Crew& crew);

  /// Calls `visit(state, owner)` for the shards of a parameter in their order. Only the owner's
  /// state has memory.
  template <class Visit>
  void for_each_state(std::size_t param, Visit visit) const {
    auto part = std::ranges::lower_bound(parts_, static_cast<std::int64_t>(param), {},
                                         [](const Part& p) { return p.shard.param; });
    for (; part != parts_.end() && part->shard.param == static_cast<std::int64_t>(param); ++part) {
      visit(part->state, part->shard.rank);
    }
  }

 private:
  struct Part {
    Shard shard;
    State state;
    Buffer memory = {};
  };

  [[nodiscard]] std::vector<Shard> placed_shards() const;
  [[nodiscard]] std::vector<Shard> new_shards(const NextRules& next) const;
  void reserve();

  Registry& registry_;
  std::unique_ptr<Transport> transport_;
  Collective collective_;
  Traffic traffic_;

  std::vector<Part> parts_;
  std::vector<std::size_t> by_rank_;
  std::int64_t longest_stream_ = 0;
  std::vector<std::uint8_t> stepping_;  ///< For each parameter that has been placed.
  Buffer averages_;
  std::vector<Job> jobs_;
};

}  // namespace spanstep::internal
