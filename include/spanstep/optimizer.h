// The registry: groups of named parameters that step together.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "spanstep/array.h"
#include "spanstep/error.h"
#include "spanstep/recipes.h"
#include "spanstep/runtime.h"
#include "spanstep/shard.h"
#include "spanstep/state.h"
#include "spanstep/transport.h"

namespace spanstep {

/// Ids count from 0 in the order of registration. That of a removed parameter is never used again.
enum class GroupId : std::int64_t {};
enum class ParamId : std::int64_t {};

struct OptimizerOptions {
  /// The guard: skips a step in which a scaled gradient holds NaN, Inf or a value whose square
  /// overflows. It costs one more read of the gradients.
  bool check_finite = true;
  /// Scales all gradients so that their joint norm is at most this. It shares the guard's read.
  std::optional<double> max_grad_norm = {};
  int threads = 0;  ///< 0 is one for each core that the process may use.
  Isa isa = Isa::automatic;
  Executor* executor = nullptr;  ///< Used in place of OpenMP and `threads`. Not owned.
  std::uint64_t seed = 0;        ///< Of stochastic rounding.
  /// A sharded optimizer sends gradients and weights in rounds of at most this size.
  std::int64_t bucket_bytes = 1 << 22;
};

struct StepOptions {
  double lr_scale = 1;         ///< Multiplies every group's `lr`: a schedule goes here.
  double grad_scale = 1;       ///< Multiplies gradients as they are read: 1 / loss scale, say.
  bool collect_stats = false;  ///< Fills each parameter's `ParamStats`, in a slower step.
};

struct StepReport {
  bool applied = false;  ///< False if the guard refused the gradients; then nothing has changed.
  /// Of the scaled gradients, before clipping. Empty if neither guard nor clipping is on.
  std::optional<double> grad_norm = {};
  std::optional<ParamId> bad_param = {};  ///< The first parameter that the guard refused.
  std::string_view bad_param_name = {};   ///< Lives as long as that parameter.
  std::int64_t stepped = 0;  ///< How many parameters moved: those that have a gradient.
};

/// Of one parameter in one step. The update is the whole change in the weights, decay included.
struct ParamStats {
  double grad_norm = 0;  ///< Scaled, and before clipping.
  double update_rms = 0;
  double update_ratio = 0;  ///< The update's norm over the weights' before it; infinite from zero.
};

using Metadata = std::map<std::string, std::string>;

struct SaveOptions {
  bool weights = false;    ///< Stores them too, each under its parameter's name.
  Metadata metadata = {};  ///< The host's own, in UTF-8. Keys may not start with "spanstep.".
};

struct LoadOptions {
  /// Loads the parameters that match and reports the others, instead of refusing the checkpoint.
  /// One whose state alone does not match gets its weights, if those load, and a new state.
  bool partial = false;
  /// Keeps this optimizer's options and its groups', instead of restoring the saved ones.
  bool keep_options = false;
  /// Whether stored weights are written to those that are bound: by default if the file has any.
  /// With `true`, a file that has none is refused.
  std::optional<bool> weights = {};
};

struct LoadReport {
  struct Omission {
    std::string name;
    std::string reason;  ///< Continues the name, as in "is in the checkpoint, but not registered".
  };

  /// An option that took the saved value. Both values are JSON.
  struct Change {
    std::optional<GroupId> group;  ///< Empty for an option of the optimizer itself.
    std::string option;
    std::string before;
    std::string after;
  };

  std::int64_t loaded = 0;
  std::vector<Omission> left_out = {};  ///< Also names those whose state was reset.
  std::vector<Change> changed = {};
  Metadata metadata = {};
  bool weights = false;  ///< Whether weights were loaded too.
};

/// A gradient to bind: a view, a span or vector, or `{}` for none. Steps only read it;
/// `zero_grad` needs it writable.
struct Gradient {
  ConstView view = {};
  bool writable = false;

