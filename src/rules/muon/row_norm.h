#pragma once

#include <cmath>
#include <cstdint>
#include <span>

namespace spanstep::internal {

/// NorMuon: turns each row's sum of squares into the factor that evens it out against its running
/// mean, with the norm of the whole kept.
inline void even_rows(std::span<float> rows, float* means, double beta, std::int64_t columns) {
  double before = 0;
  double after = 0;
  for (float& row : rows) {
    const double squares = row;
    *means =
        static_cast<float>(beta * *means + (1 - beta) * squares / static_cast<double>(columns));
    row = 1 / (std::sqrt(*means++) + 1e-8F);
    before += squares;
    after += squares * row * row;
  }
  const auto restore = static_cast<float>(after > 0 ? std::sqrt(before / after) : 0);
  for (float& row : rows) row *= restore;
}

}  // namespace spanstep::internal
