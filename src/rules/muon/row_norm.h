#pragma once

#include <cmath>
#include <cstdint>
#include <span>

#include "engine/bound_param.h"

namespace spanstep::internal {

/// NorMuon: turns each row's sum of squares into the factor that evens it out against its running
/// mean, with the norm of the whole kept.
inline void even_rows(const BoundParam& param, const Box& piece, double beta, float* sums) {
  const std::span<float> rows(sums, piece.size[1]);
  const std::int64_t columns = piece.size[2];
  float* means = reinterpret_cast<float*>(param.state[1].data) +
                 piece.first[0] * param.sides.own[1] + piece.first[1];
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
