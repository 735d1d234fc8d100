#include "demo/compression.h"

#include <spanstep/lut.h>

#include <cstdio>
#include <mutex>

namespace demo {
namespace {

struct Totals {
  double values = 0;
  double bits = 0;
  std::array<double, 2> error = {};  ///< Squared, of keys and of values.
  std::array<double, 2> signal = {};
};

/// Replaces one window's keys and values by their quantized selves. Each head's are one page.
void round_trip(float* qkv, const Shape& shape, std::int64_t bits, Totals& totals,
                std::mutex& lock) {
  spanstep::Lut lut({.bits = bits, .group_size = shape.head_width(), .threads = 1});
  Eigen::Map<Matrix<float>> all(qkv, shape.context, 3 * shape.width);
  for (int part = 0; part < 2; ++part) {
    auto block = all.middleCols((part + 1) * shape.width, shape.width);
    const Matrix<float> before = block;
    const spanstep::View pages =
        spanstep::strided(block.data(), 3, {shape.heads, shape.context, shape.head_width()},
                          {shape.head_width(), 3 * shape.width, 1});
    const spanstep::LutLayout layout = lut.layout(pages);
    std::vector<std::uint8_t> codes(layout.code_count());
    std::vector<float> codebooks(layout.level_count());
    lut.quantize(pages, codes, codebooks);
    lut.dequantize(codes, codebooks, pages);

    const std::scoped_lock held(lock);
    totals.values += static_cast<double>(before.size());
    totals.bits += static_cast<double>(bits * layout.code_count() + 32 * layout.level_count());
    totals.error[part] += (block - before).squaredNorm();
    totals.signal[part] += before.squaredNorm();
  }
}

}  // namespace

void print_compression(Model& model, const Batch& validation) {
  const double exact = model.loss(validation);
  std::printf("bits  bits/value  size vs f32  key error  value error  loss change\n");
  for (const int bits : {2, 3, 4, 8}) {
    Totals totals;
    std::mutex lock;
    const double loss = model.loss(
        validation, [&](float* qkv) { round_trip(qkv, model.shape, bits, totals, lock); });
    const double per_value = totals.bits / totals.values;
    std::printf("%4d  %10.2f  %10.1f%%  %9.2e  %11.2e  %+11.4f\n", bits, per_value,
                100 * per_value / 32, totals.error[0] / totals.signal[0],
                totals.error[1] / totals.signal[1], loss - exact);
  }
  std::printf(
      "Sizes count codes at their width in bits, and float32 codebooks. Errors are squared, over "
      "the\n"
      "squared values.\n");
}

}  // namespace demo
