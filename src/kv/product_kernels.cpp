// Products of plain numbers, in float32.
#include "kv/kernel_parts.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA::cache {
namespace {

/// With four rows of sums, this many vectors leave registers for the rest.
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;

template <int kRows, int kVectors, DType kType>
[[gnu::noinline]] void multiply_tile(Factors weights, const KvMatrix matrix, std::int64_t column,
                                     const KvRows out, bool add) {
  V sums[kRows][kVectors];
  const auto each_sum = [&](auto action) SPANSTEP_LAMBDA {
    unrolled<kRows * kVectors>([&](int i) SPANSTEP_LAMBDA {
      const int n = i / kVectors;
      action(sums[n][i % kVectors], out.data + n * out.stride + column + i % kVectors * kLanes);
    });
  };
  each_sum([&](V& sum, const float* at) SPANSTEP_LAMBDA { sum = add ? load(at) : hn::Zero(kF); });
  constexpr std::int64_t kBytes = size_of(kType);
  const char* row = static_cast<const char*>(matrix.data) + column * kBytes;
  for (std::int64_t r = 0; r < matrix.depth; ++r, row += matrix.stride * kBytes) {
    unrolled<kVectors>([&](int j) SPANSTEP_LAMBDA {
      const V x = load_as(kType, row + j * kLanes * kBytes);
      unrolled<kRows>([&](int n) SPANSTEP_LAMBDA {
        sums[n][j] = hn::MulAdd(splat(weights.data[n * weights.row_stride]), x, sums[n][j]);
      });
    });
    weights.data += weights.column_stride;
  }
  each_sum([&](V& sum, float* at) SPANSTEP_LAMBDA { store(sum, at); });
}

template <int kVectors, DType kType>
void multiply_columns(Factors weights, const KvMatrix& matrix, std::int64_t column, KvRows out,
                      bool add) {
  for (; out.count >= 4; out.count -= 4) {
    multiply_tile<4, kVectors, kType>(weights, matrix, column, out, add);
    weights.data += 4 * weights.row_stride;
    out.data += 4 * out.stride;
  }
  if (out.count == 3) multiply_tile<3, kVectors, kType>(weights, matrix, column, out, add);
  if (out.count == 2) multiply_tile<2, kVectors, kType>(weights, matrix, column, out, add);
  if (out.count == 1) multiply_tile<1, kVectors, kType>(weights, matrix, column, out, add);
}

template <DType kType>
void multiply_as(const Factors& weights, const KvMatrix& matrix, const KvRows& out, bool add) {
  std::int64_t i = 0;
  for (; i + (kTileVectors - 1) * kLanes < matrix.length; i += kTileVectors * kLanes)
    multiply_columns<kTileVectors, kType>(weights, matrix, i, out, add);
  for (; i < matrix.length; i += kLanes) multiply_columns<1, kType>(weights, matrix, i, out, add);
}

template <int kCount>
void add_moments_of(const float* rows, std::int64_t stride, std::int64_t dim, float* products,
                    float* sums) {
  for (std::int64_t j = 0; j < dim; j += kLanes) {
    V sum = load(sums + j);
    unrolled<kCount>([&](int n)
                         SPANSTEP_LAMBDA { sum = hn::Add(sum, load(rows + n * stride + j)); });
    store(sum, sums + j);
  }
  // Two rows of the triangle at a time, which have the same length.
  for (std::int64_t i = 0; i < dim; i += 2) {
    const std::int64_t length = padded(i + 1);
    V factors[2][kCount];
    unrolled<kCount>([&](int n) SPANSTEP_LAMBDA {
      factors[0][n] = splat(rows[n * stride + i]);
      factors[1][n] = splat(rows[n * stride + i + 1]);
    });
    for (std::int64_t j = 0; j < length; j += kLanes) {
      V upper = load(products + j);
      V lower = load(products + length + j);
      unrolled<kCount>([&](int n) SPANSTEP_LAMBDA {
        const V x = load(rows + n * stride + j);
        upper = hn::MulAdd(factors[0][n], x, upper);
        lower = hn::MulAdd(factors[1][n], x, lower);
      });
      store(upper, products + j);
      store(lower, products + length + j);
    }
    products += 2 * length;
  }
}

}  // namespace

void add_moments(const KvRows& rows, std::int64_t dim, float* products, float* sums) {
  for (std::int64_t n = 0; n < rows.count; n += 4) {
    constexpr decltype(&add_moments_of<1>) kByCount[] = {add_moments_of<1>, add_moments_of<2>,
                                                         add_moments_of<3>, add_moments_of<4>};
    kByCount[least<std::int64_t>(rows.count - n, 4) - 1](rows.data + n * rows.stride, rows.stride,
                                                         dim, products, sums);
  }
}

void multiply(const Factors& weights, const KvMatrix& matrix, const KvRows& out, bool add) {
  if (matrix.dtype == DType::f32) multiply_as<DType::f32>(weights, matrix, out, add);
  if (matrix.dtype == DType::bf16) multiply_as<DType::bf16>(weights, matrix, out, add);
  if (matrix.dtype == DType::f16) multiply_as<DType::f16>(weights, matrix, out, add);
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA::cache
