#pragma once

#include <memory>

#include "base/memory.h"
#include "exec/folding.h"

namespace spanstep::internal {

/// Weights, a gradient or an output of the caller's, as the view that a step uses. That is the
/// caller's memory if its axes can be joined as the parameter's are, and else a dense copy.
class Operand {
 public:
  enum class Access { read, write };

  /// The operand for other memory, which borrows this one's room for a copy. Throws for another
  /// shape. A view that is no copy has not been checked otherwise.
  [[nodiscard]] Operand rebound(const Array& array, const Folding& folding, Access access,
                                const Subject& subject) const;

  /// Points at other memory that needs no copy, or at none, and keeps the room.
  void set(const View& view) {
    view_ = place_ = view;
    array_.rank = 0;
  }

  [[nodiscard]] const View& view() const { return view_; }
  /// The caller's memory, in any shape, to look for overlaps. If it takes more than three axes to
  /// describe, this is the part that the innermost three span.
  [[nodiscard]] const View& callers_memory() const { return place_; }
  /// Whether both name the same elements of the caller's in the same order.
  [[nodiscard]] bool is_same(const Operand& other) const;

  [[nodiscard]] bool is_copy() const { return array_.rank > 0; }
  /// For a copy: the caller's array, and the copy with the same axes.
  [[nodiscard]] const Array& array() const { return array_; }
  [[nodiscard]] Array copy(const Folding& folding) const {
    return folding.dense(view_.data, view_.dtype);
  }

 private:
  View view_;
  View place_;
  Array array_;
  std::shared_ptr<Buffer> room_;
};

}  // namespace spanstep::internal
