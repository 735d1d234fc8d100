// The update of one piece (a matrix, a head or a tile): momentum, orthogonalization, weights.
// Both ways to run it give the same bits.
#pragma once

#include "engine/worker.h"
#include "exec/threads.h"
#include "linalg/newton_schulz.h"

namespace spanstep::internal {

/// Larger pieces are always shared, so that each worker's scratch stays small.
inline constexpr std::int64_t kMostValuesAlone = 1 << 18;

/// Each worker's scratch, one after another.
struct WorkerScratch {
  std::byte* start = nullptr;
  std::int64_t bytes = 0;
  std::int64_t staging_bytes = 0;

  [[nodiscard]] float* staging(int worker) const {
    return reinterpret_cast<float*>(start + worker * bytes);
  }
  [[nodiscard]] std::byte* work(int worker) const { return start + worker * bytes + staging_bytes; }
};

/// Within one task.
void update_piece_alone(const Job& job, std::int64_t piece, std::byte* scratch, Worker& worker);

/// As a series of phases, for the whole team.
void update_piece_together(const Job& job, std::int64_t piece, std::byte* scratch,
                           const Threads& team, const StepSettings& settings,
                           const WorkerScratch& workers);

}  // namespace spanstep::internal
