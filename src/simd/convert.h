// Loads and stores of any element type, whole vectors or their first lanes.
#pragma once

#include "simd/simd.h"

// Elsewhere Highway's f16 conversions truncate and lose Inf and NaN.
#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || (HWY_ARCH_ARM_A64 && HWY_TARGET < HWY_EMU128)
#define SPANSTEP_NATIVE_F16 1
#define SPANSTEP_F16_FUNCTION SPANSTEP_INLINE
#else
#define SPANSTEP_NATIVE_F16 0
#define SPANSTEP_F16_FUNCTION [[gnu::noinline]] inline  // Too long to copy into every loop.
#endif

namespace spanstep::internal::kernels::SPANSTEP_ISA {

SPANSTEP_INLINE V load_bf16(const void* from) {
  const auto halves = hn::LoadU(kS, static_cast<const std::uint16_t*>(from));
  return from_bits(hn::ShiftLeft<16>(hn::PromoteTo(kU, halves)));
}

/// Keeps the upper half of each lane.
SPANSTEP_INLINE void store_bf16(VU bits, void* to) {
  const VI upper = hn::BitCast(kI, hn::ShiftRight<16>(bits));
  hn::StoreU(hn::DemoteTo(kS, upper), kS, static_cast<std::uint16_t*>(to));
}

SPANSTEP_F16_FUNCTION V load_f16(const void* from) {
  const auto* halves = static_cast<const std::uint16_t*>(from);
#if SPANSTEP_NATIVE_F16
  const hn::Rebind<hwy::float16_t, Floats> tag;
  return hn::PromoteTo(kF, hn::BitCast(tag, hn::LoadU(kS, halves)));
#else
  return map_lanes(hn::Zero(kF),
                   [&](float, std::int64_t i) { return to_float(Float16{halves[i]}); });
#endif
}

/// Rounds to nearest even.
SPANSTEP_F16_FUNCTION void store_f16(V x, void* to) {
  auto* halves = static_cast<std::uint16_t*>(to);
#if SPANSTEP_NATIVE_F16
  const hn::Rebind<hwy::float16_t, Floats> tag;
  hn::StoreU(hn::BitCast(kS, hn::DemoteTo(tag, x)), kS, halves);
#else
  float lanes[kLanes];
  store(x, lanes);
  for (std::int64_t i = 0; i < kLanes; ++i) halves[i] = to_f16(lanes[i]).bits;
#endif
}

// Rare beside float32 arithmetic, so these two stay out of the loops.

[[gnu::noinline]] inline V load_f64(const void* from) {
  return map_lanes(hn::Zero(kF), [&](float, std::int64_t i) {
    return static_cast<float>(static_cast<const double*>(from)[i]);
  });
}

[[gnu::noinline]] inline void store_f64(V x, void* to) {
  Wide(x).store_to(static_cast<double*>(to));
}

/// `x` plus `increment` units in the last place, except that a NaN stays one.
SPANSTEP_INLINE VU nudge(V x, VU increment) {
  return hn::Add(bits_of(x), hn::And(increment, bits_of(hn::VecFromMask(kF, hn::Eq(x, x)))));
}

/// Rounds to the nearest bf16, ties to even.
SPANSTEP_INLINE V round_bf16(V x) {
  const VU odd = hn::And(hn::ShiftRight<16>(bits_of(x)), word(1));
  return from_bits(hn::And(nudge(x, hn::Add(odd, word(0x7FFF))), word(0xFFFF0000)));
}

SPANSTEP_INLINE V round_to(DType dtype, V x) {
  std::uint16_t halves[kLanes];
  switch (dtype) {
    case DType::bf16:
      return round_bf16(x);
    case DType::f16:
      store_f16(x, halves);
      return load_f16(halves);
    default:
      break;
  }
  return x;
}

SPANSTEP_INLINE V load_as(DType dtype, const void* from) {
  switch (dtype) {
    case DType::f32:
      return load(static_cast<const float*>(from));
    case DType::bf16:
      return load_bf16(from);
    case DType::f16:
      return load_f16(from);
      [[unlikely]] case DType::f64 : return load_f64(from);
    case DType::i8:
      break;
  }
  __builtin_unreachable();
}

/// Rounds to nearest even.
SPANSTEP_INLINE void store_as(DType dtype, V x, void* to) {
  switch (dtype) {
    case DType::f32:
      return store(x, static_cast<float*>(to));
    case DType::bf16:
      return store_bf16(bits_of(round_bf16(x)), to);
    case DType::f16:
      return store_f16(x, to);
      [[unlikely]] case DType::f64 : return store_f64(x, to);
    case DType::i8:
      break;
  }
  __builtin_unreachable();
}

/// 32 random bits a lane, from a step's key plus a multiple of each element's index. The key makes
/// each lane uniform, and independent of all other steps; one round of mixing is enough to hide the
/// pattern between neighbors.
SPANSTEP_INLINE VU random_bits(VU x) {
  return hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), word(0x85EBCA6B));
}

/// Rounds up or down with the odds that make the mean exact. `noise` is uniform in [0, 2^16).
SPANSTEP_INLINE V round_stochastic(DType half, V x, VU noise) {
  if (half == DType::bf16) return from_bits(hn::And(nudge(x, noise), word(0xFFFF0000)));
  // f16 subnormals are spaced like the lowest normal binade, so they are rounded there.
  const V lowest = splat(0x1p-14F);
  const V lift = hn::IfThenElseZero(hn::Lt(hn::Abs(x), lowest), lowest);
  const VU nudged = nudge(hn::Add(hn::Abs(x), lift), hn::ShiftRight<3>(noise));
  return hn::CopySign(hn::Sub(from_bits(hn::And(nudged, word(0xFFFFE000))), lift), x);
}

/// Copies fewer than two vectors' bytes, an even number, in pieces of fixed size.
SPANSTEP_INLINE void copy_short(void* to, const void* from, std::int64_t bytes) {
  std::int64_t done = 0;
#pragma GCC unroll 6
  for (std::int64_t piece = 4 * kLanes; piece >= 2; piece /= 2) {
    if ((bytes & piece) == 0) continue;
    std::memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, piece);
    done += piece;
  }
}

// Tails go through a buffer, so they use the arithmetic of whole vectors and touch no other byte.

/// The other lanes are zero.
[[gnu::noinline]] inline V load_first(DType dtype, const void* from, std::int64_t count) {
  double buffer[kLanes] = {};
  copy_short(buffer, from, count * size_of(dtype));
  return load_as(dtype, buffer);
}

[[gnu::noinline]] inline void store_first(DType dtype, V x, void* to, std::int64_t count) {
  double buffer[kLanes];
  store_as(dtype, x, buffer);
  copy_short(to, buffer, count * size_of(dtype));
}

[[gnu::noinline]] inline VD load_first_doubles(const void* from, std::int64_t count) {
  double buffer[kLanes] = {};
  copy_short(buffer, from, count * 8);
  return hn::LoadU(kD, buffer);
}

[[gnu::noinline]] inline void store_first_doubles(VD x, void* to, std::int64_t count) {
  double buffer[kLanes];
  hn::StoreU(x, kD, buffer);
  copy_short(to, buffer, count * 8);
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
