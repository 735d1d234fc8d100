#include <cmath>
#include <numeric>

#include "support/catch.h"
#include "support/quantized.h"

namespace test {
namespace {

using namespace spanstep;

double squared_error(const LutOptions& options, const Values& values) {
  return std::pow(
      distance(Quantized(options, matrix(values.data(), std::ssize(values), 1)).decoded(), values),
      2);
}

/// The least squared error over every way to cut sorted values into `cells` runs.
double brute_force(std::span<const float> sorted, int cells) {
  if (sorted.empty()) return 0;
  double least = INFINITY;
  for (std::size_t size = cells == 1 ? sorted.size() : 1; size <= sorted.size(); ++size) {
    const Values cell(sorted.begin(), sorted.begin() + static_cast<std::ptrdiff_t>(size));
    const double center = mean(cell);
    double error = 0;
    for (const float value : cell) error += (value - center) * (value - center);
    least = std::min(least, error + brute_force(sorted.subspan(size), cells - 1));
  }
  return least;
}

TEST_CASE("optimal equals brute force") {
  for (int round = 0; round < 120; ++round) {
    Values values = gaussian(3 + round % 11, round);
    for (float& value : values)
      value = round % 4 == 0 ? std::round(2 * value) : value * value * value;
    if (round % 10 == 0) values[0] = -1e30F;
    if (round % 10 == 5) std::fill_n(values.begin(), values.size() / 2 + 1, -1e9F);
    const int bits = 1 + round % 3;
    const double got = squared_error({.bits = bits, .group_size = 1, .fit = Fit::optimal}, values);
    std::ranges::sort(values);
    CAPTURE(round, got);
    CHECK(std::abs(got - brute_force(values, 1 << bits)) <= 1e-6 * got + 1e-10);
  }
}

TEST_CASE("density lies between optimal and quantile, outliers or not") {
  for (const int power : {1, 3}) {
    for (const float outlier : {0.0F, 1000.0F}) {
      Values values = gaussian(4096, 5);
      for (float& value : values) value = std::pow(value, static_cast<float>(power));
      values[7] = outlier;
      const auto error = [&](Fit fit) {
        return squared_error({.group_size = 1, .fit = fit}, values);
      };
      CAPTURE(power, outlier, error(Fit::quantile), error(Fit::density), error(Fit::optimal));
      CHECK(error(Fit::optimal) <= error(Fit::density));
      CHECK(error(Fit::density) < 1.5 * error(Fit::optimal));
      CHECK(error(Fit::density) < error(Fit::quantile));
    }
  }
}

TEST_CASE("the better fits ignore padding and scale, and lose nothing of few distinct values") {
  for (const Fit fit : {Fit::density, Fit::optimal}) {
    Values few(500, 1);
    few[3] = std::nextafter(1.0F, 2.0F);
    few[4] = std::nextafter(few[3], 2.0F);
    few[5] = -3e38F;
    CHECK(squared_error({.bits = 2, .group_size = 7, .fit = fit}, few) == 0);

    Values values = gaussian(300, 6);
    const double error = squared_error({.bits = 3, .group_size = 1, .fit = fit}, values);
    for (float& value : values) value *= 0x1p-40F;
    CHECK(
        std::abs(squared_error({.bits = 3, .group_size = 9, .fit = fit}, values) * 0x1p80 / error -
                 1) < 1e-6);
  }
}

TEST_CASE("fitting and encoding apart give the codes of quantize") {
  const Tensor values({2, 30, 21}, gaussian(1260, 7), DType::bf16, Layout::column_major);
  for (const Fit fit : {Fit::quantile, Fit::density, Fit::optimal}) {
    Quantized whole({.bits = 3, .group_size = 8, .segment_count = 2, .fit = fit}, values.view);
    std::vector<std::uint8_t> codes(whole.codes.size(), 99);
    Values books(whole.codebooks.size());
    whole.lut.fit(values.view, books);
    whole.lut.encode(values.view, books, codes);
    CHECK((codes == whole.codes && books == whole.codebooks));
    books[10] = -50;
    check_error([&] { whole.lut.encode(values.view, books, codes); }, {"entry 10", "ascend"});
  }
}

TEST_CASE("the report gives the errors and the packed size") {
  const Values values = {0, 2, 10, 14, 5, 5, 7, 7};
  const ConstView pages = stack(values.data(), 2, 1, 4);
  Quantized q({.bits = 1, .group_size = 4, .fit = Fit::optimal}, pages);
  const LutReport report = q.lut.measure(pages, q.codes, q.codebooks);
  CHECK(report.mean_squared_error == 1.25);
  CHECK(report.largest_error == 2);
  CHECK(report.bits_per_value == 16);
}

}  // namespace
}  // namespace test
