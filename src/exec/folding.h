// How the axes that a host declares become the [matrices, rows, columns] of a view.
#pragma once

#include <optional>

#include "base/fail.h"
#include "spanstep/array.h"

namespace spanstep::internal {

class Folding {
 public:
  struct Axis {
    std::int64_t side = 1;
    int into = 2;           ///< The folded axis that it is part of.
    std::int64_t step = 1;  ///< Along that one.
  };

  /// A view's axes stay as they are.
  explicit Folding(const ConstView& view);
  /// Fan-in axes are joined in the order of these weights' memory, the others as declared.
  Folding(const Array& weights, const Axes& axes, const Subject& subject);

  /// Whether it came from an array.
  [[nodiscard]] bool is_declared() const { return is_declared_; }
  /// Whether the declared order of the elements is that of the folded view.
  [[nodiscard]] bool is_in_order() const;
  [[nodiscard]] std::span<const Axis> axes() const { return std::span(axes_).first(rank_); }
  [[nodiscard]] std::vector<std::int64_t> shape() const;
  [[nodiscard]] Extents extent() const;

  /// Empty for strides that cannot be joined. Throws for another shape.
  [[nodiscard]] std::optional<View> fold(const Array& array, const Subject& subject) const;
  /// In place of an array, a view has its shape, or is flat and holds it in row-major order.
  [[nodiscard]] Array as_array(const ConstView& view, const Subject& subject) const;
  /// The array that folds into a dense row-major view.
  [[nodiscard]] Array dense(void* data, DType dtype) const;

  /// For state that has `count` such arrays.
  [[nodiscard]] Folding repeated(std::int64_t count) const;
  /// For state in which a folded axis has one entry.
  [[nodiscard]] Folding collapsed(int folded_axis) const;

 private:
  std::array<Axis, kMaxRank + 1> axes_ = {};
  int rank_ = 0;
  int folded_rank_ = 1;
  bool is_declared_ = false;
};

}  // namespace spanstep::internal
