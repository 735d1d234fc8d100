// What the implementations of the product share: their tiles, and the end of a sum.
#pragma once

#include "base/assertion.h"
#include "linalg/matrix_kernels.h"
#include "simd/convert.h"
#include "simd/transpose.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

void multiply_eigen(const Product& product, const Region& region);

SPANSTEP_INLINE float* element(const Matrix& matrix, std::int64_t row, std::int64_t column) {
  return matrix.data + row * matrix.stride + column;
}

/// Asks for a patch to be brought into L2. It may lie outside the matrix.
SPANSTEP_INLINE void fetch_patch(const Matrix& matrix, std::int64_t row, std::int64_t column) {
  const float* start = element(matrix, row, column);
  for (std::int64_t i = 0; i < kPatch; ++i) __builtin_prefetch(start + i * matrix.stride, 0, 2);
}

/// to(column, row) = the transpose of the patch from(row, column).
SPANSTEP_INLINE void transpose_patch(const Matrix from, const Matrix to, std::int64_t row,
                                     std::int64_t column) {
  for (std::int64_t i = row; i < row + kPatch; i += kSquare) {
    for (std::int64_t j = column; j < column + kPatch; j += kSquare) {
      transpose_square(element(from, i, j), from.stride, element(to, j, i), to.stride);
    }
  }
}

/// out = change(in, i, j) for each vector of a patch, where i and j count within the patch.
template <class Change>
SPANSTEP_INLINE void map_patch(const Matrix in, const Matrix out, std::int64_t row,
                               std::int64_t column, Change change) {
  const float* from = element(in, row, column);
  float* to = element(out, row, column);
#pragma GCC unroll 2
  for (std::int64_t i = 0; i < kPatch; ++i, from += in.stride, to += out.stride) {
#pragma GCC unroll 4
    for (std::int64_t j = 0; j < kPatch; j += kLanes) store(change(load(from + j), i, j), to + j);
  }
}

/// Row i of a patch of the identity, from column j on.
SPANSTEP_INLINE V identity_row(std::int64_t i, std::int64_t j) {
  static constexpr float kOne[2 * kPatch] = {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1};
  return load(kOne + kPatch - i + j);
}

/// A tile is the patches, side by side, that one pass computes together. One that is a single
/// vector wide would need a load for each multiplication.
constexpr int kTilePatches = kLanes == kPatch ? 2 : 1;

SPANSTEP_INLINE void assert_valid(const Product& p, const Region& region) {
  SPANSTEP_ASSERT((region.row | region.row_end | region.column | region.column_end) % kPatch == 0);
  SPANSTEP_ASSERT(p.lower == Lower::neither || (region.row | region.column) % kLeaf == 0);
  SPANSTEP_ASSERT(p.out.data != p.a.data && p.out.data != p.b.data && p.out.data != p.addend.data);
  SPANSTEP_ASSERT(p.depth > 0 && (p.totals == nullptr || (p.lower == Lower::neither && !p.adds)));
}

struct Depths {
  std::int64_t first;
  std::int64_t end;
};

/// The terms of a patch's sums that a triangular operand does not make zero.
SPANSTEP_INLINE Depths depths_of(const Product& p, std::int64_t row, std::int64_t column) {
  if (p.lower == Lower::neither) return {0, p.depth};
  if (p.lower == Lower::b) return {column / kLeaf * kLeaf, p.depth};
  return p.a_transposed ? Depths{row, p.depth} : Depths{0, least(p.depth, row + kPatch)};
}

/// Calls `body<patches>(row, column)` for the tiles of a region, column by column.
template <class Body>
SPANSTEP_INLINE void for_each_tile(const Product& p, const Region& region, Body body) {
  for (std::int64_t column = region.column; column < region.column_end;
       column += kTilePatches * kPatch) {
    const std::int64_t first_row = p.symmetric ? most(region.row, column) : region.row;
    for (std::int64_t row = first_row; row < region.row_end; row += kPatch) {
      const bool is_cut = column + kPatch == region.column_end || (p.symmetric && row == column);
      if (kTilePatches > 1 && is_cut) {
        body.template operator()<1>(row, column);
        continue;
      }
      body.template operator()<kTilePatches>(row, column);
    }
  }
}

/// Calls `body(i, j)`, unrolled so that arrays of vectors can stay in registers.
template <int kRows, int kWidth, class Body>
SPANSTEP_HOT inline void for_each_sum(Body body) {
#pragma GCC unroll 16
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 16
    for (int j = 0; j < kWidth; ++j) body(i, j);
  }
}

/// Turns a patch of `out` from the bare product into the result.
SPANSTEP_INLINE void finish_patch(const Product& p, std::int64_t row, std::int64_t column) {
  const V alpha = splat(p.alpha);
  const V beta = splat(p.beta);
  const V diagonal = splat(row == column ? p.diagonal : 0);
  const Matrix addend = p.addend;
  const auto bare = [&](V x, std::int64_t i, std::int64_t j) SPANSTEP_LAMBDA {
    return hn::MulAdd(x, alpha, hn::Mul(identity_row(i, j), diagonal));
  };
  if (const float* const betas = p.column_betas; betas != nullptr) {
    map_patch(p.out, p.out, row, column, [&](V x, std::int64_t i, std::int64_t j) SPANSTEP_LAMBDA {
      return hn::MulAdd(load(element(addend, row + i, column + j)), load(betas + column + j),
                        bare(x, i, j));
    });
  } else if (addend.data != nullptr || p.round_bf16) {
    const bool rounds = p.round_bf16;
    map_patch(p.out, p.out, row, column, [&](V x, std::int64_t i, std::int64_t j) SPANSTEP_LAMBDA {
      const V term = addend.data == nullptr
                         ? hn::Zero(kF)
                         : hn::Mul(load(element(addend, row + i, column + j)), beta);
      return rounds ? round_bf16(hn::Add(round_bf16(bare(x, i, j)), round_bf16(term)))
                    : hn::Add(bare(x, i, j), term);
    });
  } else if (p.alpha != 1 || p.diagonal != 0) {
    map_patch(p.out, p.out, row, column, bare);
  }
  if (row != column && p.symmetric) transpose_patch(p.out, p.out, row, column);
}

/// Moves a patch of `out` into the totals, and after the last stretch moves those back.
[[gnu::noinline]] inline void end_stretch(const Product& p, std::int64_t row, std::int64_t column,
                                          std::int64_t done) {
  const bool is_first = done <= kStretch;
  const bool is_last = done == p.depth;
  for (std::int64_t i = row; i < row + kPatch; ++i) {
    float* sums = element(p.out, i, column);
    double* totals = p.totals + i * p.out.stride + column;
    for (std::int64_t j = 0; j < kPatch; j += Wide::kPartLanes) {
      const hn::Rebind<float, Doubles> narrow;
      const VD total = hn::Add(is_first ? hn::Zero(kD) : hn::LoadU(kD, totals + j),
                               hn::PromoteTo(kD, hn::LoadU(narrow, sums + j)));
      hn::StoreU(total, kD, totals + j);
      hn::StoreU(is_last ? hn::DemoteTo(narrow, total) : hn::Zero(narrow), narrow, sums + j);
    }
  }
}

/// Follows each pass that has added to a patch of `out`. The depth up to `done` is summed, and the
/// last pass reaches `end`.
SPANSTEP_INLINE void end_pass(const Product& p, std::int64_t row, std::int64_t column,
                              std::int64_t done, std::int64_t end) {
  if (p.totals != nullptr && (done == end || done % kStretch == 0))
    end_stretch(p, row, column, done);
  if (done == end) finish_patch(p, row, column);
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
