// Where an optimizer's calls run: in this process alone, or on several ranks together.
#pragma once

#include <functional>
#include <map>

#include "engine/gradients.h"
#include "engine/param_state.h"

namespace spanstep::internal {

struct Parameter;
class Source;

/// A collective function of the optimizer, and those of its arguments that all ranks share.
struct Call {
  std::string_view name;
  Fields arguments = {};
  std::optional<ParamId> param = {};  ///< If it concerns one alone.
};

/// As it stands, this is one process, which has all state and nobody to agree with. `Sharding`
/// overrides it.
class Execution {
 public:
  using Action = std::function<void()>;
  using RuleOf = std::function<const Rule&(const Parameter&)>;

  virtual ~Execution() = default;

  /// Gives a new parameter its state, or throws if it cannot have that here.
  virtual void admit(Parameter& param, const State* host_state);
  /// With those that new parameters would get now. Empty if nothing is divided.
  [[nodiscard]] virtual std::vector<Shard> shards() const { return {}; }
  /// Throws if the rule needs whole what has been cut of this parameter.
  virtual void check_rule(const Parameter& /*param*/, const Rule& /*rule*/) const {}

  /// Starts a collective call, or throws on all ranks. `checks` has all that can fail on one.
  template <class Checks>
  void begin(const Call& call, Checks checks) {
    agree(call, std::ref(checks));  // A reference needs no allocation.
    place({});
  }
  /// The two halves of that. The first runs the checks, and compares the ranks. The second divides
  /// new parameters; given the rules that they are about to take, it also waits for all ranks.
  virtual void agree(const Call& /*call*/, const Action& checks) { checks(); }
  virtual void place(const RuleOf& /*next*/) {}

  /// Throws on all ranks or on none.
  virtual void run(const Action& body) { body(); }
  /// The same for a body that reads a source which rank 0 alone has.
  virtual void read(const Source* source, const std::function<void(const Source&)>& body) {
    body(*source);
  }
  /// Within those two: gives all ranks the owner's bytes.
  virtual void share(std::span<std::byte> /*bytes*/, int /*owner*/) {}
  /// In place of a collective call: makes the other ranks throw there.
  virtual void cancel(std::string_view /*reason*/) noexcept {}

  /// What this rank has to step of `chosen`, which are one parameter or all, with its gradients.
  /// Afterwards each of `chosen` says whether it `moves`.
  virtual std::span<BoundParam> work_for(const StepContext& /*context*/,
                                         std::span<BoundParam> chosen) {
    return chosen;
  }
  /// Turns this rank's sums into those of all ranks.
  virtual void combine(std::span<Sums> /*sums*/) {}
  /// Ends the step: all ranks get the results.
  virtual void publish(const StepContext& /*context*/) {}

  int rank = 0;
};

}  // namespace spanstep::internal
