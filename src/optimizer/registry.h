// What an `Optimizer` holds.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "optimizer/memory_map.h"
#include "shard/sharding.h"

namespace spanstep::internal {

class Source;

struct Group {
  Rule rule;
  Rule spare;  ///< Takes a new rule first, so that one with a list needs no allocation.
  Precision precision;
  std::vector<std::size_t> members = {};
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
  std::size_t group = 0;
  Binding binding;
  bool gradient_is_writable = false;
  State state;
  Buffer memory = {};  ///< Empty if the state is the host's, or sharded.
  std::function<Location()> locate = {};
  std::optional<ParamStats> stats = {};
  bool damaged = false;  ///< By a load whose file failed between its two readings.
};

class Registry final : public Catalog {
 public:
  // The catalog.
  [[nodiscard]] const OptimizerOptions& options() const override { return options_; }
  [[nodiscard]] Isa isa() const override { return isa_; }
  [[nodiscard]] std::size_t group_count() const override { return groups_.size(); }
  [[nodiscard]] GroupInfo group(std::size_t id) const override {
    return {groups_[id].rule, groups_[id].precision};
  }
  void check_rule(std::size_t group, const Rule& rule) const override;
  [[nodiscard]] std::size_t param_count() const override { return params_.size(); }
  [[nodiscard]] ParamInfo param(std::size_t id) const override;
  [[nodiscard]] std::optional<std::size_t> find(std::string_view name) const override;
  [[nodiscard]] std::optional<StatePart> state_part(std::size_t param,
                                                    std::size_t number) const override;
  void share(std::span<std::byte> bytes, int owner) const override;

  /// These two throw for an id that is not there.
  [[nodiscard]] std::size_t index_of(GroupId group) const;
  [[nodiscard]] std::size_t index_of(ParamId param) const;

  /// Null for an ordinary optimizer.
  [[nodiscard]] Sharding* sharding() const { return sharding_.get(); }
  [[nodiscard]] const StepReport& last_report() const { return report_; }
  [[nodiscard]] const std::optional<ParamStats>& stats(std::size_t param) const {
    return params_[param].stats;
  }

  // Changes, in registry.cpp.
  void shard_over(std::unique_ptr<Transport> transport);
  void set_options(const OptimizerOptions& options);
  /// All or none. Returns the id of the first.
  std::size_t add_groups(std::span<const Rule> rules, const Precision& precision);
  std::size_t add(std::size_t group, std::string_view name, const View& weights,
                  const Gradient& gradient, const State* host_state);
  void set_rule(std::size_t group, const Rule& rule);
  void set_lr(std::size_t group, double lr);
  void follow(std::size_t param, std::function<Location()> locate);
  void set_grad(std::size_t param, const Gradient& gradient);
  void set_weights(std::size_t param, const View& weights);
  void set_output(std::size_t param, const View& output);
  void set_step_count(std::size_t param, std::int64_t steps);

  // Passes over the parameters, in registry_step.cpp.
  [[nodiscard]] std::size_t scratch_bytes() const;
  void set_scratch(std::span<std::byte> memory);
  /// Of one parameter, or of all.
  StepReport step(std::optional<ParamId> only, StepOptions step);
  StepReport check_gradients(double grad_scale);
  void zero_grad();

  // Checkpoints, in registry_files.cpp.
  [[nodiscard]] std::size_t checkpoint_bytes() const;
  void save(const std::filesystem::path& path) const;
  void save(std::span<std::byte> memory) const;
  LoadReport load(const std::filesystem::path& path, const LoadOptions& options);
  LoadReport load(std::span<const std::byte> memory, const LoadOptions& options);

 private:
  /// Exchanges the group's rule with `rule`, which cannot fail.
  void adopt_rule(std::size_t group, Rule& rule);
  void rebind(std::size_t param, const Binding& binding);
  void rebuild(std::size_t param);
  /// Rebinds those of the parameters that are followed.
  void relocate(std::span<const BoundParam> params);

  [[nodiscard]] ScratchNeeds scratch_needs() const;
  void reserve_scratch();
  [[nodiscard]] StepContext context_for(const StepOptions& step) const;
  /// Does all that can fail before a call that is collective if the optimizer is sharded.
  template <class MakeCall, class Checks>
  void begin(MakeCall make_call, Checks checks);
  StepReport inspect(const StepContext& context, std::span<BoundParam> work, bool guards);
  [[nodiscard]] bool has_stepped(const BoundParam& param) const;
  void record_stats(const StepContext& context, std::span<const BoundParam> chosen,
                    std::span<const BoundParam> work, double grad_scale);

  void check_undamaged() const;
  template <class Open>
  void save_to(bool wants_copy, Open open) const;
  template <class Origin>
  LoadReport load_from(const Origin& origin, LoadOptions options);
  LoadReport load(const Source& source, const LoadOptions& options);

  OptimizerOptions options_;
  Threads threads_{1, nullptr};
  Isa isa_ = Isa::baseline;

  // Deques, because bound parameters, reports and `ids_` point into their elements.
  std::deque<Group> groups_;
  std::deque<Parameter> params_;
  std::vector<BoundParam> bound_;
  std::vector<StatSums> sums_;
  std::map<std::string_view, std::size_t> ids_;
  MemoryMap memory_map_{*this};
  std::int64_t damaged_count_ = 0;
  bool follows_any_ = false;

  std::optional<ScratchNeeds> needs_ = ScratchNeeds();  ///< Empty if they must be counted anew.
  Buffer own_scratch_;
  std::span<std::byte> host_scratch_;
  StepReport report_;
  std::unique_ptr<Sharding> sharding_;
};

}  // namespace spanstep::internal
