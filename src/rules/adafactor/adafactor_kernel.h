#pragma once

#include "simd/block.h"

namespace spanstep::internal::kernels {

struct AdafactorScalars {
  Average variance;
};

/// Sums of squares, which a kernel adds to.
struct AdafactorSums {
  double weights = 0;
  double direction = 0;
};

/// u = gain * g * min(of_lines[line] * of_positions[i], limit). Both arrays are in the type of the
/// arithmetic, and null for a flat parameter, where u = gain * g * min(1 / sqrt(variance), limit).
struct AdafactorFactors {
  const void* of_lines;
  const void* of_positions;
  Scalar limit;
  Scalar gain;
};

struct AdafactorKernels {
  /// Adds the squared gradients of each line to `lines`, and of each position along the lines to
  /// `positions`, which is padded to a multiple of 16.
  void (*sum_gradients)(const Block& block, double* lines, double* positions, AdafactorSums& sums);
  /// A flat parameter's variance is updated first, and its weights are summed too.
  void (*sum_directions)(const Block& block, const AdafactorFactors& factors, AdafactorSums& sums);
  void (*apply)(const Block& block, const AdafactorFactors& factors);
};

SPANSTEP_DISPATCH(AdafactorKernels, adafactor_kernels)

}  // namespace spanstep::internal::kernels