  Gradient() = default;
  template <std::convertible_to<ConstView> Source>
  Gradient(Source&& source)  // NOLINT(bugprone-forwarding-reference-overload)
      : view(std::forward<Source>(source)), writable(std::is_convertible_v<Source, View>) {}
};

/// Where a parameter lies now.
struct Location {
  View weights = {};
  Gradient gradient = {};
};

struct RecipeGroups {
  GroupId matrix = {};
  GroupId partner = {};
};

/// Of a rule and its partner, matrices and stacks take the rule unless marked `partner`, as
/// embeddings and the output head should be. What is flat, or has one row or one column, always
/// takes the partner.
enum class Role { by_shape, partner };

/// A parameter to register. Every `add` is a short form of this.
struct NewParam {
  GroupId group = {};
  std::string_view name = {};  ///< Unique, in UTF-8.
  /// The rule sees the matrices that `axes` describe; an array of rank 0 or 1 is flat. Checkpoints
  /// keep its shape. If its data is null, bind some before a step moves it.
  Array weights = {};
  Axes axes = {};
  Array gradient = {};
  /// State in the host's memory, for the matrices that the rule sees, which is taken as it is. Zero
  /// it for a new run, or follow with `set_step_count` to continue one.
  const State* state = nullptr;
  /// The group that takes it if it is no matrix. By default, the one that `group` was added with.
  std::optional<GroupId> partner = {};
};

namespace internal {
class Registry;
enum class NoOptions {};
}  // namespace internal

/// Not for use from two threads at once; separate optimizers are independent. Memory behind the
/// views must stay valid while it is bound.
class SPANSTEP_API Optimizer {
 public:
  explicit Optimizer(const OptimizerOptions& options = {});
  /// Lets `Optimizer o({})` compile.
  explicit Optimizer(internal::NoOptions /*none*/) : Optimizer() {}
  /// One rank of a sharded optimizer. Every rank registers the same whole parameters, and holds the
  /// state of its own shards. A step averages the ranks' gradients and gives all the same weights.
  ///
  /// This constructor, `step`, `step_param`, `check_gradients`, `average`, `save` and `load` are
  /// collective: all ranks call them together, and unless the transport fails, they fail on all or
  /// on none. See docs/distributed.md.
  explicit Optimizer(std::unique_ptr<Transport> transport, const OptimizerOptions& options = {});
  Optimizer(Optimizer&& other) noexcept;
  Optimizer& operator=(Optimizer&& other) noexcept;
  ~Optimizer();

  GroupId add_group(const Rule& rule, const Precision& precision = {});
  /// Two groups: a matrix rule, such as `Muon`, and the partner that takes all else.
  RecipeGroups add_groups(const Rule& rule, const Rule& partner, const Precision& precision = {});
  /// The same with the two rules of a recipe.
  RecipeGroups add_recipe(const Recipe& recipe, const Precision& precision = {});

  /// Registers all of the parameters or none, and reserves their state, which becomes resident when
  /// it is first used.
  std::vector<ParamId> add_all(std::span<const NewParam> params);
  /// These four register one.
  ParamId add(GroupId group, std::string_view name, const View& weights,
              const Gradient& gradient = {});
  ParamId add(RecipeGroups groups, std::string_view name, const View& weights,
              const Gradient& gradient = {}, Role role = Role::by_shape);
  ParamId add(GroupId group, std::string_view name, const View& weights, const Gradient& gradient,
              const State& state);
  ParamId add_array(GroupId group, std::string_view name, const Array& weights,
                    const Axes& axes = {});

  /// Frees the parameter's state and its name, and lets go of the caller's memory. Not for a
  /// sharded optimizer.
  void remove(ParamId param);
  /// Gives it the state and the step count of a new run; state in the host's memory is zeroed.
  /// What is bound stays bound.
  void reset(ParamId param);

  /// Binds a gradient until it is set again. With none, the parameter, its state and its step
  /// count stand still.
  void set_grad(ParamId param, const Gradient& gradient);
  /// Rebinds the weights to other memory of the same shape and type.
  void set_weights(ParamId param, const View& weights);
  /// Makes steps write the parameter's change (decay included) to `output` and leave its weights
  /// alone; `{}` ends that. `output` may be the gradient's own view. For bf16 and f16 weights, the
  /// change leads to the values that a step in place would give, so a small one is not lost.
  void set_output(ParamId param, const View& output);
  /// The same three for arrays, which have the shape of the one that was registered. One in another
  /// order in memory is copied in each step. `{}` unbinds.
  void set_grad_array(ParamId param, const Array& gradient);
  void set_weights_array(ParamId param, const Array& weights);
  void set_output_array(ParamId param, const Array& output);
  /// Binds a gradient for some rows of a matrix under an elementwise rule: `values` has a row for
  /// each entry of `rows`. Those that repeat are added up, and the others stand still. Each step
  /// reads both anew.
  void set_grad_rows(ParamId param, std::span<const std::int64_t> rows, const Gradient& values);
  /// For a host that recycles its gradients' memory, as a graph that is rebuilt does. The first is
  /// `set_grad_array`. The second unbinds all gradients that were lent, unless it has done so since
  /// the last step: so several graphs can each call it, and then lend theirs.
  void lend_grad(ParamId param, const Array& gradient);
  void recall_grads();
  /// For objects that change their buffers: each call that uses the parameter first asks `locate`
  /// where it is, and rebinds it. An empty function ends that. spanstep/eigen.h has this for Eigen.
  void follow(ParamId param, std::function<Location()> locate);

  /// These two change one option, and keep the rest.
  void set_lr(GroupId group, double lr);
  void set_threads(int threads);

