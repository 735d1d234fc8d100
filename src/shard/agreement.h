#pragma once

#include "engine/catalog.h"
#include "shard/collective.h"

namespace spanstep::internal {

/// Throws on all ranks, naming the first difference, unless all make the same call with the same
/// options and parameters. If they do, it exchanges a hash of eight bytes a rank. With `only`, it
/// looks at that parameter and its group alone, so that its time does not grow with the model.
void check_agreement(Collective& collective, const Catalog& catalog, const Call& call,
                     const Parameter* only);

}  // namespace spanstep::internal
