#include "probes.h"

#include "simd/simd.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

constexpr std::int64_t kLine = 16;

template <class Float, class Body>
SPANSTEP_INLINE void sweep(Float* start, std::int64_t pitch, std::int64_t count, std::int64_t ahead,
                           Body body) {
  for (Float* line = start; line < start + count; line += kLine) {
    if (ahead > 0) {
#pragma GCC unroll 4
      for (std::int64_t array = 0; array < 4; ++array) prefetch(line + array * pitch + ahead);
    }
#pragma GCC unroll 16
    for (std::int64_t i = 0; i < kLine; i += kLanes) {
      Float* at = line + i;
      body(at, load(at), load(at + pitch), load(at + 2 * pitch), load(at + 3 * pitch));
    }
  }
}

void stream(float* start, std::int64_t pitch, std::int64_t count, std::int64_t ahead) {
  sweep(start, pitch, count, ahead, [&](float* at, V a, V b, V c, V d) SPANSTEP_LAMBDA {
    store(hn::Add(a, d), at);
    store(hn::Add(b, d), at + pitch);
    store(hn::Add(c, d), at + 2 * pitch);
  });
}

float read(const float* start, std::int64_t pitch, std::int64_t count, std::int64_t ahead) {
  V all = hn::Zero(kF);
  sweep(start, pitch, count, ahead, [&](const float*, V a, V b, V c, V d) SPANSTEP_LAMBDA {
    all = hn::Or(all, hn::Or(hn::Or(a, b), hn::Or(c, d)));
  });
  return hn::GetLane(hn::MaxOfLanes(kF, all));
}

double multiply(std::int64_t rounds, float* sink) {
  constexpr int kChains = 12;
  const V factor = splat(*sink);
  V sums[kChains];
#pragma GCC unroll 12
  for (int i = 0; i < kChains; ++i) sums[i] = splat(static_cast<float>(i));
  for (std::int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (V& sum : sums) sum = hn::MulAdd(sum, factor, factor);
  }
#pragma GCC unroll 12
  for (int i = 1; i < kChains; ++i) sums[0] = hn::Add(sums[0], sums[i]);
  *sink = hn::GetLane(sums[0]);
  return 2.0 * kChains * kLanes * static_cast<double>(rounds);
}

}  // namespace

const Probes kProbes = {stream, read, multiply};

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
