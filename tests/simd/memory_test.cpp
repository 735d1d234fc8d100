#include <cmath>

#include "simd/grid_lines.h"
#include "support/catch.h"
#include "support/tensor.h"

namespace test {
namespace {

using namespace spanstep;
using namespace spanstep::internal;

void copy(Isa isa, const ConstView& from, const View& to) {
  const Extents extent = extent_of(from);
  kernels::memory_kernels(isa).copy(lines_at(grid_of(from), {}), lines_at(grid_of(to), {}),
                                    extent[1], extent[2]);
}

TEST_CASE("copies go between any layouts and types") {
  for (const Isa isa : available_isas()) {
    for (const Shape& shape : {Shape{1, 1}, Shape{8, 8}, Shape{37, 21}, Shape{16, 35}}) {
      const Values values = coarse(gaussian(count_of(shape), 1));
      for (std::size_t from = 0; from < 18; ++from) {
        for (std::size_t to = 0; to < 18; ++to) {
          const Tensor source(shape, values, kDTypes[from / 6], kLayouts[from % 6]);
          const Tensor target(shape, {}, kDTypes[to / 6], kLayouts[to % 6]);
          copy(isa, source.view, target.view);
          CHECK((same_bits(target.values(), values) && target.fences_intact()));
        }
      }
    }
  }
}

/// Every finite positive value of the type, ascending, then the one that stands for infinity.
template <class Half>
std::vector<double> ladder(std::uint16_t infinity) {
  std::vector<double> values;
  for (std::uint16_t bits = 0; bits < infinity; ++bits) values.push_back(to_float(Half{bits}));
  values.push_back(2 * values.back() - values[values.size() - 2]);
  return values;
}

template <class Half, class Round>
void check_rounding(std::uint16_t infinity, Round round) {
  const std::vector<double> steps = ladder<Half>(infinity);
  Values inputs;
  std::vector<Half> expected;
  for (std::uint16_t bits = 0; bits < infinity; ++bits) {
    const auto tie = static_cast<float>((steps[bits] + steps[bits + 1]) / 2);
    const auto up = static_cast<std::uint16_t>(bits + 1);
    inputs.insert(inputs.end(), {static_cast<float>(-steps[bits]), std::nextafter(tie, 0.0F), tie,
                                 std::nextafter(tie, INFINITY)});
    expected.insert(expected.end(), {Half{static_cast<std::uint16_t>(bits | 0x8000)}, Half{bits},
                                     Half{bits % 2 == 0 ? bits : up}, Half{up}});
  }
  std::vector<Half> rounded(inputs.size());
  std::ranges::transform(inputs, rounded.begin(), round);
  CHECK(bool(rounded == expected));
  for (const Isa isa : available_isas()) {
    CAPTURE(name_of(isa));
    copy(isa, inputs, rounded);
    CHECK(bool(rounded == expected));
    Values widened(inputs.size());
    copy(isa, expected, widened);
    CHECK(same_bits(widened, read(expected)));
    const Values nans = {NAN, std::bit_cast<float>(0x7FFFFFFF)};
    copy(isa, nans, flat(rounded.data(), 2));
    CHECK((std::isnan(to_float(rounded[0])) && std::isnan(to_float(rounded[1]))));
  }
}

TEST_CASE("conversions round to nearest even at every boundary") {
  CHECK(to_float(Float16{0x3C00}) == 1);
  CHECK(to_float(Float16{0x7BFF}) == 65504);
  CHECK(to_float(Float16{1}) == 0x1p-24F);
  CHECK(to_float(BFloat16{0xC040}) == -3);
  check_rounding<Float16>(0x7C00, to_f16);
  check_rounding<BFloat16>(0x7F80, to_bf16);
}

}  // namespace
}  // namespace test
