#include "demo/compression.h"

#include <spanstep/kv_cache.h>

#include <cmath>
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

/// Replaces one window's attention by a cache's. The window is two pages, and a page closes as soon
/// as it is full, so that the short window's second half sees the first quantized.
void attend_through_cache(const float* qkv, float* attended, const Shape& shape, std::int64_t bits,
                          Totals& totals, std::mutex& lock) {
  spanstep::KvCache cache({.kv_heads = shape.heads,
                           .head_dim = shape.head_width(),
                           .key_bits = bits,
                           .value_bits = bits,
                           .page_tokens = std::max<std::int64_t>(1, shape.context / 2),
                           .sink_tokens = 0,
                           .threads = 1,
                           .draft_tokens = 0});
  // The heads side by side at the start of rows of `parts` widths.
  const auto heads_at = [&](auto* start, std::int64_t parts) {
    return spanstep::strided(start, 3, {shape.heads, shape.context, shape.head_width()},
                             {shape.head_width(), parts * shape.width, 1});
  };
  cache.extend(heads_at(qkv, 3), heads_at(qkv + shape.width, 3), heads_at(qkv + 2 * shape.width, 3),
               1 / std::sqrt(shape.head_width()), heads_at(attended, 1));

  const Eigen::Map<const Matrix<float>> before(qkv, shape.context, 3 * shape.width);
  Matrix<float> after = before;
  cache.read(0, heads_at(after.data() + shape.width, 3),
             heads_at(after.data() + 2 * shape.width, 3));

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
    const double loss = model.loss(validation, [&](const float* qkv, float* attended) {
      attend_through_cache(qkv, attended, model.shape, bits, totals, lock);
    });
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
