#include <cmath>

#include "linalg/matrix_kernels.h"
#include "support/allocations.h"
#include "support/catch.h"
#include "support/tensor.h"

namespace test {
namespace {

using namespace spanstep;
using namespace spanstep::internal;

TEST_CASE("both products follow the formula, whatever the region, and allocate nothing") {
  constexpr std::int64_t kSide = 48;
  constexpr std::int64_t kStride = 304;
  Values y = gaussian(kStride * kStride, 1);
  Values addend(kSide * kStride, 2);
  for (const Isa isa : available_isas()) {
    const kernels::MatrixKernels& table = kernels::matrix_kernels(isa);
    for (const auto multiply : {table.multiply_highway, table.multiply_eigen}) {
      for (const std::int64_t depth : {1, 37, 300}) {
        for (const bool gram : {false, true}) {
          CAPTURE(name_of(isa), multiply == table.multiply_eigen, depth, gram);
          Values whole(kSide * kSide, NAN);
          Values expected;
          for (std::int64_t i = 0; i < kSide; ++i) {
            for (std::int64_t j = 0; j < kSide; ++j) {
              double sum = 0;
              for (std::int64_t k = 0; k < depth; ++k) {
                sum += double{y[gram ? k * kStride + i : i * kStride + k]} * y[k * kStride + j];
              }
              expected.push_back(static_cast<float>(0.5 * sum - 6 + (i == j ? 7 : 0)));
            }
          }
          kernels::Product product = {.out = {whole.data(), kSide},
                                      .a = {y.data(), kStride},
                                      .b = {y.data(), kStride},
                                      .depth = depth,
                                      .a_transposed = gram,
                                      .symmetric = gram,
                                      .alpha = 0.5F,
                                      .addend = {addend.data(), kStride},
                                      .beta = -3,
                                      .diagonal = 7};
          const std::function<void()> call = [&] { multiply(product, {0, kSide, 0, kSide}); };
          CHECK(count_allocations(call) == 0);
          CHECK(relative_error(whole, expected, {}) < 1e-6);

          Values patched(kSide * kSide, NAN);
          product.out.data = patched.data();
          for (std::int64_t i = 0; i < kSide; i += 16) {
            for (std::int64_t j = 0; j < kSide; j += 16) multiply(product, {i, i + 16, j, j + 16});
          }
          CHECK(same_bits(patched, whole));
        }
      }
    }
  }
}

}  // namespace
}  // namespace test
