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

  /// For the catalog's last parameter. Throws, with nothing changed, if its memory is taken.
  void add();
  void move_weights(std::size_t param);
  /// After the first, the second allocates nothing for a state of so many tensors.
  void make_room_for_state(std::size_t param, std::size_t tensors);
  void move_state(std::size_t param);
  /// Its gradient or its output has changed.
  void rebind(std::size_t param);
  void set_scratch(std::span<std::byte> scratch);

  /// Throws if one of the parameter's views lies on weights, state or scratch.
  void check(std::size_t param);
  void check_all();
  /// The same for any view, against the other parameters alone.
  void check_free(const ConstView& view, std::string_view role, std::size_t param,
                  bool against_weights) const;
  /// For a step of all: throws if an output lies on another, or on another's gradient.
  void check_outputs(bool even_without_gradient);

 private:
  struct Record {
    RangeIndex::Handle weights;
    std::vector<RangeIndex::Handle> state;
    std::uint64_t checked_at = 0;
  };

  void check_views(std::size_t param, bool against_weights) const;

  const Catalog& catalog_;
  RangeIndex index_;  ///< Of weights and state.
  std::vector<Record> records_;
  ConstView scratch_;
  std::uint64_t revision_ = 1;  ///< Of those three.
  bool weights_moved_ = false;
  bool all_checked_ = true;
  bool outputs_checked_ = true;
  std::vector<RangeIndex::Entry> sorted_;  ///< Has room for every output and gradient.
};

}  // namespace spanstep::internal
