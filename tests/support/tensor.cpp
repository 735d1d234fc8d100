#include "support/tensor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

namespace test {
namespace {

using spanstep::DType;

constexpr unsigned char kFence = 0xFF;  // NaN in every type, so a stray read shows too.

template <class Visit>
void for_each_address(const spanstep::ConstView& view, Visit visit) {
  spanstep::Extents sides = {1, 1, 1};
  spanstep::Extents bytes = {};
  for (int axis = 0; axis < view.rank; ++axis) {
    sides[axis] = view.shape[axis];
    bytes[axis] = view.strides[axis] * size_of(view.dtype);
  }
  auto* start = static_cast<unsigned char*>(const_cast<void*>(view.data));
  for (std::int64_t i = 0; i < sides[0]; ++i) {
    for (std::int64_t j = 0; j < sides[1]; ++j) {
      for (std::int64_t k = 0; k < sides[2]; ++k)
        visit(start + i * bytes[0] + j * bytes[1] + k * bytes[2]);
    }
  }
}

}  // namespace

std::int64_t count_of(const Shape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

Values gaussian(std::int64_t count, std::uint64_t seed, float spread) {
  std::mt19937_64 random(seed);
  const auto uniform = [&] { return static_cast<float>(random()) * 0x1p-63F - 1; };
  Values values(count);
  // Marsaglia's polar method. Under Clang, std::normal_distribution took a third of the tests'
  // time.
  for (std::int64_t i = 0; i < count;) {
    const float x = uniform();
    const float y = uniform();
    const float square = x * x + y * y;
    if (square > 1 || square == 0) continue;
    const float factor = std::sqrt(-2 * std::log(square) / square);
    values[i++] = y * factor * spread;
    if (i < count) values[i++] = x * factor * spread;
  }
  return values;
}

Values coarse(Values values) {
  for (float& value : values)
    value = to_float(spanstep::to_f16(to_float(spanstep::to_bf16(value))));
  return values;
}

Values read(const spanstep::ConstView& view) {
  Values values;
  values.reserve(view.size());
  for_each_address(view, [&](const void* address) {
    switch (view.dtype) {
      case DType::f32:
        return values.push_back(*static_cast<const float*>(address));
      case DType::f64:
        return values.push_back(static_cast<float>(*static_cast<const double*>(address)));
      case DType::bf16:
        return values.push_back(to_float(*static_cast<const spanstep::BFloat16*>(address)));
      case DType::f16:
        return values.push_back(to_float(*static_cast<const spanstep::Float16*>(address)));
      case DType::i8:
        return values.push_back(*static_cast<const std::int8_t*>(address));
    }
  });
  return values;
}

Doubles read_doubles(const spanstep::ConstView& view) {
  Doubles values;
  for_each_address(
      view, [&](const void* address) { values.push_back(*static_cast<const double*>(address)); });
  return values;
}

void write(const spanstep::View& view, const Values& values) {
  std::size_t next = 0;
  for_each_address(view, [&](void* address) {
    const float value = values.empty() ? 0 : values.at(next++);
    switch (view.dtype) {
      case DType::f32:
        *static_cast<float*>(address) = value;
        break;
      case DType::f64:
        *static_cast<double*>(address) = value;
        break;
      case DType::bf16:
        *static_cast<spanstep::BFloat16*>(address) = spanstep::to_bf16(value);
        break;
      case DType::f16:
        *static_cast<spanstep::Float16*>(address) = spanstep::to_f16(value);
        break;
      case DType::i8:
        *static_cast<std::int8_t*>(address) = static_cast<std::int8_t>(value);
        break;
    }
  });
}

bool same_bits(const Values& a, const Values& b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), 4 * a.size()) == 0);
}

bool all_finite(const Values& values) {
  return std::ranges::all_of(values, [](float value) { return std::isfinite(value); });
}

double mean(const Values& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

double distance(const Values& a, const Values& b) {
  double sum = 0;
  for (std::size_t i = 0; i < a.size(); ++i)
    sum += std::pow(double{a[i]} - (b.empty() ? 0 : b.at(i)), 2);
  return std::sqrt(sum);
}

double relative_error(const Values& got, const Values& want, const Values& start) {
  const double error = distance(got, want);
  return error == 0 ? 0 : error / distance(want, start);
}

Tensor::Tensor(const Shape& shape, const Values& values, DType dtype, Layout layout) {
  const int rank = static_cast<int>(shape.size());
  std::vector<int> outermost_first(rank);
  std::iota(outermost_first.begin(), outermost_first.end(), 0);
  if (layout == Layout::column_major && rank > 1)
    std::swap(outermost_first[rank - 2], outermost_first[rank - 1]);
  if (layout == Layout::stack_innermost) {
    std::rotate(outermost_first.begin(), outermost_first.begin() + 1, outermost_first.end());
  }

  view = {nullptr, dtype, rank, {}, {}};
  std::int64_t span = layout == Layout::spaced ? 3 : 1;
  std::int64_t first = 33;
  for (int i = rank - 1; i >= 0; --i) {
    const int axis = outermost_first[i];
    view.shape[axis] = shape[axis];
    view.strides[axis] = layout == Layout::reversed ? -span : span;
    if (layout == Layout::reversed) first += span * std::max<std::int64_t>(shape[axis] - 1, 0);
    span = span * std::max<std::int64_t>(shape[axis], 1) + (layout == Layout::padded ? 5 : 0);
  }
  memory_.assign((span + 66) * size_of(dtype), kFence);
  view.data = memory_.data() + first * size_of(dtype);
  write(view, values);
}

bool Tensor::fences_intact() const {
  std::vector<unsigned char> copy = memory_;
  for_each_address(view, [&](const unsigned char* address) {
    std::fill_n(copy.begin() + (address - memory_.data()), size_of(view.dtype), kFence);
  });
  return std::ranges::all_of(copy, [](unsigned char byte) { return byte == kFence; });
}

}  // namespace test
