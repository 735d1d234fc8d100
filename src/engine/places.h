// Where one parameter lies in the caller's memory.
//
// `Places` is the one owner of those pointers. Two caches must learn of a change: the `BoundParam`
// that a step walks, which copies them, and the `MemoryMap`, which checks them for overlaps. Both
// do so in `Stepper::catch_up`, from the list that `Catalog::note_change` keeps. For sparse rows a
// step walks their sums instead, which `read_gradient` makes anew each time.
#pragma once

#include <functional>

#include "engine/sparse_rows.h"
#include "exec/operand.h"
#include "simd/grid_lines.h"
#include "spanstep/optimizer.h"

namespace spanstep::internal {

/// What the caches have to learn of a parameter, from the least on.
enum class Change : std::uint8_t { none, gradient_address, any };

class Places {
 public:
  enum class Use { weights, gradient, output };
  static constexpr std::array kRoles = {"weights", "gradient", "output"};

  /// `name` is for messages, and must outlive it.
  Places(std::string_view name, const Array& weights, const Axes& axes);

  /// The next two throw, with nothing changed, for memory that does not suit the weights or lies on
  /// `state`. An array without data unbinds.
  Change bind(Use use, const Array& array, const State& state);
  void bind_rows(std::span<const std::int64_t> rows, const Gradient& values, const Rule& rule,
                 const State& state);

  /// The matrices that the rule sees. Their data is null while none are bound.
  [[nodiscard]] const View& weights() const { return operands_[0].view(); }
  [[nodiscard]] const Operand& operand(Use use) const { return operands_[std::size_t(use)]; }
  [[nodiscard]] const Folding& folding() const { return folding_; }
  /// The views that steps use, which are copies where the caller's axes cannot be joined.
  [[nodiscard]] Binding step_views() const;
  /// The caller's own memory behind those views.
  [[nodiscard]] Binding callers_views() const;

  /// Whether a step has nothing to do here before and after its kernels.
  [[nodiscard]] bool is_plain() const { return is_plain_; }
  /// These two throw if the weights have no memory, and if the gradient is const.
  void check_bound() const;
  void check_gradient_writable() const;
  /// If that operand is a copy: fills it from the caller's array, or writes it back.
  void exchange(Use use, Direction direction, Isa isa) const;
  /// Fills the gradient's copy, or adds up its sparse rows for `work`.
  void read_gradient(BoundParam& work, Isa isa);

  std::function<Location()> locate;  ///< Of `Optimizer::follow`.
  bool is_gradient_lent = false;     ///< By `Optimizer::lend_grad`.

 private:
  bool is_plain_ = false;
  bool is_sparse_ = false;
  bool is_gradient_writable_ = false;
  std::array<Operand, 3> operands_;  ///< By `Use`.
  const std::int64_t* rows_ = nullptr;
  SparseRows sums_;
  std::string_view name_;
  Folding folding_;
};

}  // namespace spanstep::internal
