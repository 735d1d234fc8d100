// The codec's rotation R: fixed random signs, then the Walsh-Hadamard transform, which is its own
// inverse. So R' is the same two steps in the other order. Stored caches depend on R.
#include "kv/kernel_parts.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA::cache {
namespace {

/// The Walsh-Hadamard transform of each column, without its factor 1 / sqrt(rows). The rows are
/// contiguous. It takes two stages at a time, and then the last if their number is odd.
SPANSTEP_INLINE void butterflies(FloatMatrix x) {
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
    const VI lane = hn::Iota(kI, 0);
    V partner = hn::TableLookupLanes(x, hn::IndicesFromVec(kF, lane ^ hn::Set(kI, gap)));
#if HWY_TARGET != HWY_SCALAR
    // Shuffles within 128 bits are cheaper.
    if (gap == 1) partner = hn::Shuffle2301(x);
    if (gap == 2) partner = hn::Shuffle1032(x);
#endif
    const auto upper = hn::RebindMask(kF, hn::TestBit(lane, hn::Set(kI, gap)));
    x = hn::MulAdd(x, hn::IfThenElse(upper, splat(-1), splat(1)), partner);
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
void transform_rows(FloatMatrix x, bool inverse) {
  for_each_transform(x.columns, inverse, [&](std::int64_t first, std::int64_t size, float factor) {
    const FloatMatrix part = x.column_slice(first, size);
    const auto across_vectors = [&] {
      for (std::int64_t n = 0; n < part.rows; ++n)
        butterflies({part[n], size / kLanes, kLanes, kLanes});
    };
    if (inverse) across_vectors();
    const auto live = hn::FirstN(kF, static_cast<std::size_t>(least(size, kLanes)));
    for (std::int64_t i = 0; i < size; i += kLanes) {
      const VU channels = hn::Add(hn::Iota(kU, 0), word(static_cast<std::uint32_t>(i)));
      const V sign = signed_factor(channels, factor);
      for (std::int64_t n = 0; n < part.rows; ++n) {
        const V before = load(part[n] + i);
        const V after = inverse ? hn::Mul(lane_butterflies(before, size), sign)
                                : lane_butterflies(hn::Mul(before, sign), size);
        store(hn::IfThenElse(live, after, before), part[n] + i);
      }
    }
    if (!inverse) across_vectors();
  });
}

}  // namespace

void rotate_rows(FloatMatrix x) { transform_rows(x, false); }
void unrotate_rows(FloatMatrix x) { transform_rows(x, true); }
void rotate_columns(FloatMatrix x) { transform_columns(x, false); }
void unrotate_columns(FloatMatrix x) { transform_columns(x, true); }

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA::cache
