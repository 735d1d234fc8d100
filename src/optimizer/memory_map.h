#pragma once

#include <vector>

#include "engine/catalog.h"
#include "optimizer/range_index.h"

namespace spanstep::internal {

/// Finds memory that two parameters share. Only gradients may, as steps do not write them.
///
/// Views that are rebound are checked when they are next used: until all have moved, one
/// parameter's new memory may well be another's old.
class MemoryMap {
 public:
  explicit MemoryMap(const Catalog& catalog) : catalog_(catalog) {}

  /// Forgets the slots that removals have emptied, and makes room for new ones.
  void resize();
  /// Takes in where a parameter lies now.
  void update(const Parameter& param, Change change);
  void set_scratch(std::span<std::byte> scratch);

  /// These three throw if one of a parameter's views lies on weights, state or scratch. A new
  /// parameter may lie on weights while some are being moved.
  void check_new(const Parameter& param) const { check_views(param, !weights_moved_); }
  void check(const Parameter& param);
  void check_all();
  /// The same for any view, against all parameters but `param`.
  void check_free(const ConstView& view, std::string_view role, const Parameter& param,
                  bool against_weights = true) const;
  /// For a step of all: throws if an output lies on another, or on another's gradient.
  void check_outputs();

 private:
  struct Record {
    std::optional<ParamId> id = {};
    View weights = {};
    RangeIndex::Handle output = {};
    std::vector<RangeIndex::Handle> written = {};  ///< The weights, then each tensor of the state.
    std::uint64_t checked_at = 0;                  ///< The revision at its last check.
    bool is_rebound = false;  ///< Since then, it has got another gradient or output.
  };

  void check_gradient_and_output(const Parameter& param, bool against_weights) const;
  void check_views(const Parameter& param, bool against_weights) const;

  const Catalog& catalog_;
  RangeIndex written_;
  RangeIndex outputs_;
  std::vector<Record> records_;  ///< By slot.
  ConstView scratch_;
  std::uint64_t revision_ = 1;  ///< Rises when weights, state or scratch move.
  bool weights_moved_ = false;
  bool all_checked_ = true;
  bool outputs_checked_ = true;
};

}  // namespace spanstep::internal
