#include "engine/gradients.h"

#include <cstring>
#include <limits>
#include <numeric>

#include "exec/views.h"

namespace spanstep::internal {
namespace {

Load sweep_load(const Job& job) {
  return {job.sweep.tiling.count(), volume(job.sweep.tiling.tile()) / 4};
}

bool is_harmful(const Job& job, double grad_scale) {
  if (!std::isfinite(job.squared_norm)) return true;
  if (job.squared_norm * grad_scale * grad_scale < std::numeric_limits<float>::max() / 2)
    return false;
  // Rare: the sum is so large that only the values themselves can tell.
  bool overflows = false;
  for (std::int64_t box = 0; box < job.sweep.tiling.count() && !overflows; ++box) {
    job.sweep.for_each_element(box, [&](const std::byte* address) {
      const double scaled = read_element(address, job.gradient.dtype) * grad_scale;
      overflows |= std::abs(scaled) >= 0x1p64 * (1 - 0x1p-23);
    });
  }
  return overflows;
}

}  // namespace

void measure_gradients(const Crew& crew, std::span<Job> jobs, bool all) {
  const auto wanted = [&](const Job& job) {
    return job.plan != nullptr && (all || job.priorities != nullptr);
  };
  auto* next = reinterpret_cast<double*>(crew.scratch.partials);
  for (Job& job : jobs) {
    if (!wanted(job)) continue;
    job.partials = next;
    next += job.sweep.tiling.count();
  }
  run_phase(
      crew, jobs, [&](const Job& job) { return wanted(job) ? sweep_load(job) : Load(); },
      [](const Job& job, std::int64_t task, const Worker& worker, int) {
        static_cast<double*>(job.partials)[task] =
            sum_squares(worker.kernels().memory, job.sweep, task);
      });
  for (Job& job : jobs) {
    if (!wanted(job)) continue;
    const auto* partials = static_cast<const double*>(job.partials);
    job.squared_norm = std::accumulate(partials, partials + job.sweep.tiling.count(), 0.0);
  }
}

Verdict judge_gradients(std::span<const Job> jobs, double grad_scale) {
  Verdict verdict;
  for (const Job& job : jobs) {
    if (job.plan == nullptr) continue;
    const bool is_first_bad = !verdict.is_bad() && is_harmful(job, grad_scale);
    verdict.add({job.squared_norm, is_first_bad ? job.param : Verdict::kNone});
  }
  return verdict;
}

void zero_gradients(const Crew& crew, std::span<Job> jobs) {
  run_phase(crew, jobs, sweep_load, [](const Job& job, std::int64_t task, const Worker&, int) {
    const std::int64_t bytes = size_of(job.gradient.dtype);
    if (job.sweep.grid.strides[2] == 1) {
      job.sweep.for_each_line(task, [&](std::byte* start, std::int64_t length) {
        std::memset(start, 0, length * bytes);
      });
    } else {
      job.sweep.for_each_element(task, [&](std::byte* address) { std::memset(address, 0, bytes); });
    }
  });
}

}  // namespace spanstep::internal
