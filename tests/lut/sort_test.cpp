#include <cmath>

#include "exec/float_mode.h"
#include "lut/fit.h"
#include "support/catch.h"
#include "support/tensor.h"

namespace test {
namespace {

using namespace spanstep;
using namespace spanstep::internal;

TEST_CASE("the sort orders any distribution") {
  const std::vector<std::function<float(float, int)>> shapes = {
      [](float x, int i) { return x + static_cast<float>(i % 97) * 1e-5F; },
      [](float x, int) { return x * x * x * x * x; },
      [](float x, int) { return std::max(x, 0.0F); },
      [](float x, int) { return std::round(x); },
      [](float, int) { return 3.0F; },
      [](float x, int i) { return std::ldexp(x < 0 ? -1.0F : 1.0F, i % 250 - 124); },
      [](float x, int i) { return i % 50 == 7 ? std::copysign(3.4e38F, x) : x; },
      [](float, int i) { return 0x1p-125F * (1 + static_cast<float>(i * 7 % 61) * 0x1p-23F); },
      [](float, int i) { return static_cast<float>(-i); }};
  for (const Isa isa : available_isas()) {
    for (const std::int64_t count : {1, 2, 7, 24, 25, 100, 2048, 30001}) {
      for (std::size_t kind = 0; kind < shapes.size(); ++kind) {
        CAPTURE(name_of(isa), count, kind);
        Values values = gaussian(count, count);
        for (int i = 0; i < count; ++i) values[i] = shapes[kind](values[i], i);
        Arena counter;
        const FitScratch counted(counter, count);
        std::vector<std::byte> memory(counter.bytes(), std::byte{0xFF});
        Arena arena(memory.data());
        const FitScratch scratch(arena, count);
        std::ranges::copy(values, scratch.values);
        {
          const FloatMode mode;
          kernels::lut_kernels(isa).sort(scratch.values, count, scratch.sorted, scratch.sort);
        }
        std::ranges::sort(values);
        CHECK(std::equal(values.begin(), values.end(), scratch.sorted));
      }
    }
  }
}

}  // namespace
}  // namespace test
