// What an `Optimizer` holds.
#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "engine/sparse_rows.h"
#include "optimizer/memory_map.h"
#include "shard/sharding.h"

namespace spanstep::internal {

class Source;

struct Group {
  Rule rule;
  Rule spare;  ///< Takes a new rule first, so that one with a list needs no allocation.
  Precision precision;
  std::vector<std::size_t> members = {};
  std::optional<std::size_t> partner = {};  ///< Of a recipe's matrix group.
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
  Folding folding;
  State state;
  Buffer memory = {};     ///< Empty if the state is the host's, or sharded.
  bool is_blank = false;  ///< As in `ParamInfo`.
  std::function<Location()> locate = {};
  SparseRows sparse = {};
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
  void pair(std::size_t matrix, std::size_t partner) { groups_[matrix].partner = partner; }
  std::size_t add(std::size_t group, std::string_view name, const View& weights,
                  const Folding& folding, const Gradient& gradient, const State* host_state);
  std::size_t add_array(std::size_t group, std::string_view name, const Array& weights,
                        const Axes& axes);
  void set_rule(std::size_t group, const Rule& rule);
  void set_lr(std::size_t group, double lr);
  void set_step_count(std::size_t param, std::int64_t steps);
  /// Writes the zeros of a blank state.
  void wake(std::size_t param);

  // The caller's memory, in registry_binding.cpp. Views have been through `fold`.
  template <class ViewOrArray>
  [[nodiscard]] View fold(std::size_t param, const ViewOrArray& given,
                          std::string_view role) const {
    return params_[param].folding.fold(given, {role, params_[param].name});
  }
  void follow(std::size_t param, std::function<Location()> locate);
  void set_grad(std::size_t param, const ConstView& gradient, bool writable);
  void set_grad_rows(std::size_t param, std::span<const std::int64_t> rows, const Gradient& values);
  void set_weights(std::size_t param, const View& weights);
  void unbind_weights(std::size_t param);
  void set_output(std::size_t param, const View& output);

  // Passes over the parameters, in registry_step.cpp.
  [[nodiscard]] std::size_t scratch_bytes() const;
  void set_scratch(std::span<std::byte> memory);
  /// Of one parameter, or of all.
  StepReport step(std::optional<ParamId> only, StepOptions step);
  StepReport check_gradients(double grad_scale);
  void zero_grad();

  // Checkpoints, in registry_files.cpp.
  [[nodiscard]] std::size_t checkpoint_bytes(const SaveOptions& options);
  void save(const std::filesystem::path& path, const SaveOptions& options);
  void save(std::span<std::byte> memory, const SaveOptions& options);
  LoadReport load(const std::filesystem::path& path, const LoadOptions& options);
  LoadReport load(std::span<const std::byte> memory, const LoadOptions& options);

  /// In registry_average.cpp. `out` may throw.
  void average(ParamId param, const std::function<View(std::size_t)>& out);

 private:
  /// Exchanges the group's rule with `rule`, which cannot fail.
  void adopt_rule(std::size_t group, Rule& rule);
  void rebind(std::size_t param, const Binding& binding);
  void rebuild(std::size_t param);
  /// Rebinds those of the parameters that are followed.
  void relocate(std::span<const BoundParam> params);
  /// Also adds up sparse gradients and, if they are to move, throws for weights that are not bound.
  void ready(std::span<BoundParam> params, bool to_move);
  void move_weights(std::size_t param, const View& weights);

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
  void save_to(const SaveOptions& options, bool wants_copy, Open open);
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
  std::int64_t blank_count_ = 0;
  bool all_plain_ = true;  ///< No parameter has been followed, sparse or without weights.

  std::optional<ScratchNeeds> needs_ = ScratchNeeds();  ///< Empty if they must be counted anew.
  Buffer own_scratch_;
  std::span<std::byte> host_scratch_;
  StepReport report_;
  std::unique_ptr<Sharding> sharding_;
};

}  // namespace spanstep::internal
