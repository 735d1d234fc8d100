#include "support/golden.h"

#include <cmath>

#include "base/json_options.h"
#include "lut/options.h"
#include "support/catch.h"

namespace test {
namespace {

using namespace spanstep;
using namespace spanstep::internal;

TEST_CASE("the quantizer reproduces the stored outputs of its original") {
  const std::vector<GoldenCase> cases = read_golden("lut.safetensors");
  REQUIRE(cases.size() == 15);
  for (const Isa isa : available_isas()) {
    for (const GoldenCase& golden : cases) {
      CAPTURE(name_of(isa), golden.options);
      LutOptions options = {.fit = Fit::quantile, .isa = isa};
      JsonOptions("lut", golden.options.c_str()).read("lut", fields_of(options));
      Lut lut(options);
      const Tensor values(golden.tensors.at("values").shape, golden.tensors.at("values").values);
      const Values& stored_codes = golden.tensors.at("codes").values;
      const Values& stored_books = golden.tensors.at("codebooks").values;
      std::vector<std::uint8_t> codes(stored_codes.size());
      Values books(stored_books.size());
      lut.quantize(values.view, codes, books);
      if (options.preconditioner == Preconditioner::none) {
        CHECK(std::ranges::equal(codes, stored_codes));
        CHECK(relative_error(books, stored_books, {}) < 1e-7);
        continue;
      }
      // tanh differs in its last bit between libraries, which can move a value on a boundary.
      lut.dequantize(codes, books, values.view);
      const Values got = values.values();
      std::ranges::copy(stored_codes, codes.begin());
      lut.dequantize(codes, stored_books, values.view);
      const Values want = values.values();
      std::size_t differing = 0;
      for (std::size_t i = 0; i < got.size(); ++i) {
        if (std::abs(got[i] - want[i]) > 1e-5 + 1e-4 * std::abs(want[i])) ++differing;
      }
      CHECK(differing * 50 <= got.size());
    }
  }
}

}  // namespace
}  // namespace test
