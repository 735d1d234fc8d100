// What a cache's codes stand for.
#pragma once

#include <span>

#include "kv/packed_head.h"

namespace spanstep::internal::kv {

/// The levels of a new cache.
kernels::KvLevels curve_levels(std::int64_t bits);

/// The levels of a saved cache, which keeps its own. The table ascends, and has 2^bits entries.
kernels::KvLevels stored_levels(std::span<const float> table);

}  // namespace spanstep::internal::kv
