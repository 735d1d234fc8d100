// One fork and join over the tasks of all params.
#pragma once

#include <algorithm>

#include "engine/scratch.h"
#include "exec/threads.h"

namespace spanstep::internal {

/// What the functions of a step share. While it exists, its thread is in the library's float mode.
struct StepContext {
  const Threads& threads;
  StepSettings settings;
  Scratch scratch;
  FloatMode mode{};
};

/// A param's part in a phase.
struct TaskCost {
  std::int64_t tasks = 0;
  std::int64_t cost = 1;  ///< Of one.
};

/// Phases that follow each other run in opposite orders, so that each starts on what the last one
/// left in the cache.
enum class Order { forward, backward };

/// Calls `body(param, task, loader)` for each task that `cost_of(param)` announces.
/// The tasks of all params are laid end to end by cost and cut into equal batches, so that a
/// thousand small parameters are a few batches, and there is no list to allocate.
template <class CostOf, class Body>
void run_phase(const StepContext& context, std::span<BoundParam> params, Order order,
               CostOf cost_of, Body body) {
  constexpr std::int64_t kOverhead = 64;
  constexpr std::int64_t kLargestBatch = 8 * kBoxValues;  // Long runs suit the prefetchers.
  const auto weighed = [&](const BoundParam& param) {
    const TaskCost part = param.is_idle() ? TaskCost() : cost_of(param);
    return TaskCost{part.tasks, std::min(part.cost + kOverhead, kLargestBatch)};
  };
  const std::span<std::int64_t> starts(context.scratch.starts, params.size() + 1);
  std::int64_t total = 0;
  for (std::size_t i = 0; i < params.size(); ++i) {
    starts[i] = total;
    const TaskCost part = weighed(params[i]);
    total += part.tasks * part.cost;
  }
  starts.back() = total;

  const std::int64_t share = total / 8 / context.threads.workers();
  const std::int64_t batch = std::clamp(share, kParallelCost / 16, kLargestBatch);
  // Batches that run at once lie far apart, so that no core prefetches lines that another writes.
  const std::int64_t lanes =
      std::min<std::int64_t>(context.threads.workers(), divide_up(total, batch));
  if (lanes == 0) return;
  const std::int64_t per_lane = divide_up(total, batch * lanes);
  context.threads.run(lanes * per_lane, total, [&](std::int64_t number, int worker) {
    BlockLoader loader(context.settings, context.scratch.workers, worker);
    const std::int64_t place =
        order == Order::forward ? number / lanes : per_lane - 1 - number / lanes;
    const std::int64_t low = std::min(total, (number % lanes * per_lane + place) * batch);
    const std::int64_t high = std::min(total, low + batch);
    std::size_t i = std::ranges::upper_bound(starts, low) - starts.begin() - 1;
    for (; starts[i] < high; ++i) {
      const TaskCost part = weighed(params[i]);
      std::int64_t task = starts[i] < low ? divide_up(low - starts[i], part.cost) : 0;
      for (; task < part.tasks && starts[i] + task * part.cost < high; ++task) {
        body(params[i], task, loader);
      }
    }
  });
}

}  // namespace spanstep::internal
