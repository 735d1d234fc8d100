// What an `Optimizer` holds.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "exec/overlap.h"
#include "shard/sharding.h"
#include "spanstep/optimizer.h"

namespace spanstep::internal {

struct Group {
  Group(Rule options, const Precision& storage)
      : rule(std::move(options)), spare(rule), precision(storage), plan(rule) {}
  Group(const Group&) = delete;

  Rule rule;
  Rule spare;  ///< Takes a new rule first, so that one with a list needs no allocation.
  Precision precision;
  Plan plan;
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

struct Parameter {
  std::string name;
  GroupId group = {};
  Binding binding;
  bool gradient_is_writable = false;
  State state;
  Buffer memory;  ///< Empty if the state is the host's, or sharded.
  StatSums sums = {};
  std::optional<ParamStats> stats = {};
  bool damaged = false;  ///< By a load whose file failed between its two readings.
};

/// A parameter's weights, for finding those that share memory.
struct Claim {
  AddressRange range;
  std::size_t param = 0;
};

struct Registry {
  void configure(const OptimizerOptions& wanted);

  [[nodiscard]] std::size_t index_of(GroupId group) const;
  [[nodiscard]] std::size_t index_of(ParamId param) const;
  [[nodiscard]] const Group& group_of(const Parameter& param) const {
    return groups[static_cast<std::size_t>(param.group)];
  }

  ParamId add(GroupId group, std::string_view name, const View& weights, const Gradient& gradient,
              const State* host_state);
  /// Throws unless the group and its parameters can take the rule.
  void check_rule(GroupId group, const Rule& rule) const;
  /// Exchanges the group's rule with `rule`, which cannot fail.
  void adopt_rule(GroupId group, Rule& rule);
  void check_whole() const;
  /// If weights have moved, throws unless they are still apart from each other.
  void check_claims();
  void rebind(std::size_t param, const Binding& binding);
  void rebuild_job(std::size_t param);
  [[nodiscard]] ScratchNeeds count_needs() const;

  /// Does all that can fail before a pass over the parameters.
  void reserve_scratch();
  [[nodiscard]] Crew assemble(const StepOptions& step) const;

  StepReport check_gradients(double grad_scale);
  /// Of one parameter, or of all.
  StepReport step(std::optional<ParamId> only, StepOptions step);

  OptimizerOptions options;
  Threads team{1, nullptr};
  Isa isa = Isa::baseline;

  // Deques, because jobs, reports and `ids` point into their elements.
  std::deque<Group> groups;
  std::deque<Parameter> params;
  std::vector<Job> jobs;
  std::map<std::string_view, ParamId> ids;

  std::vector<Claim> claims;
  bool weights_moved = false;
  std::int64_t damaged_count = 0;

  std::optional<ScratchNeeds> needs;
  Buffer own_scratch;
  std::span<std::byte> host_scratch;
  StepReport report;

  std::unique_ptr<Sharding> sharding;  ///< Null for an ordinary optimizer.

 private:
  /// Runs the checks of a call that is collective if the optimizer is sharded.
  template <class MakeCall, class Checks>
  void begin(MakeCall make_call, Checks checks);
  StepReport inspect(const Crew& crew, std::span<Job> work, bool guards);
  void record_stats(const Crew& crew, std::span<const Job> chosen, std::span<const Job> work,
                    double grad_scale);
};

}  // namespace spanstep::internal
