#pragma once

#include <variant>

namespace spanstep::internal {

/// The variant's alternative number `index`, with its defaults.
template <class Variant, std::size_t kIndex = 0>
Variant alternative(std::size_t index) {
  if constexpr (kIndex + 1 < std::variant_size_v<Variant>) {
    if (index != kIndex) return alternative<Variant, kIndex + 1>(index);
  }
  return Variant(std::in_place_index<kIndex>);
}

}  // namespace spanstep::internal
