#include "kernels/matrix_kernels.h"

#include "kernels/patch.h"

namespace spanstep::kernels::SPANSTEP_ISA {
namespace {

constexpr std::int64_t kVectors = kPatch / kLanes;

/// The depth of one pass over a region: a panel of `a` and one of `b` then share half of L1.
constexpr std::int64_t kPassDepth = 128;

/// One pass over `kRows` rows of a patch, with all their sums in registers.
template <int kRows, bool kTransposed>
SPANSTEP_INLINE void accumulate(const float* a, std::int64_t a_stride, const float* b,
                                std::int64_t b_stride, std::int64_t depth, bool resumes, float* out,
                                std::int64_t out_stride) {
  V sums[kRows][kVectors];
#pragma GCC unroll 16
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 16
    for (int j = 0; j < kVectors; ++j) {
      sums[i][j] = resumes ? load(out + i * out_stride + j * kLanes) : hn::Zero(kF);
    }
  }
#pragma GCC unroll 2
  for (std::int64_t k = 0; k < depth; ++k) {
    V row[kVectors];
#pragma GCC unroll 16
    for (int j = 0; j < kVectors; ++j) row[j] = load(b + k * b_stride + j * kLanes);
#pragma GCC unroll 16
    for (int i = 0; i < kRows; ++i) {
      const V factor = splat(kTransposed ? a[k * a_stride + i] : a[i * a_stride + k]);
#pragma GCC unroll 16
      for (int j = 0; j < kVectors; ++j) sums[i][j] = hn::MulAdd(factor, row[j], sums[i][j]);
    }
  }
#pragma GCC unroll 16
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 16
    for (int j = 0; j < kVectors; ++j) store(sums[i][j], out + i * out_stride + j * kLanes);
  }
}

/// Cuts a patch into runs of rows that fill the register file without spilling.
template <bool kTransposed>
SPANSTEP_INLINE void accumulate_patch(const Product& p, std::int64_t row, std::int64_t column,
                                      std::int64_t start, std::int64_t depth) {
  const auto rows = [&]<int kRows>(std::int64_t i) SPANSTEP_LAMBDA {
    accumulate<kRows, kTransposed>(kTransposed ? element(p.a, start, i) : element(p.a, i, start),
                                   p.a.stride, element(p.b, start, column), p.b.stride, depth,
                                   start > 0, element(p.out, i, column), p.out.stride);
  };
  if constexpr (kLanes == 16) {
    for (std::int64_t i = 0; i < kPatch; i += 8) rows.template operator()<8>(row + i);
  } else if constexpr (kLanes == 8 || (kLanes == 4 && HWY_ARCH_ARM_A64)) {
    rows.template operator()<6>(row);
    for (std::int64_t i = 6; i < kPatch; i += 5) rows.template operator()<5>(row + i);
  } else {
    for (std::int64_t i = 0; i < kPatch; i += 2) rows.template operator()<2>(row + i);
  }
}

template <bool kTransposed>
void multiply_region(const Product p, const Region region) {
  for (std::int64_t start = 0; start < p.depth; start += kPassDepth) {
    const std::int64_t depth = least(kPassDepth, p.depth - start);
    for (std::int64_t column = region.column; column < region.column_end; column += kPatch) {
      const std::int64_t first_row = p.symmetric ? most(region.row, column) : region.row;
      for (std::int64_t row = first_row; row < region.row_end; row += kPatch) {
        accumulate_patch<kTransposed>(p, row, column, start, depth);
        if (start + depth == p.depth) finish_patch(p, row, column);
      }
    }
  }
}

/// Reads the operands in place: a row of a patch is one cache line, so packing would gain nothing.
void multiply_highway(const Product& product, const Region& region) {
  product.a_transposed ? multiply_region<true>(product, region)
                       : multiply_region<false>(product, region);
}

void scale(const Scaling& scaling, const Region& region) {
  const Scaling s = scaling;
  const Matrix from = s.transposed ? s.out : s.in;
  for (std::int64_t row = region.row; row < region.row_end; row += kPatch) {
    for (std::int64_t column = region.column; column < region.column_end; column += kPatch) {
      if (s.transposed) transpose_patch(s.in, s.out, column, row);
      for_each_vector(row, column, [&](std::int64_t i, std::int64_t j) SPANSTEP_LAMBDA {
        const V x = hn::Mul(load(element(from, i, j)), splat(s.factor));
        store(s.round_bf16 ? round_bf16(x) : x, element(s.out, i, j));
      });
    }
  }
}

}  // namespace

// Highway's baseline may be one lane wide, where Eigen still has SSE2.
const MatrixKernels kMatrixKernels = {
    HWY_NATIVE_FMA && kLanes > 1 ? multiply_highway : multiply_eigen, multiply_highway,
    multiply_eigen, scale};

}  // namespace spanstep::kernels::SPANSTEP_ISA
