// What the cache's kernel files call in each other. kernels.h has the contracts of the uncommented.
#pragma once

#include "kv/kernels.h"
#include "simd/lanes.h"
#include "simd/lookup.h"
#include "simd/small_product.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA::cache {

void multiply(ConstFloatMatrix a, StridedRows<const void> b, DType dtype, FloatMatrix out,
              Output output);
void add_moments(ConstFloatMatrix queries, float* products, float* sums);

/// out = a levels[codes], for at most `kTileQueries` rows of a, whose padding is zero.
/// With vectors, it first rounds a to bytes or, for codes of more than 4 bits, to 16 bits.
void multiply_codes(const FloatMatrix& a, const PackedHead& head, const FloatMatrix& out);
/// out = levels[codes]
void look_up_levels(const PackedHead& head, FloatMatrix out);
void pack(StridedRows<const std::uint8_t> codes, const PackedHead& head);

void rotate_rows(FloatMatrix x);
void rotate_columns(FloatMatrix x);
/// The same two with R', which undoes R.
void unrotate_rows(FloatMatrix x);
void unrotate_columns(FloatMatrix x);

void round_to_dtype(FloatMatrix x, DType dtype);
void channel_statistics(ConstFloatMatrix x, const float* mask, float* means, float* deviations);
void token_rms(ConstFloatMatrix x, const float* offsets, const float* factors, float* out);
void normalize_channels(FloatMatrix x, const float* means, const float* centered,
                        const float* factors);
void factor_hessian(Hessian hessian, float floor);
void round_tokens(FloatMatrix x, const KvLevels& levels, Hessian hessian,
                  const RoundingScratch& scratch, StridedRows<std::uint8_t> codes, float* scales);

SPANSTEP_INLINE float sum_of(V x) { return hn::GetLane(hn::SumOfLanes(kF, x)); }

/// Whether each row has room for whole vectors on every instruction set.
template <class T>
SPANSTEP_INLINE bool is_padded(StridedRows<T> x) {
  return x.stride >= padded(x.columns);
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA::cache
