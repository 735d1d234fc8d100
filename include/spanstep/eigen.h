// Views of Eigen objects. Header-only, so the host's Eigen never meets the library's.
#pragma once

#include <Eigen/Core>
#include <type_traits>

#include "spanstep/view.h"

namespace spanstep {

template <>
struct DTypeOf<Eigen::bfloat16> {
  static constexpr DType value = DType::bf16;
};
template <>
struct DTypeOf<Eigen::half> {
  static constexpr DType value = DType::f16;
};

/// A view of a matrix, array, `Map`, `Ref`, block or transpose, in either storage order.
/// Types that are vectors at compile time give flat views. Resizing the object ends the view.
template <class Dense, class Plain = std::remove_cvref_t<Dense>>
requires std::is_base_of_v<Eigen::DenseBase<Plain>, Plain>
auto view(Dense&& dense) {
  static_assert((Plain::Flags & Eigen::DirectAccessBit) != 0,
                "an expression has no memory to view: evaluate it into a matrix first");
  static_assert(
      std::is_lvalue_reference_v<Dense> || !std::is_base_of_v<Eigen::PlainObjectBase<Plain>, Plain>,
      "a view of a temporary matrix would dangle");
  if constexpr (Plain::IsVectorAtCompileTime) {
    return strided(dense.data(), 1, {dense.size()}, {dense.innerStride()});
  } else {
    return strided(dense.data(), 2, {dense.rows(), dense.cols()},
                   {dense.rowStride(), dense.colStride()});
  }
}

}  // namespace spanstep
