// The owner of all that an optimizer remembers of one parameter.
#pragma once

#include <vector>

#include "base/zero_pages.h"
#include "engine/true_weights.h"

namespace spanstep::internal {

/// The state of consecutive elements of a parameter.
struct StatePart {
  /// Gives the tensors memory, which holds zeros.
  void reserve(std::string_view name);

  State tensors;
  Shard shard = {};      ///< Its place in the parameter, and the rank that has its memory.
  bool is_here = false;  ///< Whether that is this rank.
  /// Behind each tensor in turn, unless that is the host's. Several may share one.
  std::array<std::shared_ptr<ZeroPages>, StateLayout::kAverage + 1> memory = {};
};

/// The rule's tensors, the master copy, the average and the step count. It says which tensors a
/// step has to start, and what the parameter's true weights and their average are.
class ParamState {
 public:
  ParamState() = default;
  /// With no memory. It gets some by one of the next three.
  ParamState(const Rule& rule, const ConstView& weights, const Precision& precision);
  void reserve(std::string_view name);
  /// The host's tensors, which are taken as they are.
  void borrow(const State& host);
  /// The parts are in the order of the elements.
  void divide(std::vector<StatePart> parts) noexcept { shards_ = std::move(parts); }

  /// For options that add or drop tensors. The result shares those that stay, and has new memory
  /// for the rest. Nothing changes until it is given to `adopt`.
  [[nodiscard]] ParamState reshaped(const Rule& rule, const ConstView& weights,
                                    const Precision& precision, std::string_view name) const;
  void adopt(ParamState&& next) noexcept;

  /// Of the whole parameter. If it is divided, they have no memory.
  [[nodiscard]] const State& tensors() const { return whole_.tensors; }
  [[nodiscard]] std::span<const StatePart> parts() const {
    return shards_.empty() ? std::span(&whole_, 1) : shards_;
  }
  /// Whether this process has all of it. The second throws if not, as `what` needs that.
  [[nodiscard]] bool is_whole() const { return is_whole_; }
  void require_whole(const Subject& subject, std::string_view what) const;
  /// Whether nothing has been written, but for a master copy that was loaded.
  [[nodiscard]] bool is_blank() const { return is_blank_; }
  /// Whether a tensor has been started. Otherwise it is zeros, and checkpoints leave it out.
  [[nodiscard]] bool holds(std::string_view tensor) const;
  /// From now on the host may write the tensors.
  void expose() {
    is_blank_ = false;
    is_exposed_ = true;
  }
  void expect(ZeroPages::Use use);

  [[nodiscard]] std::int64_t steps() const { return steps_; }
  void set_steps(std::int64_t steps);
  /// Whether the host gave the tensors, and has not said how many steps they have been through.
  [[nodiscard]] bool lacks_count() const { return lacks_count_; }
  /// For such state: throws if the rule needs the count, and the tensors are not those of a new
  /// run.
  void check_count(const Rule& rule, std::string_view name) const;
  /// Back to zeros and step 0.
  void reset();

  /// Readies the state for a step, and tells `work`, which is bound to one of its parts, of it.
  void begin_step(const View& weights, BoundParam& work);
  void end_step();

  /// What a load is about to write into the tensors.
  struct Loaded {
    std::int64_t steps = 0;
    bool is_blank = true;  ///< Apart from the master copy.
    bool has_master = false;
    bool has_average = false;
    std::optional<Fingerprints> average_in_weights = {};
  };
  void restore(const Loaded& loaded);

  /// How the weights to evaluate come about now. It names no tensor if they are the true weights.
  [[nodiscard]] Evaluation evaluation(const Rule& rule, const ConstView& weights) const;
  /// Fills `out` with them, from element `first` of a part that is here. `room` is as large.
  static void evaluate(const StatePart& part, const Evaluation& evaluation,
                       const ConstView& weights, std::int64_t first, std::span<double> out,
                       std::span<double> room, Isa isa);

  /// A rule's own average has been written to this view. If the weights hold those values at the
  /// next step, that step first turns them back.
  void note_average(const ConstView& view, const ConstView& weights);
  [[nodiscard]] const std::optional<Fingerprints>& noted_average() const {
    return average_in_weights_;
  }
  [[nodiscard]] bool has_average_in(const ConstView& weights) const {
    return average_in_weights_ && has_fingerprint(weights, *average_in_weights_);
  }

 private:
  // All that a steady step reads comes first.
  std::int64_t steps_ = 0;
  bool is_whole_ = false;
  bool lacks_count_ = false;
  bool is_blank_ = true;
  bool is_exposed_ = false;
  bool has_master_ = false;
  bool has_average_ = false;  ///< By a step or a load. The host may have written it too.
  ZeroPages::Use use_ = ZeroPages::Use::unknown;
  std::optional<Fingerprints> average_in_weights_;
  std::vector<StatePart> shards_;
  StatePart whole_;
};

/// Which tensor holds a rule's average. Empty if it keeps none.
std::optional<Evaluation> evaluation_of(const Rule& rule);

}  // namespace spanstep::internal
