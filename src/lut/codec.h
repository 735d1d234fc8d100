// What a `Lut` holds, and the geometry of its pages.
#pragma once

#include <algorithm>

#include "exec/grid.h"
#include "exec/threads.h"
#include "lut/lut_kernels.h"
#include "lut/page_kernels.h"
#include "simd/memory_kernels.h"
#include "spanstep/lut.h"

namespace spanstep::internal {

/// Tokens cut into runs whose lengths differ by at most one, the longer ones first.
struct Segments {
  std::int64_t tokens = 0;
  std::int64_t count = 1;

  [[nodiscard]] std::int64_t start(std::int64_t segment) const {
    return segment * (tokens / count) + std::min(segment, tokens % count);
  }

  [[nodiscard]] std::int64_t of_token(std::int64_t token) const {
    const std::int64_t shorter = tokens / count;
    const std::int64_t longer_ones = tokens % count;
    return token < start(longer_ones) ? token / (shorter + 1) : (token - longer_ones) / shorter;
  }
};

struct LutCodec {
  explicit LutCodec(const LutOptions& checked);

  [[nodiscard]] LutLayout layout(const Extents& extent) const;

  enum class Task { fit, encode, both };

  /// Only what the task makes is written.
  void quantize(const ConstView& values, Task wanted, std::uint8_t* codes, float* codebooks);

  float* floats(std::int64_t count) {
    scratch.reserve(count * sizeof(float), {"scratch"});
    return reinterpret_cast<float*>(scratch.span().data());
  }

  /// Checks the operands of a product with a page. Gives a dense copy of `in`, which is
  /// [n, depth], and zeroed sums of [n, stride] for `out`, which is [n, columns].
  std::array<float*, 2> stage_product(const Subject& subject, const ConstView& in,
                                      std::int64_t depth, const View& out, std::int64_t columns,
                                      std::int64_t stride);

  /// `out` is [pages, tokens from `first_token` on, dim].
  void decode(const LutLayout& shape, const std::uint8_t* codes, const float* codebooks,
              std::int64_t first_token, const Grid& out, const Extents& extent) const;

  LutOptions options;
  Threads team;
  Isa isa;
  const kernels::LutKernels& kernels;
  const kernels::MemoryKernels& memory;
  const kernels::PageKernels& pages;
  Buffer scratch;
};

}  // namespace spanstep::internal
