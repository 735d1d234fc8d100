// Moments in 8 bits: a byte for each number, and a bf16 scale for each block of 32 in a row.
//
// A mean square v is a tiny float: its float32's exponent and first three bits, counted down from
// the block's largest, which is the scale and has the code 127. That spans 32 octaves.
//
// A first moment is code * scale * root, where `root` is a power of two within a factor of 2 of
// sqrt(v), or 1 for a rule without v. So a weight keeps its digits beside one with far larger
// gradients.
//
// Rounding is stochastic, or v could not decay and an idle moment would never reach 0.
#pragma once

#include <cstdint>

#include "simd/dispatch.h"

namespace spanstep::internal::kernels {

inline constexpr std::int64_t kNarrowBlock = 32;
/// A first moment, and then mean squares, of which the first is its v.
inline constexpr int kMaxNarrow = 3;

/// Consecutive numbers of one row in float32, in the L1 cache.
struct WideStrip {
  static constexpr std::int64_t kLength = 512;

  alignas(64) float moments[kMaxNarrow][kLength];
};

/// The same in 8 bits, from a block's start on.
struct NarrowStrip {
  int count = 0;  ///< Of the moments.
  std::int64_t length = 0;
  std::int8_t* codes[kMaxNarrow] = {};
  std::uint16_t* scales[kMaxNarrow] = {};
  /// Number i is rounded by a hash of noise_start + i * noise_step.
  std::uint32_t noise_start = 0;
  std::uint32_t noise_step = 0;
};

/// Memory to prefetch meanwhile: `width` bytes for each number.
struct Upcoming {
  const char* start = nullptr;
  std::int64_t width = 0;
};

struct NarrowKernels {
  void (*widen)(const NarrowStrip& from, WideStrip& to, Upcoming upcoming);
  /// It overwrites `from`.
  void (*narrow)(WideStrip& from, const NarrowStrip& to, Upcoming upcoming);
};

SPANSTEP_DISPATCH(NarrowKernels, narrow_kernels)

}  // namespace spanstep::internal::kernels
