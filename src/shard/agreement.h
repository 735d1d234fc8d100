#pragma once

#include "base/fields.h"
#include "shard/collective.h"

namespace spanstep::internal {

struct Registry;

/// A collective function of the optimizer, and those of its arguments that all ranks share.
struct Call {
  std::string_view name;
  Fields arguments = {};
};

/// Throws on all ranks, naming the first difference, unless all make the same call with the same
/// parameters and options. If they do, it exchanges eight bytes a rank and allocates nothing.
void check_agreement(Collective& collective, Registry& registry, const Call& call);

}  // namespace spanstep::internal
