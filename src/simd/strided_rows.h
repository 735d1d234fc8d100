// The one description of strided rows that the quantizer's and the KV cache's kernels take.
#pragma once

#include <cstdint>

namespace spanstep::internal::kernels {

/// Rows of floats are padded to multiples of this, so that kernels work in whole vectors on every
/// instruction set. Kernels may write the padding, and what it held reaches only other padding.
inline constexpr std::int64_t kPad = 16;

[[gnu::always_inline]] constexpr std::int64_t padded(std::int64_t count) {
  return (count + kPad - 1) / kPad * kPad;
}

/// A row-major matrix in someone else's memory. Kernels take it by value, so that their stores
/// cannot alias its fields. Its functions are always inlined, as instruction sets share no symbol.
template <class T>
struct StridedRows {
  [[nodiscard, gnu::always_inline]] T* operator[](std::int64_t row) const {
    return data + row * stride;
  }
  [[nodiscard, gnu::always_inline]] StridedRows row_slice(std::int64_t first,
                                                          std::int64_t count) const {
    return {data + first * stride, count, columns, stride};
  }
  [[nodiscard, gnu::always_inline]] StridedRows column_slice(std::int64_t first,
                                                             std::int64_t count) const {
    return {data + first, rows, count, stride};
  }
  [[gnu::always_inline]] operator StridedRows<const T>() const {
    return {data, rows, columns, stride};
  }

  T* data;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t stride;  ///< Elements from row to row.
};

using FloatMatrix = StridedRows<float>;
using ConstFloatMatrix = StridedRows<const float>;

/// Whether a product replaces what its output holds, or is added to it.
enum class Output { replace, add };

}  // namespace spanstep::internal::kernels