  /// Replaces all of a group's options: those that `rule` leaves out return to their defaults. The
  /// kind of rule must stay. State that the options add starts anew and state that they drop is
  /// lost, but no tensor may change its shape or type.
  void set_rule(GroupId group, const Rule& rule);
  /// The number of steps that the state has been through. Fresh state still starts from the
  /// weights.
  void set_step_count(ParamId param, std::int64_t steps);
  /// Replaces all options. To keep some, start from `options()`.
  void set_options(const OptimizerOptions& options);

  /// Steps every parameter that has a gradient. Only the first step allocates.
  StepReport step(const StepOptions& options = {});

  /// Calls `closure`, which fills the gradients, then steps, and returns the closure's loss.
  template <std::invocable Closure>
  auto step(Closure&& closure, const StepOptions& options = {}) {
    const auto on_throw = [](Optimizer* self) { self->cancel("its closure threw"); };
    std::unique_ptr<Optimizer, decltype(on_throw)> waiting(this, on_throw);
    if constexpr (std::is_void_v<std::invoke_result_t<Closure>>) {
      std::forward<Closure>(closure)();
      static_cast<void>(waiting.release());
      step(options);
    } else {
      auto loss = std::forward<Closure>(closure)();
      static_cast<void>(waiting.release());
      step(options);
      return loss;
    }
  }

  /// Steps one parameter, as soon as its gradient is ready. The guard sees that gradient alone.
  /// An error with `max_grad_norm`, which needs them all.
  StepReport step_param(ParamId param, const StepOptions& options = {});

  /// The guard's read by itself: the norm of the scaled gradients and the first bad one, if any.
  /// `applied` is false, as nothing changes.
  StepReport check_gradients(double grad_scale = 1);

  /// For a rank that cannot make the next collective call: in its place, this makes the other
  /// ranks' call throw, with the reason. It does nothing to an ordinary optimizer.
  void cancel(std::string_view reason) const noexcept;

  /// Fills every bound gradient with zeros.
  void zero_grad();

  /// Writes the weights to evaluate: their average under `average_decay`, or a schedule-free
  /// rule's. `out` may be the weights' own view. If the weights hold a schedule-free rule's last
  /// average, the next step first turns them back; under `average_decay`, it goes on from them.
  void average(ParamId param, const View& out) const;
  void average_array(ParamId param, const Array& out) const;

  /// Writes all that later steps depend on as safetensors, the weights only if asked. The file is
  /// replaced in one go: after a crash it is the old checkpoint or the new one. Of a sharded
  /// optimizer's ranks, rank 0 alone uses its path, here and in `load`.
  void save(const std::filesystem::path& path, const SaveOptions& options = {}) const;
  /// `memory` has `checkpoint_bytes(options)` bytes. Ranks other than 0 may give none.
  void save(std::span<std::byte> memory, const SaveOptions& options = {}) const;
  [[nodiscard]] std::size_t checkpoint_bytes(const SaveOptions& options = {}) const;

  /// Restores the registered parameters by name. It checks everything before it changes anything.
  LoadReport load(const std::filesystem::path& path, const LoadOptions& options = {});
  LoadReport load(std::span<const std::byte> memory, const LoadOptions& options = {});

  /// The scratch that a step needs with today's parameters, rules and threads.
  [[nodiscard]] std::size_t scratch_bytes() const;
  /// Uses the host's memory as scratch; an empty span returns to the optimizer's own.
  void set_scratch(std::span<std::byte> memory);

  /// The instruction set, options, groups and parameters, as the JSON of docs/c-api.md.
  [[nodiscard]] std::string describe() const;
  [[nodiscard]] const StepReport& last_report() const;
  [[nodiscard]] const OptimizerOptions& options() const;
  [[nodiscard]] Isa isa() const;  ///< The instruction set in use.
  [[nodiscard]] std::int64_t group_count() const;
  [[nodiscard]] std::int64_t param_count() const;
  [[nodiscard]] std::vector<ParamId> params() const;  ///< In rising order.
  [[nodiscard]] Rule rule(GroupId group) const;
  [[nodiscard]] Precision precision(GroupId group) const;
  [[nodiscard]] std::optional<ParamId> find(std::string_view name) const;
  [[nodiscard]] std::string_view name(ParamId param) const;
  [[nodiscard]] GroupId group(ParamId param) const;
  [[nodiscard]] std::int64_t step_count(ParamId param) const;
  /// An array's is in the shape of its matrices. Not of a sharded optimizer, where no rank has it
  /// whole. A tensor's view lasts until new options drop that tensor, or the parameter is removed.
  [[nodiscard]] const State& state(ParamId param) const;
  /// Who steps what; empty unless sharded. The next collective call fixes it for the parameters
  /// that are registered by then.
  [[nodiscard]] std::vector<Shard> shards() const;
  /// From the last step with `collect_stats` that moved this parameter, if there was one.
  [[nodiscard]] std::optional<ParamStats> stats(ParamId param) const;

 private:
  std::unique_ptr<internal::Registry> registry_;
};

}  // namespace spanstep
