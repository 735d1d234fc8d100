// The codec's rotation: fixed signs, then the Walsh-Hadamard transform. Stored caches depend on it.
#include "kv/kernel_parts.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA::cache {
namespace {

/// The Walsh-Hadamard transform of `size` rows, but for its factor.
SPANSTEP_INLINE void butterflies(float* rows, std::int64_t size, std::int64_t width) {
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

}  // namespace

void rotate_columns(const KvRows& rows, bool inverse) {
  const std::int64_t width = rows.stride;
  for_each_transform(rows.count, inverse, [&](std::int64_t first, std::int64_t size, float factor) {
    float* block = rows.data + first * width;
    if (inverse) butterflies(block, size, width);
    for (std::int64_t i = 0; i < size; ++i) {
      const V sign = signed_factor(word(static_cast<std::uint32_t>(i)), factor);
      for (float* at = block + i * width; at < block + (i + 1) * width; at += kLanes)
        store(hn::Mul(load(at), sign), at);
    }
    if (!inverse) butterflies(block, size, width);
  });
}

void rotate_rows(const KvRows& rows, std::int64_t dim, bool inverse) {
  const std::int64_t stride = rows.stride;
  for_each_transform(dim, inverse, [&](std::int64_t first, std::int64_t size, float factor) {
    float* const block = rows.data + first;
    const std::int64_t total = rows.count * stride;
    const auto across_vectors = [&] {
      for (std::int64_t row = 0; row < total; row += stride)
        butterflies(block + row, size / kLanes, kLanes);
    };
    if (inverse) across_vectors();
    const auto live = hn::FirstN(kF, static_cast<std::size_t>(least(size, kLanes)));
    for (std::int64_t i = 0; i < size; i += kLanes) {
      const VU channels = hn::Add(hn::Iota(kU, 0), word(static_cast<std::uint32_t>(i)));
      const V sign = signed_factor(channels, factor);
      for (std::int64_t at = i; at < total + i; at += stride) {
        const V x = load(block + at);
        const V y = inverse ? hn::Mul(lane_butterflies(x, size), sign)
                            : lane_butterflies(hn::Mul(x, sign), size);
        store(hn::IfThenElse(live, y, x), block + at);
      }
    }
    if (!inverse) across_vectors();
  });
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA::cache
