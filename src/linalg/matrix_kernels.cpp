#include "linalg/matrix_kernels.h"

#include "linalg/patch.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

/// The depth of one pass over a region: a panel of `a` and one of `b` then share half of L1.
constexpr std::int64_t kPassDepth = 128;

/// What the innermost loops need of a product, for one tile and one pass.
struct Pass {
  const float* a;
  const float* b;
  float* out;
  std::int64_t a_stride;
  std::int64_t b_stride;
  std::int64_t out_stride;
  std::int64_t depth;
  bool resumes;
};

/// `kRows` rows of a tile, with all their sums in registers. `kLooksAhead` fetches the next
/// patch's part of a transposed `a`, whose stride is too long for the CPU to follow.
template <int kRows, int kPatches, bool kTransposed, bool kLooksAhead = false>
[[gnu::noinline]] void accumulate(const Pass& pass, std::int64_t first_row) {
  constexpr int kWidth = kPatches * kPatch / kLanes;
  const std::int64_t across = kTransposed ? 1 : pass.a_stride;
  const std::int64_t along = kTransposed ? pass.a_stride : 1;
  const std::int64_t b_stride = pass.b_stride;
  const std::int64_t out_stride = pass.out_stride;
  const float* a = pass.a + first_row * across;
  const float* b = pass.b;
  float* out = pass.out + first_row * out_stride;
  V sums[kRows][kWidth];
  const auto each_sum = [&](auto body) SPANSTEP_HOT {
    for_each_sum<kRows, kWidth>([&](int i, int j)
                                    SPANSTEP_HOT { body(sums[i][j], i, j * kLanes); });
  };
  each_sum([](V& sum, int, std::int64_t) SPANSTEP_HOT { sum = hn::Zero(kF); });
  std::int64_t left = pass.depth;
  do {
    each_sum([&](V& sum, int i, std::int64_t j)
                 SPANSTEP_HOT { sum = hn::MulAdd(splat(a[i * across]), load(b + j), sum); });
    if (kLooksAhead) prefetch(a + kPatch);
    a += along;
    b += b_stride;
  } while (--left > 0);
  if (pass.resumes) {
    each_sum([&](V& sum, int i, std::int64_t j)
                 SPANSTEP_HOT { sum = hn::Add(sum, load(out + i * out_stride + j)); });
  }
  each_sum([&](V& sum, int i, std::int64_t j)
               SPANSTEP_HOT { store(sum, out + i * out_stride + j); });
}

/// Cuts a tile into runs of rows that fill the register file without spilling.
template <int kPatches, bool kTransposed>
SPANSTEP_INLINE void accumulate_tile(const Pass& pass) {
  if constexpr (kLanes == 8 || (kLanes == 4 && HWY_ARCH_ARM_A64)) {
    accumulate<6, kPatches, kTransposed>(pass, 0);
    accumulate<5, kPatches, kTransposed>(pass, 6);
    accumulate<5, kPatches, kTransposed, kTransposed>(pass, 11);
  } else {
    constexpr int kRows = kLanes == 16 ? 8 : 2;
    for (std::int64_t i = 0; i < kPatch; i += kRows)
      accumulate<kRows, kPatches, kTransposed>(pass, i);
  }
}

template <bool kTransposed>
void multiply_region(const Product& p, const Region& region) {
  const std::int64_t first = depths_of(p, region.row, region.column).first;
  const std::int64_t last = depths_of(p, region.row_end - kPatch, region.column).end;
  for (std::int64_t pass = first / kPassDepth * kPassDepth; pass < last; pass += kPassDepth) {
    const auto tile = [&]<int kPatches>(std::int64_t row, std::int64_t column) SPANSTEP_LAMBDA {
      const Depths depths = depths_of(p, row, column);
      const std::int64_t start = most(pass, depths.first);
      const std::int64_t end = least(pass + kPassDepth, depths.end);
      if (start >= end) return;
      for (std::int64_t j = column; j < column + kPatches * kPatch; j += kPatch) {
        fetch_patch(p.out, row + kPatch, j);
        if (end == depths.end) continue;
        // Between them, the patches of a region bring the next pass's operands into L2.
        const std::int64_t k = end + j - region.column;
        kTransposed ? fetch_patch(p.a, k, row) : fetch_patch(p.a, row, k);
        fetch_patch(p.b, end + row - region.row, j);
      }
      accumulate_tile<kPatches, kTransposed>(
          {kTransposed ? element(p.a, start, row) : element(p.a, row, start),
           element(p.b, start, column), element(p.out, row, column), p.a.stride, p.b.stride,
           p.out.stride, end - start, p.adds || start > depths.first});
      for (std::int64_t j = column; j < column + kPatches * kPatch; j += kPatch)
        end_pass(p, row, j, end, depths.end);
    };
    for_each_tile(p, region, tile);
  }
}

