// The only file that calls OpenMP.
#include "exec/threads.h"

#include <algorithm>

#if defined(_OPENMP)
#include <omp.h>
#endif

#include "base/fail.h"
#include "exec/cores.h"
#include "exec/cpu.h"
#include "exec/pool.h"

namespace spanstep::internal {
namespace {

int count_workers(int threads, const Executor* executor) {
  if (executor != nullptr) {
    const int workers = executor->workers();
    if (workers < 1 || workers > kMaxThreads) {
      fail("the executor has ", workers, " workers, but must have 1 to ", kMaxThreads);
    }
    return workers;
  }
  if (threads > 0) return threads;
#if defined(_OPENMP)
  return std::min({omp_get_max_threads(), cores_in_quota(), kMaxThreads});
#else
  return std::min({cores_in_mask(), cores_in_quota(), kMaxThreads});
#endif
}

}  // namespace

Fields runtime_fields(int& threads, Isa& isa) {
  return {{"threads", &threads, between(0, kMaxThreads)}, {"isa", Choice(&isa, kIsaNames)}};
}

Threads::Threads(int threads, Executor* executor)
    : executor_(executor), workers_(count_workers(threads, executor)) {}

void Threads::fork(std::int64_t task_count, TaskFunction function, void* context) const {
  // Threads that start here inherit the mode for good, and the host may use them too.
  const ScopedMode mode(FloatMode::of_caller());
  if (executor_ != nullptr) {
    executor_->run(task_count, function, context);
    return;
  }
#if defined(_OPENMP)
  // In a child of `fork`, GCC's OpenMP would wait for its parent's threads.
  if (!is_forked_child()) {
    // Always the whole team: OpenMP runtimes rebuild theirs, allocating, when its size changes.
#pragma omp parallel for schedule(dynamic) num_threads(workers_)
    for (std::int64_t task = 0; task < task_count; ++task) {
      function(context, task, omp_get_thread_num());
    }
    return;
  }
#endif
  run_on_pool(workers_, task_count, function, context);
}

}  // namespace spanstep::internal
