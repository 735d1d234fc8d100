// Where an optimizer's calls run: in this process alone, or on several ranks together.
#pragma once

#include <functional>
#include <map>

#include "engine/gradients.h"
#include "engine/param_state.h"

namespace spanstep::internal {

class Source;

/// A collective function of the optimizer, and those of its arguments that all ranks share.
struct Call {
  std::string_view name;
  Fields arguments = {};
};

/// The sums of squares behind `ParamStats`.
struct StatSums {
  void add(const StatSums& other) {
    gradient += other.gradient;
    change += other.change;
    weights += other.weights;
  }

  double gradient = 0;
  double change = 0;
  double weights = 0;
};

/// As it stands, this is one process, which has all state and nobody to agree with. `Sharding`
/// overrides it, and its callers need not know which they have.
class Execution {
 public:
  using Action = std::function<void()>;
  /// Rules that groups are about to take.
  using NextRules = std::map<std::size_t, Rule>;

  virtual ~Execution() = default;

  [[nodiscard]] virtual bool is_sharded() const { return false; }
  [[nodiscard]] virtual int rank() const { return 0; }
  /// With those that new parameters would get now. Empty unless it is sharded.
  [[nodiscard]] virtual std::vector<Shard> shards() const { return {}; }
  /// Throws if the rule needs whole what has been cut of this parameter.
  virtual void check_rule(std::size_t /*param*/, const Rule& /*rule*/) const {}
  virtual void group_changed(std::size_t /*group*/) {}
  virtual void param_changed(std::size_t /*param*/) {}

  /// Starts a collective call, or throws on all ranks. `checks` has all that can fail on one.
  template <class Checks>
  void begin(const Call& call, Checks checks) {
    agree(call, std::ref(checks));  // A reference needs no allocation.
    place_new_params({});
  }
  /// The two halves of that. The first runs the checks, and compares the ranks.
  virtual void agree(const Call& /*call*/, const Action& checks) { checks(); }
  virtual void place_new_params(const NextRules& /*next*/) {}

  /// Throws on all ranks or on none.
  virtual void run(const Action& body) { body(); }
  /// The same for a body that reads a source which rank 0 alone has.
  virtual void read(const Source* source, const std::function<void(const Source&)>& body) {
    body(*source);
  }
  /// Within those two: throws if another rank has failed.
  virtual void sync() {}
  /// Within those two: gives all ranks the owner's bytes.
  virtual void share(std::span<std::byte> /*bytes*/, int /*owner*/) {}
  /// In place of a collective call: makes the other ranks throw there.
  virtual void cancel(std::string_view /*reason*/) noexcept {}

  /// What this rank has to step of `chosen`, which are one parameter or all, with its gradients.
  virtual std::span<BoundParam> work_for(const StepContext& /*context*/,
                                         std::span<BoundParam> chosen) {
    return chosen;
  }
  /// Whether one of the last chosen has a gradient on any rank.
  [[nodiscard]] virtual bool steps(const BoundParam& param) const { return !param.is_idle(); }
  /// These two turn this rank's values into the sums of all ranks'.
  virtual void combine(GuardResult& /*guard*/) {}
  virtual void combine(std::span<StatSums> /*sums*/) {}
  /// Ends the step: all ranks get the results.
  virtual void publish(const StepContext& /*context*/) {}
};

}  // namespace spanstep::internal
