#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>

#include "spanstep/runtime.h"
#include "xla_abi.h"

namespace spanstep::internal::python {

/// Runs the library's tasks on XLA's threads. OpenMP's would go on spinning after a step, on the
/// cores that the next forward pass needs.
class XlaPool final : public Executor {
 public:
  /// `most_threads` is 0 for all that XLA has.
  XlaPool(const xla::Call& call, std::int64_t most_threads) : call_(call) {
    xla::CountThreads query = {{sizeof(query)}, call.context, &workers_};
    if (!succeeded(call.api->count_threads(&query))) workers_ = 1;
    if (most_threads > 0) workers_ = std::min(workers_, most_threads);
  }

  [[nodiscard]] int workers() const override {
    return static_cast<int>(std::max<std::int64_t>(workers_, 1));
  }

 private:
  /// XLA may start a helper late, or only when the caller has returned. So the caller waits for
  /// tasks and not for helpers, and each helper keeps the job alive.
  struct Job {
    void work() {
      const int worker = joined++;
      for (std::int64_t index = next++; index < count; index = next++) {
        task(context, index, worker);
        if (++ended == count) ended.notify_one();
      }
    }

    std::int64_t count = 0;
    TaskFunction task = nullptr;
    void* context = nullptr;
    std::atomic<int> joined = 0;
    std::atomic<std::int64_t> next = 0;
    std::atomic<std::int64_t> ended = 0;
  };
  using Share = std::shared_ptr<Job>;

  static void help(void* share) {
    const std::unique_ptr<Share> job(static_cast<Share*>(share));
    (*job)->work();
  }

  void run(std::int64_t count, TaskFunction task, void* context) override {
    Share job;
    try {
      job = std::make_shared<Job>();
      job->count = count;
      job->task = task;
      job->context = context;
      for (std::int64_t helper = 1; helper < std::min(workers_, count); ++helper) {
        auto* share = new Share(job);
        xla::Schedule request = {{sizeof(request)}, call_.context, help, share};
        if (!succeeded(call_.api->schedule(&request))) delete share;
      }
    } catch (const std::bad_alloc&) {  // An executor must not throw.
      for (std::int64_t index = 0; !job && index < count; ++index) task(context, index, 0);
      if (!job) return;
    }
    job->work();
    for (std::int64_t seen = job->ended; seen < count; seen = job->ended) job->ended.wait(seen);
  }

  [[nodiscard]] bool succeeded(xla::Error* error) const {
    xla::DropError drop = {{sizeof(drop)}, error};
    if (error != nullptr) call_.api->drop_error(&drop);
    return error == nullptr;
  }

  const xla::Call& call_;
  std::int64_t workers_ = 1;
};

}  // namespace spanstep::internal::python
