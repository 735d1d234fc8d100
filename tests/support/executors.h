#pragma once

#include <spanstep/runtime.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

namespace test {

/// Runs tasks on the calling thread in a random order, as random workers.
class ShuffledExecutor final : public spanstep::Executor {
 public:
  [[nodiscard]] int workers() const override { return 5; }

  void run(std::int64_t task_count, spanstep::TaskFunction function, void* context) override {
    ++phases;
    std::vector<std::int64_t> order(task_count);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random_);
    for (const std::int64_t task : order) function(context, task, static_cast<int>(random_() % 5));
  }

  int phases = 0;

 private:
  std::mt19937 random_{7};
};

/// Starts its threads anew for each phase.
class ThreadExecutor final : public spanstep::Executor {
 public:
  [[nodiscard]] int workers() const override { return 3; }

  void run(std::int64_t task_count, spanstep::TaskFunction function, void* context) override {
    std::atomic<std::int64_t> next = 0;
    std::vector<std::jthread> threads;
    threads.reserve(workers());
    for (int worker = 0; worker < workers(); ++worker) {
      threads.emplace_back([&, worker] {
        for (std::int64_t task = 0;
             (task = next.fetch_add(1, std::memory_order_relaxed)) < task_count;) {
          function(context, task, worker);
        }
      });
    }
  }
};

}  // namespace test
