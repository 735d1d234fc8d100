#include <cmath>

#include "exec/cpu.h"
#include "exec/float_mode.h"
#include "linalg/integer_kernels.h"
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

/// Y^T Y in integers, for a Y of `kLines` columns.
struct IntegerGram {
  static constexpr std::int64_t kLines = 48;

  IntegerGram(Isa isa, Values values)
      : table(kernels::integer_kernels(isa)),
        depth(std::ssize(values) / kLines),
        y(std::move(values)),
        pairs(y.size() + kLines),
        units(pairs.size()),
        packed{pairs.data(), units.data(), kLines, depth} {
    y.resize(y.size() + kernels::kPatch * kLines, NAN);
    table.pack({y.data(), kLines}, false, packed, {0, depth, 0, kLines});
  }

  Values in_regions_of(std::int64_t side, bool vnni = false) {
    Values out(kLines * kLines, NAN);
    const kernels::Matrix in = {y.data(), kLines};
    const kernels::Product product = {{out.data(), kLines}, in, in, depth, true, true};
    for (std::int64_t i = 0; i < kLines; i += side) {
      for (std::int64_t j = 0; j < kLines; j += side)
        (vnni ? table.multiply_vnni : table.multiply)(product, packed, packed,
                                                      {i, i + side, j, j + side});
    }
    return out;
  }

  [[nodiscard]] Values exact() const {
    std::vector<double> sums(kLines * kLines);
    for (const float* row = y.data(); row < y.data() + depth * kLines; row += kLines) {
      for (std::int64_t i = 0; i < kLines * kLines; ++i)
        sums[i] += double{row[i / kLines]} * row[i % kLines];
    }
    return {sums.begin(), sums.end()};
  }

  const kernels::IntegerKernels& table;
  std::int64_t depth;
  Values y;
  std::vector<std::int32_t> pairs;
  Values units;
  kernels::Packed packed;
};

TEST_CASE("no sum of integers overflows, and neither the region nor VNNI matters") {
  constexpr std::int64_t kLines = IntegerGram::kLines;
  for (const Isa isa : available_isas()) {
    if (kernels::integer_kernels(isa).multiply == nullptr) continue;
    // Parallel lines give the largest sums. The last size has squares that underflow.
    for (const std::int64_t depth : {1, 2, 3, 255, 256, 513}) {
      for (const float size : {1.0F, -3e15F, 1e-16F, 1e-19F}) {
        CAPTURE(name_of(isa), depth, size);
        const FloatMode mode;
        Values y(depth * kLines, size);
        for (std::size_t i = 0; i < y.size(); i += 2) y[i] = -size;
        IntegerGram gram(isa, y);
        const Values whole = gram.in_regions_of(kLines);
        CHECK(same_bits(gram.in_regions_of(kernels::kPatch), whole));
        CHECK(same_bits(gram.in_regions_of(kLines, has_dot_product(Isa::avx512)), whole));
        CHECK(distance(whole, gram.exact()) <= 1e-5 * distance(gram.exact(), {}) + 1e-36);
      }
    }
  }
}

}  // namespace
}  // namespace test
