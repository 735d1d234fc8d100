// One fork and join over the tasks of all jobs.
#pragma once

#include <algorithm>

#include "engine/scratch.h"

namespace spanstep::internal {

/// What the functions of a step share. While it exists, its thread is in the library's float mode.
struct Crew {
  const Threads& team;
  StepSettings settings;
  Scratch scratch;
  FloatMode mode{};
};

/// A job's part in a phase.
struct Load {
  std::int64_t tasks = 0;
  std::int64_t cost = 1;  ///< Of one.
};

/// Calls `body(job, task, worker, worker_index)` for each task that `load_of(job)` announces.
/// The tasks of all jobs are laid end to end by cost and cut into equal batches, so that a
/// thousand small parameters are a few batches, and there is no list to allocate.
template <class LoadOf, class Body>
void run_phase(const Crew& crew, std::span<Job> jobs, LoadOf load_of, Body body) {
  constexpr std::int64_t kOverhead = 64;
  constexpr std::int64_t kLargestBatch = 8 * kBoxValues;  // Long runs suit the prefetchers.
  const auto weighed = [&](const Job& job) {
    const Load load = job.plan == nullptr ? Load() : load_of(job);
    return Load{load.tasks, std::min(load.cost + kOverhead, kLargestBatch)};
  };
  const std::span<std::int64_t> starts(crew.scratch.starts, jobs.size() + 1);
  std::int64_t total = 0;
  for (std::size_t i = 0; i < jobs.size(); ++i) {
    starts[i] = total;
    const Load load = weighed(jobs[i]);
    total += load.tasks * load.cost;
  }
  starts.back() = total;

  const std::int64_t share = total / 8 / crew.team.workers();
  const std::int64_t batch = std::clamp(share, kParallelCost / 4, kLargestBatch);
  // Batches that run at once lie far apart, so that no core prefetches lines that another writes.
  const std::int64_t lanes = std::min<std::int64_t>(crew.team.workers(), divide_up(total, batch));
  if (lanes == 0) return;
  const std::int64_t per_lane = divide_up(total, batch * lanes);
  crew.team.run(lanes * per_lane, total, [&](std::int64_t number, int index) {
    Worker worker(crew.settings, index, crew.scratch.workers.staging(index));
    const std::int64_t low = std::min(total, (number % lanes * per_lane + number / lanes) * batch);
    const std::int64_t high = std::min(total, low + batch);
    std::size_t i = std::ranges::upper_bound(starts, low) - starts.begin() - 1;
    for (; starts[i] < high; ++i) {
      const Load load = weighed(jobs[i]);
      std::int64_t task = starts[i] < low ? divide_up(low - starts[i], load.cost) : 0;
      for (; task < load.tasks && starts[i] + task * load.cost < high; ++task) {
        body(jobs[i], task, worker, index);
      }
    }
  });
}

}  // namespace spanstep::internal
