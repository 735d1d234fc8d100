#include "exec/pool.h"

#if !defined(_WIN32)
#include <pthread.h>
#endif

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

namespace spanstep::internal {
namespace {

/// A phase has a seat for each worker, which a helper takes if it arrives in time. The caller waits
/// only for those that have, so a helper that is asleep or descheduled delays nothing.
class Team {
 public:
  void lead(int helpers, std::int64_t task_count, TaskFunction function, void* context) {
    {
      const std::lock_guard lock(mutex_);
      phase_ = {task_count, function, context};
      next_task_ = 0;
      free_seats_ = helpers;
    }
    for (int seat = 0; seat < helpers; ++seat) has_seat_.notify_one();
    work(0);
    std::unique_lock lock(mutex_);
    free_seats_ = 0;
    wait(lock, all_left_, [&] { return seated_ == 0; });
  }

  void help() {
    std::unique_lock lock(mutex_);
    while (true) {
      wait(lock, has_seat_, [&] { return free_seats_ > 0 || is_dismissed_; });
      if (is_dismissed_) return;
      const int worker = free_seats_--;
      ++seated_;
      lock.unlock();
      work(worker);
      lock.lock();
      free_seats_ = 0;  // No task is left.
      if (--seated_ == 0) all_left_.notify_one();
    }
  }

  void dismiss() {
    const std::lock_guard lock(mutex_);
    is_dismissed_ = true;
    has_seat_.notify_all();
  }

 private:
  void work(int worker) {
    for (std::int64_t task = next_task_++; task < phase_.task_count; task = next_task_++)
      phase_.function(phase_.context, task, worker);
  }

  /// A step's phases follow each other sooner than a thread can wake, so it first stays awake.
  template <class Ready>
  static void wait(std::unique_lock<std::mutex>& lock, std::condition_variable& signal,
                   Ready ready) {
    using Clock = std::chrono::steady_clock;
    lock.unlock();
    const Clock::time_point end = Clock::now() + std::chrono::microseconds(200);
    while (!ready() && Clock::now() < end) std::this_thread::yield();
    lock.lock();
    signal.wait(lock, ready);
  }

  struct Phase {
    std::int64_t task_count = 0;
    TaskFunction function = nullptr;
    void* context = nullptr;
  };

  std::mutex mutex_;
  std::condition_variable has_seat_;
  std::condition_variable all_left_;
  Phase phase_;
  std::atomic<std::int64_t> next_task_ = 0;
  // These change only under the mutex, but are polled without it.
  std::atomic<int> free_seats_ = 0;
  std::atomic<int> seated_ = 0;
  std::atomic<bool> is_dismissed_ = false;
};

/// The helpers share the team, as they may outlive its leader by a moment.
struct Leader {
  ~Leader() {
    if (team != nullptr) team->dismiss();
  }

  void hire(int wanted) {
    try {
      if (team == nullptr) team = std::make_shared<Team>();
      for (; helpers < wanted; ++helpers) std::thread([own = team] { own->help(); }).detach();
    } catch (const std::exception&) {
      return;  // A step must not fail once it has begun, and fewer threads give the same bits.
    }
  }

  std::shared_ptr<Team> team;
  int helpers = 0;
  bool is_leading = false;
};

thread_local Leader leader;
bool has_forked = false;

#if !defined(_WIN32)
/// Only the thread that forks lives on in the child. Its team is left as it is, and never freed: a
/// helper may have held the mutex.
[[maybe_unused]] const int kOnFork = pthread_atfork(nullptr, nullptr, [] {
  has_forked = true;
  std::construct_at(&leader);
});
#endif

}  // namespace

bool is_forked_child() { return has_forked; }

void run_on_pool(int workers, std::int64_t task_count, TaskFunction function, void* context) {
  leader.hire(workers - 1);
  // A custom rule's function may call the library again, from within a task.
  if (leader.helpers == 0 || leader.is_leading) {
    for (std::int64_t task = 0; task < task_count; ++task) function(context, task, 0);
    return;
  }
  leader.is_leading = true;
  leader.team->lead(workers - 1, task_count, function, context);
  leader.is_leading = false;
}

}  // namespace spanstep::internal
