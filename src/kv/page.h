// The layout of closed pages, which docs/kv-cache.md specifies.
#pragma once

#include <algorithm>
#include <array>

#include "kv/kernels.h"
#include "kv/shared.h"
#include "simd/memory_kernels.h"
#include "spanstep/kv_cache.h"

namespace spanstep::internal::kv {

using kernels::ConstFloatMatrix;
using kernels::FloatMatrix;
using kernels::padded;

enum Side { kKeys, kValues };
inline constexpr std::array kSides = {kKeys, kValues};

/// Tokens [first, end).
struct TokenRange {
  std::int64_t first = 0;
  std::int64_t end = 0;

  [[nodiscard]] std::int64_t count() const { return end - first; }
  [[nodiscard]] bool empty() const { return end <= first; }
  /// The tokens that are in both.
  [[nodiscard]] TokenRange within(const TokenRange& other) const {
    const std::int64_t start = std::max(first, other.first);
    return {start, std::max(start, std::min(end, other.end))};
  }
};

/// Quantized tokens: for each head, a `PackedHead` of keys and one of values. It is never written
/// once it is in a cache, so forks can share it.
struct Page {
  TokenRange tokens;
  Shared<Buffer> memory;
};

/// Room for `KvKernels::unpack_scales`.
kernels::HeadScales take_head_scales(Arena& arena, std::int64_t dim, std::int64_t tokens);

/// The shape of a cache's pages, and the kernels that work on them.
struct PageFormat {
  /// The options have been checked.
  explicit PageFormat(const KvOptions& options);

  [[nodiscard]] std::int64_t widest() const { return std::max(dims[kKeys], dims[kValues]); }
  /// Of one `PackedHead`.
  [[nodiscard]] std::int64_t head_bytes(Side side, std::int64_t tokens) const;
  [[nodiscard]] std::int64_t page_bytes(std::int64_t tokens) const {
    return heads * (head_bytes(kKeys, tokens) + head_bytes(kValues, tokens));
  }

  /// A page of zeros.
  [[nodiscard]] Page new_page(const TokenRange& tokens) const;
  [[nodiscard]] std::span<std::byte> bytes_of(const Page& page) const {
    return page.memory->span().first(page_bytes(page.tokens.count()));
  }
  [[nodiscard]] kernels::PackedHead packed_head(const Page& page, std::int64_t head,
                                                Side side) const;

  /// A smaller page without these of its tokens. The rest keep their codes, scales and means.
  [[nodiscard]] Page without(const Page& page, const TokenRange& gone) const;

  /// Whether every number is finite and every index in range.
  [[nodiscard]] bool is_sound(const Page& page) const;

  const kernels::MemoryKernels& memory;
  const kernels::KvKernels& kv;
  bool has_dot_product;
  std::int64_t heads;
  std::array<std::int64_t, 2> dims;
  std::array<kernels::KvLevels, 2> levels;

 private:
  PageFormat(const KvOptions& options, Isa isa);

  /// The shape of a head's packed codes, with no memory.
  [[nodiscard]] kernels::StridedRows<std::uint32_t> word_shape(Side side,
                                                               std::int64_t tokens) const;
};

/// What a page stores for a channel's scale, and back.
std::int8_t channel_code(float scale);
float channel_scale(std::int8_t code);

}  // namespace spanstep::internal::kv
