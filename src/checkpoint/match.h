// Matches a verified checkpoint with the registered parameters. It changes nothing.
#pragma once

#include "checkpoint/contents.h"
#include "engine/catalog.h"

namespace spanstep::internal::checkpoint {

struct LoadPlan {
  struct Match {
    Parameter* param;
    const StoredParam* stored;
    std::int64_t step;
    bool is_blank = false;  ///< It has never stepped, and all its state but a master copy is zero.
    bool has_state = true;  ///< False if its weights alone are loaded, and its state starts anew.
  };

  [[nodiscard]] std::size_t group_of(const Parameter& param) const {
    const auto move = moves.find(&param);
    return move == moves.end() ? param.group : move->second;
  }

  std::vector<Match> matches;
  /// Those that their shape sent to a partner, but that were saved under the matrix rule, go back
  /// to that rule's group.
  std::map<Parameter*, std::size_t, std::less<>> moves;
  std::map<std::size_t, Rule> rules;  ///< That groups are to take. Those of `moves` are among them.
  OptimizerOptions options;           ///< That the optimizer is to have.
  LoadReport report;
};

/// The group's, but for a `state_dtype` that tells whether the stored state has codes of 8 bits.
Precision stored_precision(const Group& group, const StoredParam& stored);

/// Throws a `mismatch` that starts with `source`, unless the checkpoint suits the optimizer.
LoadPlan match(const Catalog& catalog, const Contents& contents, const LoadOptions& options,
               std::string_view source);

}  // namespace spanstep::internal::checkpoint
