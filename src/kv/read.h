#pragma once

#include "kv/layer.h"

namespace spanstep::internal::kv {

/// Decodes as many tokens as the checked views of keys and values hold, from `first` on.
void read(const KvLayer& layer, const TokenRange& tokens, const std::array<View, 2>& sides);

}  // namespace spanstep::internal::kv
