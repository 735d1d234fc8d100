#include "lut/page_kernels.h"

#include "lut/packed_kernels.h"
#include "simd/simd.h"

// After simd.h, which configures Highway.
#include <hwy/contrib/math/math-inl.h>

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

/// The orthonormal Walsh-Hadamard transform of `size` rows, but for its factor.
void butterflies(float* rows, std::int64_t size, std::int64_t width) {
  const std::int64_t total = size * width;
  std::int64_t gap = width;
  for (; 4 * gap <= total; gap *= 4) {
    for (float* block = rows; block < rows + total; block += 4 * gap) {
      for (float* at = block; at < block + gap; at += kLanes) {
        const V a = load(at);
        const V b = load(at + gap);
        const V c = load(at + 2 * gap);
        const V d = load(at + 3 * gap);
        store(hn::Add(hn::Add(a, b), hn::Add(c, d)), at);
        store(hn::Add(hn::Sub(a, b), hn::Sub(c, d)), at + gap);
        store(hn::Sub(hn::Add(a, b), hn::Add(c, d)), at + 2 * gap);
        store(hn::Sub(hn::Sub(a, b), hn::Sub(c, d)), at + 3 * gap);
      }
    }
  }
  for (float* at = rows; gap < total && at < rows + gap; at += kLanes) {
    const V a = load(at);
    const V b = load(at + gap);
    store(hn::Add(a, b), at);
    store(hn::Sub(a, b), at + gap);
  }
}

/// Gives row i a fixed, random-looking sign, and the transform's factor. Stored caches depend on
/// it.
void flip_signs(float* rows, std::int64_t size, std::int64_t width) {
  const float factor = 1 / __builtin_sqrtf(static_cast<float>(size));
  for (std::int64_t i = 0; i < size; ++i) {
    const auto hash = static_cast<std::uint32_t>(i * i) * 0x9E3779B9U;
    const V sign = hn::Xor(splat(factor), from_bits(word(hash & 0x80000000U)));
    for (float* at = rows + i * width; at < rows + (i + 1) * width; at += kLanes)
      store(hn::Mul(load(at), sign), at);
  }
}

/// A `dim` that is no power of two gets two overlapping transforms: its first rows, then its last.
void rotate(float* rows, std::int64_t dim, std::int64_t width, bool inverse) {
  const std::int64_t size = std::int64_t{1} << (63 - __builtin_clzll(dim));
  for (int pass = 0; pass < (size == dim ? 1 : 2); ++pass) {
    float* block = rows + ((pass == 1) != inverse ? dim - size : 0) * width;
    if (!inverse) flip_signs(block, size, width);
    butterflies(block, size, width);
    if (inverse) flip_signs(block, size, width);
  }
}

void adjust_rows(float* rows, std::int64_t dim, std::int64_t width, const float* factors,
                 const float* offsets) {
  for (std::int64_t c = 0; c < dim; ++c) {
    const V factor = splat(factors == nullptr ? 1 : factors[c]);
    const V offset = splat(offsets == nullptr ? 0 : offsets[c]);
    for (float* at = rows + c * width; at < rows + (c + 1) * width; at += kLanes) {
      store(hn::MulAdd(load(at), factor, offset), at);
    }
  }
}

void scale_columns(float* rows, std::int64_t dim, std::int64_t width, const float* factors) {
  for (std::int64_t c = 0; c < dim; ++c, rows += width) {
    for (std::int64_t t = 0; t < width; t += kLanes)
      store(hn::Mul(load(rows + t), load(factors + t)), rows + t);
  }
}

void column_dots(const float* a, const float* b, std::int64_t dim, std::int64_t width,
                 float* sums) {
  for (std::int64_t t = 0; t < width; t += kLanes) {
    V sum = hn::Zero(kF);
    for (std::int64_t at = t; at < dim * width; at += width)
      sum = hn::MulAdd(load(a + at), load(b + at), sum);
    store(sum, sums + t);
  }
}

float soften(float* scores, std::int64_t count, float* top) {
  V greatest = splat(*top);
  for (std::int64_t i = 0; i < count; i += kLanes) {
    const auto live = hn::FirstN(kF, static_cast<std::size_t>(least(kLanes, count - i)));
    greatest = hn::Max(greatest, hn::IfThenElse(live, load(scores + i), greatest));
  }
  greatest = hn::MaxOfLanes(kF, greatest);
  *top = hn::GetLane(greatest);
  V sum = hn::Zero(kF);
  for (std::int64_t i = 0; i < count; i += kLanes) {
    const V below = hn::Sub(load(scores + i), greatest);
    const V power = hn::IfThenElse(hn::Eq(below, below), hn::Exp(kF, below), below);  // Keeps NaN.
    const V weight = hn::IfThenZeroElse(hn::Lt(below, splat(-85)), power);
    store(weight, scores + i);
    sum = hn::Add(sum, first_lanes(weight, least(kLanes, count - i)));
  }
  return hn::GetLane(hn::SumOfLanes(kF, sum));
}

}  // namespace

const PageKernels kPageKernels = {kLanes, pack,        expand,        mix,         score,
                                  rotate, adjust_rows, scale_columns, column_dots, soften};

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
