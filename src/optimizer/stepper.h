// An optimizer's passes over its parameters, with their threads, scratch and reports.
#pragma once

#include "optimizer/bindings.h"

namespace spanstep::internal {

class Stepper {
 public:
  Stepper(Catalog& catalog, Bindings& bindings) : catalog_(catalog), bindings_(bindings) {}

  /// After this, `add` cannot fail for so many parameters.
  void make_room_for(std::size_t params);
  /// These two tell it of a new parameter, and of one that has another rule.
  void add(const Rule& rule, const ConstView& weights);
  void change(const Rule& before, const Rule& after, const ConstView& weights);

  [[nodiscard]] std::size_t scratch_bytes() const { return needs().bytes(threads.workers()); }
  void set_scratch(std::span<std::byte> memory);

  /// Of one parameter, or of all.
  StepReport step(std::optional<ParamId> only, StepOptions step);
  StepReport check_gradients(double grad_scale);
  void zero_grad();

  Threads threads{1, nullptr};
  StepReport last_report;
  std::vector<std::optional<ParamStats>> stats;  ///< By parameter.

 private:
  [[nodiscard]] ScratchNeeds needs() const;
  void reserve_scratch();
  [[nodiscard]] StepContext context_for(const StepOptions& step) const;
  StepReport inspect(const StepContext& context, std::span<BoundParam> work, bool guards);
  void record_stats(const StepContext& context, std::span<const BoundParam> chosen,
                    std::span<const BoundParam> work, double grad_scale);

  Catalog& catalog_;
  Bindings& bindings_;
  std::vector<StatSums> sums_;
  std::optional<ScratchNeeds> needs_ = ScratchNeeds();  ///< Empty if they must be counted anew.
  Buffer own_scratch_;
  std::span<std::byte> host_scratch_;
};

}  // namespace spanstep::internal
