// Kernels that only read or move values. The optimizers and the quantizer share them.
#pragma once

#include <cstdint>

#include "simd/dispatch.h"
#include "spanstep/dtype.h"

namespace spanstep::internal::kernels {

/// Lines of elements. Both strides are in elements.
struct Lines {
  void* data = nullptr;
  DType dtype = DType::f32;
  std::int64_t stride = 0;  ///< From line to line.
  std::int64_t step = 1;    ///< Along a line.
};

struct MemoryKernels {
  /// Copies between any strides. Types differ only by a conversion, which rounds to nearest even.
  /// i8 is not converted.
  void (*copy)(const Lines& from, const Lines& to, std::int64_t lines, std::int64_t length);
  /// Summed in double, so that for narrower types it is finite exactly if every value is.
  double (*sum_squares)(const Lines& values, std::int64_t lines, std::int64_t length);
  /// The mean of contiguous float32 lines, summed from the first on. `length` is a multiple of 16.
  void (*mean_of_lines)(const Lines& values, std::int64_t lines, std::int64_t length, float* mean);
  /// Brings floats into the finite range of `dtype`, so that a copy to it gives no infinity.
  void (*saturate)(float* values, std::int64_t count, DType dtype);
};

SPANSTEP_DISPATCH(MemoryKernels, memory_kernels)

}  // namespace spanstep::internal::kernels
