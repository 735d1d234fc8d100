#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "spanstep/version.h"

namespace spanstep {

/// One quantized [tokens, dim] page with its codes packed to their width. `Lut::pack` makes it, and
/// it describes itself. docs/quantizer.md specifies its bytes.
class SPANSTEP_API PackedPage {
 public:
  /// Copies stored bytes, after checking every one of them.
  explicit PackedPage(std::span<const std::byte> stored);

  [[nodiscard]] std::span<const std::byte> bytes() const {
    return std::as_bytes(std::span(words_));
  }
  [[nodiscard]] std::int64_t tokens() const;
  [[nodiscard]] std::int64_t dim() const;

 private:
  friend class Lut;
  PackedPage() = default;

  std::vector<std::uint32_t> words_;
};

}  // namespace spanstep
