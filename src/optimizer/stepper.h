// An optimizer's passes over its parameters, and what it keeps ready for them.
#pragma once

#include "optimizer/memory_map.h"

namespace spanstep::internal {

class Stepper {
 public:
  explicit Stepper(Catalog& catalog) : memory(catalog), catalog_(catalog) {}

  /// Brings all that is cached here up to date with the catalog's changes.
  void catch_up();
  /// Before a call uses the weights of one parameter, or of all: rebinds those that are followed,
  /// fills those that are copies, and catches up. Returns those parameters, worked out for a step.
  std::span<BoundParam> refresh(const Parameter* only = nullptr);

  [[nodiscard]] std::size_t scratch_bytes() const { return needs().bytes(threads.workers()); }
  void set_scratch(std::span<std::byte> bytes);

  /// Of one parameter, or of all.
  StepReport step(std::optional<ParamId> only, StepOptions step);
  StepReport check_gradients(double grad_scale);
  void zero_grad();

  Threads threads{1, nullptr};
  MemoryMap memory;
  StepReport last_report;
  bool has_recalled = false;  ///< Since the last step, by `Optimizer::recall_grads`.

 private:
  [[nodiscard]] Parameter& owner_of(const BoundParam& bound) const {
    return *catalog_.params[bound.slot];
  }
  [[nodiscard]] ScratchNeeds needs() const;
  void reserve_scratch();
  [[nodiscard]] StepContext context_for(const StepOptions& step) const;
  /// Reads the gradients that are copies or sparse, and throws for a parameter that cannot move.
  void ready_to_move(std::span<BoundParam> chosen);
  StepReport inspect(const StepContext& context, std::span<BoundParam> work, bool guards);
  void record_stats(const StepContext& context, std::span<const BoundParam> chosen,
                    std::span<const BoundParam> work, double grad_scale);

  Catalog& catalog_;
  std::vector<BoundParam> bound_;  ///< By slot, as `sums_` is.
  std::vector<Sums> sums_;
  std::optional<ScratchNeeds> needs_;  ///< Empty if they must be counted anew.
  Buffer own_scratch_;
  std::span<std::byte> host_scratch_;
};

}  // namespace spanstep::internal
