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

  /// Of a flat array.
  explicit Folding(std::int64_t size) : axes_{{{size}}}, rank_(1) {}
  /// Fan-in axes are joined in the order of these weights' memory, the others as declared.
  Folding(const Array& weights, const Axes& axes, const Subject& subject);

  /// The one choice between a matrix rule and its partner.
  [[nodiscard]] bool is_matrix() const {
    return folded_rank_ > 1 && extent()[1] != 1 && extent()[2] != 1;
  }
  /// Whether the declared order of the elements is that of the folded view.
  [[nodiscard]] bool is_in_order() const;
  [[nodiscard]] std::span<const Axis> axes() const { return std::span(axes_).first(rank_); }
  [[nodiscard]] std::vector<std::int64_t> shape() const;
  [[nodiscard]] Extents extent() const;

  /// Empty for strides that cannot be joined. Throws for another shape.
  [[nodiscard]] std::optional<View> fold(const Array& array, const Subject& subject) const;
  /// The array of this shape that a flat one holds in row-major order. Any other stays as it is.
  [[nodiscard]] Array unflattened(const Array& flat) const;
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
};

/// A view is the first of these, seen along the second. `Array()` stands for a view that is none.
Array array_of(const ConstView& view, bool is_writable, const Subject& subject);
Axes axes_of(const ConstView& view);

}  // namespace spanstep::internal
