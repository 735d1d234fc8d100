// A row-sparse gradient, as a step needs it: each row once, in rising order.
#pragma once

#include <vector>

#include "engine/bound_param.h"

namespace spanstep::internal {

class SparseRows {
 public:
  /// Throws unless the rule can step some rows alone.
  static void check_rule(const Rule& rule, std::string_view name);

  /// Throws unless the rule and the weights can take such a gradient. After it, `merge` allocates
  /// nothing.
  void prepare(const Rule& rule, const Binding& binding, std::string_view name);

  /// Reads the caller's rows and values, and points the parameter at their sums. Throws for a row
  /// out of range.
  void merge(const Binding& binding, Isa isa, std::string_view name, BoundParam& param);

 private:
  std::vector<std::pair<std::int64_t, std::int64_t>> sorted_;  ///< Each row, and its place.
  std::vector<std::int64_t> distinct_;
  Buffer sums_;  ///< With one row to spare.
};

}  // namespace spanstep::internal
