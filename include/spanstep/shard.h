// Dividing an optimizer's work and state among the ranks of a data-parallel run.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "spanstep/state.h"

namespace spanstep {

namespace detail {
SPANSTEP_API void check_whole(const ConstView& view, const Extents& whole);
}  // namespace detail

/// The part of a parameter that one rank steps. Its elements are consecutive in row-major order.
/// All extents are [matrices, rows, columns], with ones in front for a matrix or a flat view.
struct Shard {
  std::int64_t param = 0;
  int rank = 0;
  Extents whole = {};
  Extents first = {};
  Extents size = {};

  /// This part of a view that has the parameter's shape.
  template <class Void>
  [[nodiscard]] BasicView<Void> of(BasicView<Void> view) const {
    if (view.rank != 0) detail::check_whole(view, whole);
    for (int axis = 2, own = view.rank - 1; axis >= 0 && own >= 0; --axis, --own) {
      view = view.slice(own, first[axis], size[axis]);
    }
    return view;
  }

  friend bool operator==(const Shard&, const Shard&) = default;
};

struct ParamSpec {
  Rule rule;
  ConstView weights = {};  ///< Only its shape and type count.
  Precision precision = {};
};

/// Gives every element to one of `ranks` ranks, evening out both the rules' time and their state.
/// It never cuts what a rule needs whole: a row, a tile, a Muon matrix or head, or a parameter
/// under `Adafactor`, `AdamCM` or `CriticalMomenta`. Shards come in the order of parameters and
/// elements. One release gives one plan for the same arguments, on any machine.
SPANSTEP_API std::vector<Shard> plan_shards(std::span<const ParamSpec> params, int ranks);

}  // namespace spanstep
