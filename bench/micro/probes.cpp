#include "probes.h"

#include "kernels/simd.h"

namespace spanstep::kernels::SPANSTEP_ISA {
namespace {

constexpr std::int64_t kLine = 16;

void stream(float* a, float* b, float* c, const float* d, std::int64_t count, std::int64_t ahead) {
  for (std::int64_t line = 0; line < count; line += kLine) {
    if (ahead > 0) {
      prefetch(a + line + ahead);
      prefetch(b + line + ahead);
      prefetch(c + line + ahead);
      prefetch(d + line + ahead);
    }
#pragma GCC unroll 16
    for (std::int64_t i = line; i < line + kLine; i += kLanes) {
      const V x = load(d + i);
      const V sums[] = {hn::Add(load(a + i), x), hn::Add(load(b + i), x), hn::Add(load(c + i), x)};
      store(sums[0], a + i);
      store(sums[1], b + i);
      store(sums[2], c + i);
    }
  }
}

float read(const float* a, std::int64_t count, std::int64_t ahead) {
  VU all = hn::Zero(kU);
  for (std::int64_t line = 0; line < count; line += kLine) {
    if (ahead > 0) prefetch(a + line + ahead);
#pragma GCC unroll 16
    for (std::int64_t i = 0; i < kLine; i += kLanes) all = hn::Or(all, bits_of(load(a + line + i)));
  }
  return hn::GetLane(hn::MaxOfLanes(kF, from_bits(all)));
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

}  // namespace spanstep::kernels::SPANSTEP_ISA
