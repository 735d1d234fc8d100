// Test tensors in many layouts, with fences around and between their elements.
#pragma once

#include <spanstep/view.h>

#include <array>
#include <cstdint>
#include <vector>

namespace test {

using Shape = std::vector<std::int64_t>;
using Values = std::vector<float>;
using Doubles = std::vector<double>;

enum class Layout { row_major, column_major, padded, spaced, reversed, stack_innermost };

inline constexpr std::array kLayouts = {Layout::row_major, Layout::column_major,
                                        Layout::padded,    Layout::spaced,
                                        Layout::reversed,  Layout::stack_innermost};
inline constexpr std::array kDTypes = {spanstep::DType::f32, spanstep::DType::bf16,
                                       spanstep::DType::f16};

std::int64_t count_of(const Shape& shape);

/// With all the bits of a float32.
Values gaussian(std::int64_t count, std::uint64_t seed, float spread = 1);
/// Rounded so that every element type holds them exactly.
Values coarse(Values values);

/// All in row-major order.
Values read(const spanstep::ConstView& view);
Doubles read_doubles(const spanstep::ConstView& view);  ///< Of a float64 view.
void write(const spanstep::View& view, const Values& values);

bool same_bits(const Values& a, const Values& b);
bool all_finite(const Values& values);
double mean(const Values& values);
double distance(const Values& a, const Values& b);

/// |got - want| / |want - start|
double relative_error(const Values& got, const Values& want, const Values& start);

class Tensor {
 public:
  /// Never aligned beyond its element size. No values means zeros.
  explicit Tensor(const Shape& shape, const Values& values = {},
                  spanstep::DType dtype = spanstep::DType::f32, Layout layout = Layout::row_major);
  Tensor(const Tensor&) = delete;
  Tensor(Tensor&&) = default;

  [[nodiscard]] Values values() const { return read(view); }

  /// Whether every byte that is not an element's still holds the fence pattern.
  [[nodiscard]] bool fences_intact() const;

  spanstep::View view;

 private:
  std::vector<unsigned char> memory_;
};

}  // namespace test
