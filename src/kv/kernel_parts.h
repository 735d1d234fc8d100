// What the cache's kernel files share. kernels.h has the contracts.
#pragma once

#include "kv/kernels.h"
#include "simd/convert.h"
#include "simd/lookup.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA::cache {

void multiply(const Factors& weights, const KvMatrix& matrix, const KvRows& out, bool add);
/// The same with the levels of a lane's codes, for at most `kBatchRows` rows.
void multiply_codes(const KvRows& weights, const KvLane& lane, const KvRows& out);
/// out[r][i] = the level of code [r][i]
void expand(const KvLane& lane, const KvRows& out);
void pack(const std::uint8_t* codes, std::int64_t stride, const KvLane& lane);
void add_moments(const KvRows& rows, std::int64_t dim, float* products, float* sums);

void rotate_rows(const KvRows& rows, std::int64_t dim, bool inverse);
void rotate_columns(const KvRows& rows, bool inverse);

void narrow(const KvRows& rows, DType dtype);
void row_spreads(const KvRows& rows, const float* weights, float* means, float* deviations);
void column_rms(const KvRows& rows, const float* offsets, const float* factors, float* out);
void center(const KvRows& rows, const float* means, const float* centered, const float* factors);
void factor(const Feedback& feedback, std::int64_t dim, float least_weight);
void round_tokens(const KvRows& rows, const KvLevels& levels, const Feedback& feedback,
                  const RoundingScratch& scratch, std::uint8_t* codes, float* scales);

SPANSTEP_INLINE std::int64_t padded(std::int64_t count) { return (count + kPad - 1) / kPad * kPad; }
SPANSTEP_INLINE float sum_of(V x) { return hn::GetLane(hn::SumOfLanes(kF, x)); }

/// Calls `body(0)` to `body(kCount - 1)` with no loop, so that arrays of vectors stay in registers.
template <int kCount, class Body>
SPANSTEP_INLINE void unrolled(Body body) {
  if constexpr (kCount > 0) {
    unrolled<kCount - 1>(body);
    body(kCount - 1);
  }
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA::cache