/// Reads the operands in place: a row of a patch is one cache line, so packing would gain nothing.
void multiply_highway(const Product& product, const Region& region) {
  product.a_transposed ? multiply_region<true>(product, region)
                       : multiply_region<false>(product, region);
}

// Highway's baseline may be one lane wide, where Eigen still has SSE2.
constexpr auto kFaster = HWY_NATIVE_FMA && kLanes > 1 ? multiply_highway : multiply_eigen;

void multiply(const Product& product, const Region& region) {
  assert_valid(product, region);
  if (product.out.stride >= kPatch) return kFaster(product, region);
  // Whole patches of a thin result would overlap, so each is computed aside.
  alignas(64) float patch[kPatch * kPatch];
  Product part = product;
  part.out = {patch, kPatch};
  for (std::int64_t row = region.row; row < region.row_end; row += kPatch) {
    part.a.data = element(product.a, row, 0);
    if (product.addend.data != nullptr) part.addend.data = element(product.addend, row, 0);
    kFaster(part, {0, kPatch, 0, kPatch});
    for (std::int64_t j = 0; j < product.out.stride; ++j) {
      for (std::int64_t i = 0; i < kPatch; ++i)
        *element(product.out, row + i, j) = patch[i * kPatch + j];
    }
  }
}

void scale(const Scaling& scaling, const Region& region) {
  const Scaling s = scaling;
  const Matrix from = s.transposed ? s.out : s.in;
  for (std::int64_t row = region.row; row < region.row_end; row += kPatch) {
    for (std::int64_t column = region.column; column < region.column_end; column += kPatch) {
      if (s.transposed) transpose_patch(s.in, s.out, column, row);
      map_patch(from, s.out, row, column, [&](V x, std::int64_t i, std::int64_t j) SPANSTEP_LAMBDA {
        x = hn::Mul(x, splat(s.factor));
        if (s.row_factors != nullptr) x = hn::Mul(x, splat(s.row_factors[row + i]));
        if (s.column_factors != nullptr) x = hn::Mul(x, load(s.column_factors + column + j));
        return s.round_bf16 ? round_bf16(x) : x;
      });
      if (s.diagonal == 0 || row != column) continue;
      for (std::int64_t i = row; i < row + kPatch; ++i) *element(s.out, i, i) += s.diagonal;
    }
  }
}

void square_sums(const Matrix& matrix, bool of_columns, std::int64_t first, std::int64_t length,
                 float* sums) {
  for (std::int64_t i = first; i < first + kPatch; i += of_columns ? kLanes : 1) {
    Wide sum;
    for (std::int64_t k = 0; k < length; k += of_columns ? 1 : kLanes) {
      const V x = of_columns ? load(element(matrix, k, i))
                             : first_lanes(load(element(matrix, i, k)), least(kLanes, length - k));
      sum.add_square(Wide(x));
    }
    if (of_columns) {
      double lanes[kLanes];
      sum.store_to(lanes);
      for (std::int64_t j = 0; j < kLanes; ++j) sums[i + j] = static_cast<float>(lanes[j]);
    } else {
      sums[i] = static_cast<float>(sum.total());
    }
  }
}

/// Gaussian elimination on [square | I], a row at a time, which leaves [R | R^-T].
void invert_leaf(const Matrix& square, const Matrix& out, std::int64_t side, float least_pivot) {
  SPANSTEP_ASSERT(side > 0 && side <= kLeaf && square.stride >= kLeaf && out.stride >= kLeaf);
  constexpr int kWidth = kLeaf / kLanes;
  alignas(64) float rows[kLeaf][2 * kLeaf];
  for (std::int64_t i = 0; i < side; ++i) {
    V sums[2][kWidth];
    for_each_sum<2, kWidth>([&](int half, int j) SPANSTEP_LAMBDA { sums[half][j] = hn::Zero(kF); });
    for (std::int64_t k = 0; k < i; ++k) {
      for_each_sum<2, kWidth>([&](int half, int j) SPANSTEP_LAMBDA {
        sums[half][j] = hn::NegMulAdd(splat(rows[k][i]), load(rows[k] + half * kLeaf + j * kLanes),
                                      sums[half][j]);
      });
    }
    float* const row = rows[i];
    for_each_sum<1, kWidth>([&](int, int j) SPANSTEP_LAMBDA {
      store(hn::Add(sums[0][j], load(element(square, i, j * kLanes))), row + j * kLanes);
      store(sums[1][j], row + kLeaf + j * kLanes);
    });
    const float factor = 1 / __builtin_sqrtf(most(row[i], least_pivot));
    for (std::int64_t j = 0; j < 2 * kLeaf; j += kLanes)
      store(hn::Mul(load(row + j), splat(factor)), row + j);
    row[kLeaf + i] = factor;
    std::memcpy(element(out, i, 0), row + kLeaf, kLeaf * sizeof(float));
  }
}

}  // namespace

const MatrixKernels kMatrixKernels = {multiply, multiply_highway, multiply_eigen,
                                      scale,    square_sums,      invert_leaf};

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
