// Highway, set up for one instruction set, and the vector helpers that all kernels share.
// Kernel files use no standard containers or algorithms: their weak symbols would be merged with
// those of other instruction sets.
#pragma once

// Vectors are members of structs here, which rules out targets of unknown vector size.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#if defined(SPANSTEP_PORTABLE)
#define HWY_COMPILE_ONLY_EMU128
#else
#define HWY_COMPILE_ONLY_STATIC
#endif
#define HWY_DISABLE_PCLMUL_AES
// Sanitizers would turn on assertions that call into libhwy, which is not linked.
#define HWY_IS_DEBUG_BUILD 0

#if defined(__aarch64__)
// With this on, its functions demand the crypto extension of every function that inlines them.
#include <hwy/detect_targets.h>
#undef HWY_HAVE_RUNTIME_DISPATCH
#define HWY_HAVE_RUNTIME_DISPATCH 0
#endif

#include <hwy/highway.h>

#include <cstdint>
#include <cstring>

#include "base/assertion.h"
#include "spanstep/dtype.h"

#if defined(SPANSTEP_LEAST_LANES)
static_assert(HWY_MAX_BYTES >= 4 * SPANSTEP_LEAST_LANES && HWY_NATIVE_FMA,
              "the flags did not select the Highway target that they were meant to");
#endif

#define SPANSTEP_HOT __attribute__((always_inline))  // For the products' innermost loops.
#if defined(SPANSTEP_SANITIZED)  // Instrumenting every inlined copy would take minutes.
#define SPANSTEP_INLINE inline
#define SPANSTEP_LAMBDA
#else
#define SPANSTEP_INLINE [[gnu::always_inline]] inline
#define SPANSTEP_LAMBDA SPANSTEP_HOT
#endif

namespace spanstep::internal::kernels::SPANSTEP_ISA {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Ints = hn::ScalableTag<std::int32_t>;
using Words = hn::ScalableTag<std::uint32_t>;
using Doubles = hn::ScalableTag<double>;
using Shorts = hn::Rebind<std::uint16_t, Floats>;

constexpr Floats kF;
constexpr Ints kI;
constexpr Words kU;
constexpr Doubles kD;
constexpr Shorts kS;

using V = hn::Vec<Floats>;
using VI = hn::Vec<Ints>;
using VU = hn::Vec<Words>;
using VD = hn::Vec<Doubles>;

constexpr std::int64_t kLanes = hn::MaxLanes(kF);
constexpr std::int64_t kDoubleLanes = hn::MaxLanes(kD);

template <class T>
SPANSTEP_INLINE constexpr T least(T a, T b) {
  return b < a ? b : a;
}
template <class T>
SPANSTEP_INLINE constexpr T most(T a, T b) {
  return a < b ? b : a;
}

SPANSTEP_INLINE V splat(float x) { return hn::Set(kF, x); }
SPANSTEP_INLINE VU word(std::uint32_t x) { return hn::Set(kU, x); }
SPANSTEP_INLINE VU bits_of(V x) { return hn::BitCast(kU, x); }
SPANSTEP_INLINE V from_bits(VU x) { return hn::BitCast(kF, x); }
SPANSTEP_INLINE V load(const float* from) { return hn::LoadU(kF, from); }
SPANSTEP_INLINE void store(V x, float* to) { hn::StoreU(x, kF, to); }
SPANSTEP_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }

/// Zeroes the lanes from `count` on.
SPANSTEP_INLINE V first_lanes(V x, std::int64_t count) {
  return hn::IfThenElseZero(hn::FirstN(kF, static_cast<std::size_t>(count)), x);
}

/// Applies a scalar function to each lane, for what the baseline has no instruction for.
template <class Function>
SPANSTEP_INLINE V map_lanes(V x, Function function) {
  float lanes[kLanes];
  store(x, lanes);
  for (std::int64_t lane = 0; lane < kLanes; ++lane) lanes[lane] = function(lanes[lane], lane);
  return load(lanes);
}

/// a * b + c with one rounding on every target; `MulAdd` rounds twice where there is no FMA.
SPANSTEP_INLINE V fused(V a, V b, V c) {
#if HWY_NATIVE_FMA
  return hn::MulAdd(a, b, c);
#else
  float factors[kLanes];
  float addends[kLanes];
  store(b, factors);
  store(c, addends);
  return map_lanes(
      a, [&](float x, std::int64_t i) { return __builtin_fmaf(x, factors[i], addends[i]); });
#endif
}

/// A vector of floats as doubles, in the same lane order. Sums of squares are kept so: they cannot
/// overflow or underflow, and a variance does not cancel.
struct Wide {
  static constexpr int kParts = kLanes > 1 ? 2 : 1;
  static constexpr std::int64_t kPartLanes = kLanes / kParts;

  SPANSTEP_INLINE Wide() {
    for (VD& part : parts) part = hn::Zero(kD);
  }
  SPANSTEP_INLINE explicit Wide(V x) {
#if HWY_TARGET == HWY_SCALAR
    parts[0] = hn::PromoteTo(kD, x);
#else
    const hn::Half<Floats> half;
    parts[0] = hn::PromoteTo(kD, hn::LowerHalf(half, x));
    parts[1] = hn::PromoteTo(kD, hn::UpperHalf(half, x));
#endif
  }
  /// The other lanes are zero.
  SPANSTEP_INLINE explicit Wide(VD x) : Wide() { parts[0] = x; }

  SPANSTEP_INLINE void add(const Wide& x) {
    for (int i = 0; i < kParts; ++i) parts[i] = hn::Add(parts[i], x.parts[i]);
  }
  SPANSTEP_INLINE void add_square(const Wide& x) {
    for (int i = 0; i < kParts; ++i) parts[i] = hn::MulAdd(x.parts[i], x.parts[i], parts[i]);
  }
  SPANSTEP_INLINE void store_to(double* to) const {
    for (int i = 0; i < kParts; ++i) hn::StoreU(parts[i], kD, to + i * kPartLanes);
  }

  /// The lanes added from first to last.
  [[nodiscard]] SPANSTEP_INLINE double total() const {
    double lanes[kLanes];
    store_to(lanes);
    double sum = 0;
    for (const double lane : lanes) sum += lane;
    return sum;
  }

  VD parts[kParts];
};

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
