// Eigen's threading and its probing of cache sizes would both change its rounding.
#define EIGEN_DONT_PARALLELIZE
#define EIGEN_NO_CPUID
#define EIGEN_NO_DEBUG

#include <Eigen/Core>

#include "linalg/patch.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

template <int kOrder>
using Dense = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, kOrder>;
template <int kOrder>
using Mapped = Eigen::Map<Dense<kOrder>, Eigen::Unaligned, Eigen::OuterStride<>>;

template <int kOrder>
Mapped<kOrder> window(float* start, std::int64_t rows, std::int64_t columns, std::int64_t stride) {
  return Mapped<kOrder>(start, rows, columns, Eigen::OuterStride<>(stride));
}

}  // namespace

// Always one patch at a time, so that an element's bits do not depend on the region, and in passes
// whose panels Eigen packs on the stack.
void multiply_eigen(const Product& p, const Region& region) {
  constexpr std::int64_t kPassDepth = 128;
  for (std::int64_t row = region.row; row < region.row_end; row += kPatch) {
    const std::int64_t end =
        p.symmetric ? least(region.column_end, row + kPatch) : region.column_end;
    for (std::int64_t column = region.column; column < end; column += kPatch) {
      auto out = window<Eigen::RowMajor>(element(p.out, row, column), kPatch, kPatch, p.out.stride);
      if (!p.adds) out.setZero();
      const Depths depths = depths_of(p, row, column);
      for (std::int64_t start = depths.first; start < depths.end; start += kPassDepth) {
        const std::int64_t depth = least(kPassDepth, depths.end - start);
        const auto b =
            window<Eigen::RowMajor>(element(p.b, start, column), depth, kPatch, p.b.stride);
        if (p.a_transposed) {
          out.noalias() +=
              window<Eigen::ColMajor>(element(p.a, start, row), kPatch, depth, p.a.stride) * b;
        } else {
          out.noalias() +=
              window<Eigen::RowMajor>(element(p.a, row, start), kPatch, depth, p.a.stride) * b;
        }
        end_pass(p, row, column, start + depth, depths.end);
      }
    }
  }
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
