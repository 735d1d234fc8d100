// Views: a flat span, a matrix or a stack of matrices in the caller's memory.
#pragma once

#include <array>
#include <cstdint>
#include <ranges>
#include <type_traits>
#include <utility>

#include "spanstep/dtype.h"
#include "spanstep/version.h"

namespace spanstep {

/// One number per axis, outermost first. Only the first `rank` entries count.
using Extents = std::array<std::int64_t, 3>;

template <class T>
concept Element = requires {
  DTypeOf<std::remove_const_t<T>>::value;
};

namespace detail {
template <class Range>
using ElementOf = std::remove_reference_t<std::ranges::range_reference_t<Range>>;

/// Throws unless [first, first + count) lies within `axis` of the shape.
SPANSTEP_API void check_slice(int rank, const Extents& shape, int axis, std::int64_t first,
                              std::int64_t count);
}  // namespace detail

/// Owns nothing. The rows of a weight matrix are its fan-out. Strides are in elements and may be
/// negative; every layout gives the result of its row-major copy.
template <class Void>
struct BasicView {
  Void* data = nullptr;
  DType dtype = DType::f32;
  int rank = 0;  ///< 1 to 3. A default view has rank 0 and stands for "none".
  Extents shape = {};
  Extents strides = {};

  BasicView() = default;

  BasicView(Void* first, DType type, int axes, Extents sides, Extents steps)
      : data(first), dtype(type), rank(axes), shape(sides), strides(steps) {}

  /// A flat view of a span, vector or array.
  template <std::ranges::contiguous_range Range>
  requires std::ranges::borrowed_range<Range> && Element<detail::ElementOf<Range>> &&
      std::is_convertible_v < detail::ElementOf<Range>
  *,
      Void* > BasicView(Range&& range)  // NOLINT(bugprone-forwarding-reference-overload)
      : data(std::ranges::data(range)),
  dtype(DTypeOf<std::remove_const_t<detail::ElementOf<Range>>>::value),
  rank(1), shape{static_cast<std::int64_t>(std::ranges::size(range))}, strides{1} {}

  /// A read-only view of a writable one.
  template <class Other>
  requires std::is_convertible_v<Other*, Void*> BasicView(const BasicView<Other>& other)
      : BasicView(other.data, other.dtype, other.rank, other.shape, other.strides) {}

  /// The number of elements.
  [[nodiscard]] std::int64_t size() const {
    std::int64_t count = rank > 0 ? 1 : 0;
    for (int axis = 0; axis < rank; ++axis) count *= shape[axis];
    return count;
  }

  /// Rows and columns exchanged: for column-major storage, and for weights stored as [in, out].
  [[nodiscard]] BasicView transposed() const {
    BasicView result = *this;
    if (rank == 2 || rank == 3) {
      std::swap(result.shape[rank - 2], result.shape[rank - 1]);
      std::swap(result.strides[rank - 2], result.strides[rank - 1]);
    }
    return result;
  }

  /// `count` entries of `axis` from `first` on, such as the keys of a fused QKV matrix.
  [[nodiscard]] BasicView slice(int axis, std::int64_t first, std::int64_t count) const {
    detail::check_slice(rank, shape, axis, first, count);
    using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
    BasicView result = *this;
    result.shape[axis] = count;
    if (data != nullptr && count > 0) {
      result.data = static_cast<Byte*>(data) + first * strides[axis] * size_of(dtype);
    }
    return result;
  }
};

using View = BasicView<void>;
using ConstView = BasicView<const void>;

/// `View`, or `ConstView` if `T` is const.
template <Element T>
using ViewOf = std::conditional_t<std::is_const_v<T>, ConstView, View>;

template <Element T>
ViewOf<T> strided(T* data, int rank, Extents shape, Extents strides) {
  return {data, DTypeOf<std::remove_const_t<T>>::value, rank, shape, strides};
}

template <Element T>
ViewOf<T> flat(T* data, std::int64_t size) {
  return strided(data, 1, {size}, {1});
}

/// A row-major matrix.
template <Element T>
ViewOf<T> matrix(T* data, std::int64_t rows, std::int64_t columns) {
  return strided(data, 2, {rows, columns}, {columns, 1});
}

/// `count` row-major matrices, one after another.
template <Element T>
ViewOf<T> stack(T* data, std::int64_t count, std::int64_t rows, std::int64_t columns) {
  // Unsigned, so that absurd sides reach the library's checks instead of overflowing here.
  const std::uint64_t area = static_cast<std::uint64_t>(rows) * static_cast<std::uint64_t>(columns);
  return strided(data, 3, {count, rows, columns}, {static_cast<std::int64_t>(area), columns, 1});
}

}  // namespace spanstep
