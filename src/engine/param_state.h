// The owner of all that an optimizer remembers of one parameter.
#pragma once

#include <vector>

#include "engine/bound_param.h"
#include "engine/state_layout.h"

namespace spanstep::internal {

/// The state of consecutive elements of a parameter.
struct StatePart {
  /// Gives the tensors memory, which is not written yet.
  void reserve(std::string_view name);

  State tensors;
  Shard shard = {};     ///< Its place in the parameter, and the rank that has its memory.
  bool is_here = true;  ///< Whether that is this rank.
  Buffer memory = {};   ///< Empty if it is the host's.
};

/// The rule's tensors, the master copy, the average and the step count. It says which tensors a
/// step has to start, and what the parameter's true weights and their average are.
class ParamState {
 public:
  /// With no memory. It gets some by one of the next three.
  ParamState(const Rule& rule, const ConstView& weights, const Precision& precision);
  void reserve(std::string_view name) { whole_.reserve(name); }
  /// The host's tensors, which are taken as they are.
  void borrow(const State& host);
  /// Parts from `part_for`, in the order of the elements.
  void divide(std::vector<StatePart> parts) noexcept { shards_ = std::move(parts); }
  [[nodiscard]] StatePart part_for(const Shard& shard, State tensors, int rank,
                                   std::string_view name) const;

  /// Of the whole parameter. If it is divided, they have no memory.
  [[nodiscard]] const State& tensors() const { return whole_.tensors; }
  [[nodiscard]] std::span<const StatePart> parts() const {
    return shards_.empty() ? std::span(&whole_, 1) : shards_;
  }

  /// Whether it counts as zeros, but has never been written and must not be read.
  [[nodiscard]] bool is_blank() const { return is_blank_; }
  /// Ends that.
  void wake();

  [[nodiscard]] std::int64_t steps() const { return steps_; }
  void set_steps(std::int64_t steps);

  /// Readies the state for a step, and tells `work`, which is bound to one of its parts, of it.
  void begin_step(BoundParam& work);
  void end_step() { set_steps(steps_ + 1); }

  /// Fills `out` with the weights to evaluate, from element `first` of a part that is here.
  /// `room` is as large.
  void read_average(const StatePart& part, const Evaluation& evaluation, const ConstView& weights,
                    std::int64_t first, std::span<double> out, std::span<double> room,
                    Isa isa) const;

 private:
  std::int64_t steps_ = 0;
  bool is_blank_ = true;
  std::vector<StatePart> shards_;
  StatePart whole_;
};

/// Which tensor holds a rule's average. Empty if it keeps none.
std::optional<Evaluation> evaluation_of(const Rule& rule);

}  // namespace spanstep::internal
