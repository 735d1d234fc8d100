// Checks on the views that callers pass.
#pragma once

#include <array>
#include <span>
#include <string>

#include "base/fail.h"
#include "spanstep/view.h"

namespace spanstep::internal {

inline constexpr std::array<const char*, 4> kDTypeNames = {"f32", "bf16", "f16", "f64"};

/// Float64 is refused wherever it is not asked for. Only state may hold codes of 8 bits.
enum class Float64 { refused, taken, taken_with_codes };

/// The most elements that a view may hold or span. Sizes derived from it fit 64 bits.
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 44;

const char* name_of(DType dtype);

/// Such as "[3, 4]".
std::string shape_text(std::span<const std::int64_t> sides);
std::string shape_text(const ConstView& view);

bool same_shape(const ConstView& a, const ConstView& b);

/// Whether both name the same elements in the same order.
bool same_view(const ConstView& a, const ConstView& b);

void check_sides(std::span<const std::int64_t> sides, const Subject& subject);

/// Checks type, rank and sides.
void check_shape(const ConstView& view, const Subject& subject, Float64 float64 = Float64::refused);

/// Also checks the pointer and the strides.
void check_readable(const ConstView& view, const Subject& subject,
                    Float64 float64 = Float64::refused);

/// Also checks that no two elements share memory.
void check_writable(const ConstView& view, const Subject& subject,
                    Float64 float64 = Float64::refused);

/// Checks that the view is readable and has these sides, where -1 stands for any.
void check_matrix(const ConstView& view, std::int64_t rows, std::int64_t columns,
                  const Subject& subject);

/// Checks that a range lies within so many tokens.
void check_tokens(std::int64_t first, std::int64_t count, std::int64_t tokens);

/// `view` with the strides of dense row-major storage.
View row_major(View view);

/// Reads one element anywhere in memory.
double read_double(const void* address, DType dtype);
inline float read_element(const void* address, DType dtype) {
  return static_cast<float>(read_double(address, dtype));
}

/// The nearest value that the type holds, as a copy rounds: by way of float32.
double rounded(double value, DType dtype);
/// Writes one element, rounded in that way.
void write_double(void* address, DType dtype, double value);

}  // namespace spanstep::internal
