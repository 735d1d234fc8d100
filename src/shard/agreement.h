#pragma once

#include "base/fields.h"
#include "engine/catalog.h"
#include "shard/collective.h"

namespace spanstep::internal {

/// Compares the ranks' optimizers by a hash, which is the sum of one for each group and parameter,
/// so that a call costs time only for those that have changed.
class Agreement {
 public:
  explicit Agreement(const Catalog& catalog) : catalog_(catalog) {}

  /// Takes in the groups and parameters that are new. It alone allocates.
  void catch_up();
  void group_changed(std::size_t id);
  void param_changed(std::size_t id);

  /// Throws on all ranks, naming the first difference, unless all make the same call with the same
  /// parameters and options. If they do, it exchanges eight bytes a rank.
  void check(Collective& collective, const Call& call) const;

 private:
  const Catalog& catalog_;
  std::vector<std::uint64_t> groups_;
  std::vector<std::uint64_t> params_;
  std::uint64_t sum_ = 0;
};

}  // namespace spanstep::internal
