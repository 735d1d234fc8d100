// Products of numbers that are not quantized, in float32.
#include "kv/kernel_parts.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA::cache {
namespace {

template <class T>
SPANSTEP_INLINE StridedRows<const T> typed(StridedRows<const void> x) {
  return {static_cast<const T*>(x.data), x.rows, x.columns, x.stride};
}

/// One pass over the triangle serves `kCount` queries.
template <int kCount>
void add_moments_of(ConstFloatMatrix queries, float* products, float* sums) {
  for (std::int64_t j = 0; j < queries.columns; j += kLanes) {
    V sum = load(sums + j);
    unrolled<kCount>([&](int n) SPANSTEP_LAMBDA { sum = hn::Add(sum, load(queries[n] + j)); });
    store(sum, sums + j);
  }
  // Two rows of the triangle at a time, which have the same padded length.
  for (std::int64_t i = 0; i < queries.columns; i += 2) {
    const std::int64_t length = padded(i + 1);
    V factors[2][kCount];
    unrolled<kCount>([&](int n) SPANSTEP_LAMBDA {
      factors[0][n] = splat(queries[n][i]);
      factors[1][n] = splat(queries[n][i + 1]);
    });
    for (std::int64_t j = 0; j < length; j += kLanes) {
      V upper = load(products + j);
      V lower = load(products + length + j);
      unrolled<kCount>([&](int n) SPANSTEP_LAMBDA {
        const V x = load(queries[n] + j);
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

void add_moments(ConstFloatMatrix queries, float* products, float* sums) {
  SPANSTEP_ASSERT(is_padded(queries) && queries.rows >= 1 && queries.rows <= kMomentQueries);
  constexpr decltype(&add_moments_of<1>) kByCount[kMomentQueries] = {
      add_moments_of<1>, add_moments_of<2>, add_moments_of<3>, add_moments_of<4>};
  kByCount[queries.rows - 1](queries, products, sums);
}

void multiply(ConstFloatMatrix a, StridedRows<const void> b, DType dtype, FloatMatrix out,
              Output output) {
  SPANSTEP_ASSERT(dtype != DType::f64 && a.rows == out.rows && a.columns >= b.rows);
  SPANSTEP_ASSERT(out.stride >= padded(b.columns));
  if (dtype == DType::f32) small_product(a, typed<float>(b), out, output);
  if (dtype == DType::bf16) small_product(a, typed<BFloat16>(b), out, output);
  if (dtype == DType::f16) small_product(a, typed<Float16>(b), out, output);
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA::cache
