// The codec's rotation R: fixed random signs, then the Walsh-Hadamard transform, which is its own
// inverse. So R' is the same two steps in the other order. Stored caches depend on R.
#include "kv/kernel_parts.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA::cache {
namespace {

/// The Walsh-Hadamard transform of each column, without its factor 1 / sqrt(rows). The rows are
/// contiguous. It takes two stages at a time, and then the last if their number is odd.
SPANSTEP_INLINE void butterflies(FloatMatrix x) {
  SPANSTEP_ASSERT(x.stride % kLanes == 0);
  float* const rows = x.data;
  const std::int64_t total = x.rows * x.stride;
  std::int64_t gap = x.stride;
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

/// The same among the first `size` lanes of a vector.
SPANSTEP_INLINE V lane_butterflies(V x, std::int64_t size) {
  unrolled<4>([&](int stage) SPANSTEP_LAMBDA {
    const int gap = 1 << stage;
    if (gap >= kLanes || gap >= size) return;
    const auto upper = hn::RebindMask(kF, hn::TestBit(hn::Iota(kI, 0), hn::Set(kI, gap)));
    x = hn::MulAdd(x, hn::IfThenElse(upper, splat(-1), splat(1)), swap_lanes(x, gap));
  });
  return x;
}

/// `factor`, with the random-looking sign of each channel.
SPANSTEP_INLINE V signed_factor(VU channel, float factor) {
  const VU hash = hn::Mul(hn::Mul(channel, channel), word(0x9E3779B9U));
  return hn::Xor(splat(factor), from_bits(hn::And(hash, word(0x80000000U))));
}

/// Calls `body(first, size, factor)` for each transform. A `dim` that is no power of two gets two
/// that overlap: of its first channels, then of its last.
template <class Body>
SPANSTEP_INLINE void for_each_transform(std::int64_t dim, bool inverse, Body body) {
  const std::int64_t size = std::int64_t{1} << (63 - __builtin_clzll(dim));
  const float factor = 1 / __builtin_sqrtf(static_cast<float>(size));
  for (int pass = 0; pass < (size == dim ? 1 : 2); ++pass)
    body((pass == 1) != inverse ? dim - size : 0, size, factor);
}

void transform_columns(FloatMatrix x, bool inverse) {
  for_each_transform(x.rows, inverse, [&](std::int64_t first, std::int64_t size, float factor) {
    const FloatMatrix part = x.row_slice(first, size);
    if (inverse) butterflies(part);
    for (std::int64_t i = 0; i < size; ++i) {
      const V sign = signed_factor(word(static_cast<std::uint32_t>(i)), factor);
      for (float* at = part[i]; at < part[i + 1]; at += kLanes) store(hn::Mul(load(at), sign), at);
    }
    if (!inverse) butterflies(part);
  });
}

// Along a row, the first stages pair lanes within a vector, and the later ones pair whole vectors.
// This takes `kVectors` of them through their stages in registers.
template <bool kInverse, int kVectors>
void transform_in_registers(float* data, std::int64_t rows, std::int64_t size, std::int64_t stride,
                            float factor) {
  const FloatMatrix x = {data, rows, size, stride};
  const auto among_blocks = [&] {
    for (std::int64_t n = 0; x.columns > kVectors * kLanes && n < x.rows; ++n)
      butterflies({x[n], x.columns / (kVectors * kLanes), kVectors * kLanes, kVectors * kLanes});
  };
  if (kInverse) among_blocks();
  const std::int64_t lanes = kVectors > 1 ? kLanes : least(x.columns, kLanes);
  const auto live = hn::FirstN(kF, static_cast<std::size_t>(lanes));
  for (std::int64_t i = 0; i < x.columns; i += kVectors * kLanes) {
    V signs[kVectors];
    unrolled<kVectors>([&](int j) SPANSTEP_LAMBDA {
      const auto first = static_cast<std::uint32_t>(i + j * kLanes);
      signs[j] = signed_factor(hn::Add(hn::Iota(kU, 0), word(first)), factor);
    });
    for (std::int64_t n = 0; n < x.rows; ++n) {
      V v[kVectors];
      unrolled<kVectors>([&](int j) SPANSTEP_LAMBDA {
        v[j] = load(x[n] + i + j * kLanes);
        if (!kInverse) v[j] = lane_butterflies(hn::Mul(v[j], signs[j]), lanes);
      });
      unrolled<3 * kVectors>([&](int k) SPANSTEP_LAMBDA {
        const int gap = 1 << (k / kVectors);
        const int j = k % kVectors;
        if (gap >= kVectors || (j & gap) != 0) return;
        const V sum = hn::Add(v[j], v[j + gap]);
        v[j + gap] = hn::Sub(v[j], v[j + gap]);
        v[j] = sum;
      });
      unrolled<kVectors>([&](int j) SPANSTEP_LAMBDA {
        float* at = x[n] + i + j * kLanes;
        if (kInverse) v[j] = hn::Mul(lane_butterflies(v[j], lanes), signs[j]);
        store(kVectors > 1 ? v[j] : hn::IfThenElse(live, v[j], load(at)), at);
      });
    }
  }
  if (!kInverse) among_blocks();
}

template <bool kInverse>
SPANSTEP_INLINE void transform_rows(const FloatMatrix& x) {
  SPANSTEP_ASSERT(is_padded(x));
  for_each_transform(x.columns, kInverse, [&](std::int64_t first, std::int64_t size, float factor) {
    (size >= 8 * kLanes ? transform_in_registers<kInverse, 8>
     : size >= 4 * kLanes
         ? transform_in_registers<kInverse, 4>
         : transform_in_registers<kInverse, 1>)(x.data + first, x.rows, size, x.stride, factor);
  });
}

}  // namespace

void rotate_rows(FloatMatrix x) { transform_rows<false>(x); }
void unrotate_rows(FloatMatrix x) { transform_rows<true>(x); }
void rotate_columns(FloatMatrix x) { transform_columns(x, false); }
void unrotate_columns(FloatMatrix x) { transform_columns(x, true); }

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA::cache
