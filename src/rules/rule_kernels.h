// The arithmetic of the update rules, on blocks whose lines are contiguous.
#pragma once

#include <cstdint>

#include "simd/memory_kernels.h"

namespace spanstep::internal::kernels {

/// An exponential moving average: x <- keep * x + take * y.
struct Average {
  float keep = 0;
  float take = 1;
};

/// One step's scalars, computed in double and rounded once.
struct Coefficients {
  float grad_scale = 1;
  float step = 0;  ///< w <- weight_keep * w + step * u
  float weight_keep = 1;
  float weight_loss = 0;  ///< weight_keep - 1, without its cancellation
  Average first = {};     ///< Of the first moment.
  Average second = {};    ///< Of the second moment, or of the Nesterov blend.
  float eps = 0;
  float coupled_decay = 0;
  float blend = 0;
  /// As a float's bits, but with an exponent field that goes below zero instead of underflowing.
  std::int32_t eps_squared_bits = 0;
  bool round_bf16 = false;
  bool cautious = false;
};

/// Stochastic rounding draws from a hash of `key` and each element's row-major index, mod 2^32.
struct Noise {
  std::uint32_t key = 0;
  std::uint32_t index = 0;   ///< Of the block's first element.
  std::uint32_t stride = 0;  ///< From line to line.
  std::uint32_t step = 1;    ///< Along a line.
};

/// A buffer of past moments. Its lines have the stride of the first moment's.
struct Slots {
  void* first = nullptr;
  void* second = nullptr;
  std::int64_t pitch = 0;   ///< Elements from slot to slot.
  std::int64_t filled = 0;  ///< With this step's entry.
  std::int64_t filled_before = 0;
  std::int64_t written = -1;  ///< The slot that takes this step's moments, if any.
};

/// Sums of squares, for statistics.
struct ChangeSums {
  double change = 0;
  double weights = 0;
};

/// A rectangle of one parameter. Every operand's `step` is 1; those that a rule lacks are null.
struct Block {
  std::int64_t lines = 0;
  std::int64_t length = 0;
  Lines gradient = {};
  Lines first = {};
  Lines second = {};
  Lines weights = {};
  Lines target = {};           ///< Takes the result: the weights again, or the caller's output.
  Lines master = {};           ///< The float32 copy of half-precision weights.
  Lines work = {};             ///< Float32 scratch: directions on their way to the weights.
  bool writes_change = false;  ///< The result is the change in the weights, not their new value.
  Noise noise = {};
  Slots slots = {};
  ChangeSums* changes = nullptr;  ///< Added to, if given.
};

/// Row rules look at each row twice: to update its state and measure it, then to move it.
enum class RowPass { both, measure, apply };

/// What a row rule measures, in double.
struct RowSums {
  static constexpr int kCount = 4;
  double values[kCount];
};

/// The most rows in a block whose lines are columns.
inline constexpr std::int64_t kMaxCrossRows = 192;

struct Rows {
  RowPass pass = RowPass::both;
  bool across = false;    ///< The block's lines are columns. The bits are the same either way.
  std::int64_t rows = 0;  ///< Of the whole matrix.
  std::int64_t columns = 0;
  RowSums* sums = nullptr;  ///< Per row: written by `measure`, read by `apply`.
  std::int64_t sums_stride = 0;
};

using ElementKernel = void(const Block& block, const Coefficients& coefficients);
using RowKernel = void(const Block& block, const Coefficients& coefficients, const Rows& rows);

struct RuleKernels {
  ElementKernel* adamw;
  ElementKernel* adam_cm;
  ElementKernel* critical_momenta;
  RowKernel* rmnp;
  RowKernel* row_blend;
  /// Updates the momentum, writes its Nesterov blend to `work` and returns that one's squared norm.
  double (*load_momentum)(const Block& block, const Coefficients& coefficients);
  /// Applies u = scale * work.
  void (*apply_work)(const Block& block, const Coefficients& coefficients, float scale);
};

SPANSTEP_DISPATCH(RuleKernels, rule_kernels)

}  // namespace spanstep::internal::kernels
