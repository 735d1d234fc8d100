#include "support/gradients.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace test {
namespace {

/// The sum of `rank` outer products of Gaussian vectors, after `change(value, k)` on both.
template <class Change>
Values outer_products(const Shape& shape, std::int64_t rank, Change change) {
  Values all(count_of(shape));
  for (std::int64_t k = 0; k < rank; ++k) {
    Values right = gaussian(shape[1], 2 * k + 3);
    for (float& y : right) y = change(y, k);
    float* next = all.data();
    for (const float value : gaussian(shape[0], 2 * k + 2)) {
      const float x = change(value, k);
      for (const float y : right) *next++ += x * y;
    }
  }
  return all;
}

}  // namespace

Values gradient_of(Kind kind, const Shape& shape) {
  const std::int64_t side = std::min(shape[0], shape[1]);
  const auto plain = [](float x, std::int64_t) { return x; };
  const auto with_diagonal = [&](float elsewhere, const Values& diagonal) {
    Values all(count_of(shape), elsewhere);
    for (std::int64_t i = 0; i < side; ++i) all[i * (shape[1] + 1)] = diagonal[i];
    return all;
  };
  switch (kind) {
    case Kind::constant:
      return with_diagonal(1, Values(side, 1));
    case Kind::signs:
      return outer_products(shape, 1,
                            [](float x, std::int64_t) { return std::copysign(0.55F, x); });
    case Kind::constant_and_diagonal:
      return with_diagonal(1, Values(side, 20));
    case Kind::few_values:
      return outer_products(
          shape, 2, [](float x, std::int64_t) { return std::clamp(std::round(x), -1.0F, 1.0F); });
    case Kind::rank_one:
      return outer_products(shape, 1, plain);
    case Kind::low_rank:
      return outer_products(shape, 24, plain);
    case Kind::power_law:
      return outer_products(shape, side, [](float x, std::int64_t k) {
        return x / std::sqrt(static_cast<float>(k + 1));
      });
    case Kind::diagonal:
      return with_diagonal(0, gaussian(side, 1));
    case Kind::outliers:
    case Kind::gaussian:
      break;
  }
  Values all = gaussian(count_of(shape), 1);
  for (std::size_t i = 0; kind == Kind::outliers && i < all.size(); i += 997) all[i] *= 100;
  return all;
}

Values update_of(const spanstep::Rule& rule, const Tensor& gradient, const Shape& shape,
                 const spanstep::OptimizerOptions& options, Layout layout) {
  const Tensor weights(shape, {}, spanstep::DType::f32, layout);
  spanstep::Optimizer optimizer(options);
  optimizer.add(optimizer.add_group(rule), "w", weights.view, gradient.view);
  if (!optimizer.step().applied) throw std::logic_error("the step was skipped");
  return weights.values();
}

}  // namespace test
