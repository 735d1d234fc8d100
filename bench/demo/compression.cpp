#include "demo/compression.h"

#include <spanstep/kv_cache.h>

#include <cstdio>
#include <mutex>

namespace demo {
namespace {

struct Totals {
  double values = 0;
  double bytes = 0;
  std::array<double, 2> error = {};  ///< Squared, of keys and of values.
  std::array<double, 2> signal = {};
};

/// Replaces one window's keys and values by what a cache gives back. The window is one page.
void round_trip(float* qkv, const Shape& shape, std::int64_t bits, Totals& totals,
                std::mutex& lock) {
  spanstep::KvCache cache({.kv_heads = shape.heads,
                           .head_dim = shape.head_width(),
                           .key_bits = bits,
                           .value_bits = bits,
                           .page_tokens = shape.context,
                           .sink_tokens = 0,
                           .threads = 1,
                           .draft_tokens = 0});
  const auto heads_of = [&](int part) {
    return spanstep::strided(qkv + part * shape.width, 3,
                             {shape.heads, shape.context, shape.head_width()},
                             {shape.head_width(), 3 * shape.width, 1});
  };
  const Eigen::Map<Matrix<float>> after(qkv, shape.context, 3 * shape.width);
  const Matrix<float> before = after;
  cache.observe(heads_of(0));
  cache.append(heads_of(1), heads_of(2));
  cache.read(0, heads_of(1), heads_of(2));

  const std::scoped_lock held(lock);
  totals.values += static_cast<double>(2 * shape.context * shape.width);
  totals.bytes += static_cast<double>(cache.bytes());
  for (int side = 0; side < 2; ++side) {
    const std::int64_t first = (side + 1) * shape.width;
    totals.error[side] += (after - before).middleCols(first, shape.width).squaredNorm();
    totals.signal[side] += before.middleCols(first, shape.width).squaredNorm();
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
    const double per_value = 8 * totals.bytes / totals.values;
    std::printf("%4d  %10.2f  %10.1f%%  %9.2e  %11.2e  %+11.4f\n", bits, per_value,
                100 * per_value / 32, totals.error[0] / totals.signal[0],
                totals.error[1] / totals.signal[1], loss - exact);
  }
  std::printf(
      "Sizes count each page's codes and statistics, which weigh less in larger heads and pages.\n"
      "Errors are squared, over the squared values.\n");
}

}  // namespace demo
