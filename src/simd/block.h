// What a rule's kernel is given: a rectangle of one parameter, and the step's scalars.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "simd/memory_kernels.h"
#include "simd/narrow_kernels.h"

namespace spanstep::internal::kernels {

/// The most state tensors that a rule may declare.
inline constexpr int kMaxState = 6;

/// A number for kernels in either precision.
struct Scalar {
  constexpr Scalar(double value = 0) : Scalar(value, value) {}
  constexpr Scalar(double for_single, double for_double)
      : single(static_cast<float>(for_single)), wide(for_double) {}

  /// For what is added to the root of a mean square. A subnormal one is flushed to zero, and a
  /// positive eps must then stand in for its root.
  static constexpr Scalar eps(double value) {
    return {value > 0 && value < 0x1p-63 ? 0x1p-63 : value,
            value > 0 && value < 0x1p-511 ? 0x1p-511 : value};
  }

  float single;
  double wide;
};

/// What a square, or a sum of them, is capped at.
inline constexpr Scalar kLargestSquare = {3e38, 1e308};

/// An exponential moving average: x <- keep * x + take * y.
struct Average {
  static constexpr Average with(double beta) { return {beta, 1 - beta}; }

  Scalar keep = 0;
  Scalar take = 1;
};

/// w <- w + (step * u + decay * w). The decay joins the update before the one rounding that
/// matters: as a factor of its own, a small one would round to 1.
struct Descent {
  /// For w <- (1 - shrink) w - step_size u.
  static constexpr Descent by(double step_size, double shrink) { return {-step_size, -shrink}; }

  Scalar step = 0;
  Scalar decay = 0;
};

/// The numbers of one step: those that every rule has, and a struct of the rule's own.
class StepScalars {
 public:
  template <class Own>
  void set(const Descent& rates, const Own& scalars) {
    static_assert(sizeof(Own) <= sizeof own_ && std::is_trivially_copyable_v<Own>);
    descent = rates;
    __builtin_memcpy(own_, &scalars, sizeof scalars);
  }

  /// A copy, which stores cannot alias.
  template <class Own>
  [[nodiscard, gnu::always_inline]] Own own() const {
    return *reinterpret_cast<const Own*>(own_);
  }

  Scalar grad_scale = 1;
  Descent descent;
  Scalar average_rate;  ///< How far the average of the weights moves toward them.

 private:
  alignas(double) std::byte own_[192];
};

/// Stochastic rounding draws from a hash of `key` and each element's row-major index, mod 2^32.
struct Noise {
  std::uint32_t key = 0;
  std::uint32_t index = 0;   ///< Of the block's first element.
  std::uint32_t stride = 0;  ///< From line to line.
  std::uint32_t step = 1;    ///< Along a line.
};

/// Sums of squares, for statistics.
struct ChangeSums {
  double change = 0;
  double weights = 0;
};

/// Every operand's `step` is 1; those that the parameter lacks are null.
struct Block {
  std::int64_t lines = 0;
  std::int64_t length = 0;
  Lines gradient = {};
  Lines weights = {};
  Lines target = {};  ///< Takes the result: the weights again, or the caller's output.
  Lines work = {};    ///< Scratch: directions on their way to the weights.

  /// The tensors that have a value per weight, in the order of the rule's definition.
  void* state[kMaxState] = {};
  void* master = nullptr;          ///< The float32 copy of half-precision weights.
  void* average = nullptr;         ///< Of the weights: in float32, or in float64 if they are.
  std::int64_t state_stride = 0;   ///< Of all these, from line to line.
  DType moment_type = DType::f32;  ///< If it is f64, so are all operands and the arithmetic.
  /// So many of the first tensors are codes of 8 bits, for `walk_narrow`. The scales of tensor k
  /// are tensor `kMaxNarrow` + k.
  int narrow_count = 0;
  std::int64_t scale_stride = 0;

  bool writes_change = false;  ///< The result is the change in the weights, not their new value.
  Noise noise = {};
  const StepScalars* scalars = nullptr;
  void* carry = nullptr;          ///< What the rule keeps for this parameter during a step.
  ChangeSums* changes = nullptr;  ///< Added to, if given.
};

using BlockKernel = void(const Block& block);

}  // namespace spanstep::internal::kernels
