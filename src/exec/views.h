// Checks on the views that callers pass.
#pragma once

#include <array>
#include <span>
#include <string>

#include "base/fail.h"
#include "spanstep/view.h"

namespace spanstep::internal {

inline constexpr std::array<const char*, 3> kDTypeNames = {"f32", "bf16", "f16"};

/// The most elements that a view may hold or span. Sizes derived from it fit 64 bits.
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 44;

const char* name_of(DType dtype);

/// Such as "[3, 4]".
std::string shape_text(std::span<const std::int64_t> sides);
std::string shape_text(const ConstView& view);

bool same_shape(const ConstView& a, const ConstView& b);

/// Whether both name the same elements in the same order.
bool same_view(const ConstView& a, const ConstView& b);

/// Checks type, rank and sides.
void check_shape(const ConstView& view, const Subject& subject);

/// Also checks the pointer and the strides.
void check_readable(const ConstView& view, const Subject& subject);

/// Also checks that no two elements share memory.
void check_writable(const ConstView& view, const Subject& subject);

/// Checks that the view is readable and has these sides, where -1 stands for any.
void check_matrix(const ConstView& view, std::int64_t rows, std::int64_t columns,
                  const Subject& subject);

/// Checks that a range lies within so many tokens.
void check_tokens(std::int64_t first, std::int64_t count, std::int64_t tokens);

/// `view` with the strides of dense row-major storage.
View row_major(View view);

/// Reads one element anywhere in memory.
float read_element(const void* address, DType dtype);

}  // namespace spanstep::internal
