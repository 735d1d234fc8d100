#pragma once

#include <cstdint>

#include "base/fields.h"
#include "exec/float_mode.h"
#include "spanstep/runtime.h"

namespace spanstep::internal {

inline constexpr int kMaxThreads = 4096;

/// Costs count values streamed through a simple kernel. Less than this takes some 30 microseconds,
/// of which threads save little, while a wait for one that has lost its core takes milliseconds.
inline constexpr std::int64_t kParallelCost = 1 << 16;

/// The options that every object which runs kernels has.
Fields runtime_fields(int& threads, Isa& isa);

/// The threads that an object works on: a host's executor, or else OpenMP's or the library's own.
class Threads {
 public:
  Threads(int threads, Executor* executor);

  [[nodiscard]] int workers() const { return workers_; }

  /// One phase: calls `body(task, worker)` for each task, under `FloatMode`. `cost` is that of all.
  template <class Body>
  void run(std::int64_t task_count, std::int64_t cost, Body body) const {
    if (workers_ == 1 || task_count <= 1 || cost < kParallelCost) {
      const FloatMode mode;
      for (std::int64_t task = 0; task < task_count; ++task) body(task, 0);
      return;
    }
    const TaskFunction function = [](void* context, std::int64_t task, int worker) {
      const ScopedMode mode(ScopedMode::kDefault | ScopedMode::kFlush);
      (*static_cast<Body*>(context))(task, worker);
    };
    fork(task_count, function, &body);
  }

 private:
  void fork(std::int64_t task_count, TaskFunction function, void* context) const;

  Executor* executor_;
  int workers_;
};

}  // namespace spanstep::internal
