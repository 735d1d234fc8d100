// What a rule remembers about one parameter, and where that is stored.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

#include "spanstep/rules.h"
#include "spanstep/view.h"

namespace spanstep {

/// How bf16 and f16 weights keep changes smaller than their spacing.
enum class HalfWeights {
  master_copy,  ///< A float32 copy in the state. It follows weights that the host overwrites.
  stochastic,   ///< Stochastic rounding, with no copy.
};

struct Precision {
  /// Of the moments: f32, or with stochastic rounding bf16 or i8. Under i8, which AdamW and Muon
  /// have, a moment NAME is two tensors: NAME_codes, and NAME_scales for each 32 in a row. Rules
  /// that compute in double for f64 weights keep their moments in f64.
  DType state_dtype = DType::f32;
  HalfWeights half_weights = HalfWeights::master_copy;

  friend bool operator==(const Precision&, const Precision&) = default;
};

struct StateTensor {
  /// PyTorch's where it has one, such as "exp_avg". A built-in rule's never dangles; a custom
  /// rule's lasts as long as the rule or this state.
  std::string_view name = {};
  View view = {};
};

/// A rule's tensors for one parameter. All zeros is the state before the first step.
///
/// Tensors that hold a value per weight share their strides, and their rows or their columns are
/// contiguous. A step is fastest when that agrees with the weights and the gradient.
class SPANSTEP_API State {
 public:
  State() = default;

  /// The tensors that `rule` needs for weights of this shape and type, with no memory yet: give
  /// them some by `place`, or by assigning each one's view. They are dense, and column-major if the
  /// weights are and the state is not i8.
  State(const Rule& rule, const ConstView& weights, const Precision& precision = {});

  /// The bytes that `place` needs.
  [[nodiscard]] std::size_t bytes() const;

  /// Lays the tensors out in `memory`, which is aligned to 4 bytes, or 8 if a tensor is f64, and
  /// not touched here.
  void place(std::span<std::byte> memory);

  /// Throws if there is no such tensor.
  [[nodiscard]] View& operator[](std::string_view name);
  [[nodiscard]] const View& operator[](std::string_view name) const;

  [[nodiscard]] std::span<StateTensor> tensors() { return {tensors_.data(), count_}; }
  [[nodiscard]] std::span<const StateTensor> tensors() const { return {tensors_.data(), count_}; }

 private:
  std::array<StateTensor, 8> tensors_ = {};
  std::array<bool, 8> has_slots_ = {};
  std::size_t count_ = 0;
  std::shared_ptr<const void> name_owner_;
};

}  // namespace spanstep
