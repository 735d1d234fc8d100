#pragma once

#include "spanstep/shard.h"

namespace spanstep::internal {

inline constexpr int kMaxRanks = 4096;

/// Shards for the parameters after those that `earlier` covers, which stay where they are.
std::vector<Shard> plan_more_shards(std::span<const ParamSpec> params, int ranks,
                                    std::span<const Shard> earlier);

/// Throws unless the weights are the shard's, and it leaves whole what the rule needs whole.
void check_shard(const Rule& rule, const ConstView& weights, const Shard& shard,
                 std::string_view name);

}  // namespace spanstep::internal
