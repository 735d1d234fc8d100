// Views of Eigen objects. Header-only, so the host's Eigen never meets the library's.
#pragma once

#include <Eigen/Core>
#include <type_traits>

#include "spanstep/optimizer.h"

namespace spanstep {

template <>
struct DTypeOf<Eigen::bfloat16> {
  static constexpr DType value = DType::bf16;
};
template <>
struct DTypeOf<Eigen::half> {
  static constexpr DType value = DType::f16;
};

namespace detail {

template <class Derived>
Derived& expression_of(const Eigen::DenseBase<Derived>&);

template <class Dense>
using Expression = std::remove_reference_t<decltype(expression_of(std::declval<Dense>()))>;

}  // namespace detail

/// A view of a matrix, array, `Map`, `Ref`, block, segment or transpose, in either storage order.
/// Types that are vectors at compile time give flat views.
///
/// Warning: it holds the object's buffer of this moment. Resizing frees that, and so can a plain
/// assignment such as `dw = backward()`. To bind such an object, use `follow`.
template <class Dense, class Plain = detail::Expression<Dense>>
auto view(Dense&& dense) {
  static_assert((Plain::Flags & Eigen::DirectAccessBit) != 0,
                "an expression has no memory to view: evaluate it into a matrix first");
  static_assert(
      std::is_lvalue_reference_v<Dense> || !std::is_base_of_v<Eigen::PlainObjectBase<Plain>, Plain>,
      "a view of a temporary matrix would dangle");
  // Eigen 5 misreports the strides of some indexed views, so they come from elements' addresses.
  const auto stride = [&](Eigen::Index row, Eigen::Index column, Eigen::Index reported) {
    if constexpr (std::is_reference_v<decltype(dense.coeff(0, 0))>) {
      if (row < dense.rows() && column < dense.cols())
        return &dense.coeff(row, column) - &dense.coeff(0, 0);
    }
    return reported;
  };
  if constexpr (Plain::IsVectorAtCompileTime) {
    const Eigen::Index down = dense.cols() == 1 ? 1 : 0;
    return strided(dense.data(), 1, {dense.size()}, {stride(down, 1 - down, dense.innerStride())});
  } else {
    return strided(dense.data(), 2, {dense.rows(), dense.cols()},
                   {stride(1, 0, dense.rowStride()), stride(0, 1, dense.colStride())});
  }
}

/// Registers `weights` in a group or a pair of groups, and looks at both objects anew in every
/// step, so that they may be assigned to. They must outlive the optimizer's use of them. While the
/// gradient is empty, the parameter stands still.
template <class Group, class Weights, class Gradients, class... More>
ParamId follow(Optimizer& optimizer, Group group, std::string_view name, Weights& weights,
               Gradients& gradient, More... role) {
  const ParamId param = optimizer.add(group, name, view(weights), {}, role...);
  optimizer.follow(param, [&weights, &gradient] {
    return Location{view(weights), gradient.size() == 0 ? Gradient() : view(gradient)};
  });
  return param;
}

}  // namespace spanstep
