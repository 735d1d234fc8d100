#include "support/c_api.h"
#include "support/quantized.h"

namespace test {
namespace {

TEST_CASE("the C quantizer gives the results of the C++ one") {
  Values values = gaussian(24000, 1);
  Quantized expected({.bits = 3, .group_size = 16, .segment_count = 2},
                     spanstep::stack(values.data(), 20, 30, 40));
  const auto lut = create(spanstep_lut_create, spanstep_lut_destroy,
                          R"({"bits": 3, "group_size": 16, "segment_count": 2})");
  int phases = 0;
  const spanstep_executor executor = counting_executor(phases);
  ok(spanstep_lut_set_executor(lut.get(), &executor));
  const spanstep_view pages = spanstep_stack(values.data(), SPANSTEP_F32, 20, 30, 40);
  std::array<int64_t, 2> sizes = {};
  ok(spanstep_lut_sizes(lut.get(), &pages, &sizes[0], &sizes[1]));
  std::vector<uint8_t> codes(sizes[0]);
  Values books(sizes[1]);
  refused(spanstep_lut_quantize(lut.get(), &pages, nullptr, books.data()),
          "codes is a null pointer");
  ok(spanstep_lut_quantize(lut.get(), &pages, codes.data(), books.data()));
  CHECK((codes == expected.codes && books == expected.codebooks && phases > 0));
  ok(spanstep_lut_dequantize(lut.get(), codes.data(), books.data(), &pages));
  CHECK(same_bits(values, expected.decoded()));

  Values row(40);
  const spanstep_view token = spanstep_transposed(spanstep_matrix(row.data(), SPANSTEP_F32, 40, 1));
  ok(spanstep_lut_dequantize_range(lut.get(), codes.data(), books.data(), 30, 17, &token));
  CHECK(row == Values(values.begin() + 680, values.begin() + 720));
  const spanstep_view group = spanstep_flat(row.data(), SPANSTEP_F32, 16);
  ok(spanstep_lut_decode_group(lut.get(), codes.data(), books.data(), 1, &group));
  CHECK(std::equal(row.begin(), row.begin() + 16, values.begin()));

  spanstep_lut* none = lut.get();
  refused(spanstep_lut_create(R"({"preconditioner": "log"})", &none), "none, tanh");
  CHECK(none == nullptr);
}

}  // namespace
}  // namespace test
