// Tokens in plain numbers, wherever they are: in a host's view, in the open page or in scratch.
#pragma once

#include "kv/page.h"

namespace spanstep::internal::kv {

/// Each line is a token. This is from `count` tokens further on.
inline kernels::Lines skip(kernels::Lines tokens, std::int64_t count) {
  tokens.data =
      static_cast<std::byte*>(tokens.data) + count * tokens.stride * size_of(tokens.dtype);
  return tokens;
}

/// The tokens of a [dim, stride] array.
inline kernels::Lines columns_of(void* data, DType dtype, std::int64_t stride) {
  return {data, dtype, 1, stride};
}

inline void copy_tokens(const PageFormat& format, const kernels::Lines& from,
                        const kernels::Lines& to, std::int64_t count, std::int64_t dim) {
  if (count == 0) return;
  if (from.stride == 1 && to.stride == 1) {  // Channel by channel, both are contiguous.
    format.memory.copy({from.data, from.dtype, from.step}, {to.data, to.dtype, to.step}, dim,
                       count);
  } else {
    format.memory.copy(from, to, count, dim);
  }
}

}  // namespace spanstep::internal::kv
