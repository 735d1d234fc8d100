// The threads of a build, whether they are OpenMP's or the library's own.
#include "exec/threads.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

#include "exec/cores.h"
#include "support/catch.h"

namespace test {
namespace {

using namespace spanstep::internal;

/// Whether each task ran once, and no two at the same time as one worker.
bool runs_each_once(int workers, int phases) {
  const Threads threads(workers, nullptr);
  std::vector<std::atomic<int>> runs(50);
  std::vector<std::atomic<bool>> is_busy(workers);
  std::atomic<bool> clashed = false;
  for (int phase = 0; phase < phases; ++phase) {
    threads.run(std::ssize(runs), kParallelCost, [&](std::int64_t task, int worker) {
      if (is_busy.at(worker).exchange(true)) clashed = true;
      ++runs[task];
      is_busy[worker] = false;
    });
  }
  return !clashed && std::count(runs.begin(), runs.end(), phases) == std::ssize(runs);
}

TEST_CASE("eight threads work at once when eight are asked for") {
  std::atomic<int> arrived = 0;
  std::vector<std::atomic<int>> seats(8);
  const Threads threads(8, nullptr);
  REQUIRE(threads.workers() == 8);
  threads.run(8, kParallelCost, [&](std::int64_t, int worker) {
    ++seats[worker];
    for (++arrived; arrived < 8;) std::this_thread::yield();
  });
  CHECK(std::count(seats.begin(), seats.end(), 1) == 8);
}

TEST_CASE("every task runs once, as the team grows and shrinks") {
  for (const int workers : {2, 7, 3}) CHECK(runs_each_once(workers, 200));
}

TEST_CASE("threads that come and go each get a team of their own") {
  std::atomic<int> passed = 0;
  for (int round = 0; round < 5; ++round) {
    const auto call = [&] { passed += runs_each_once(3, 20) ? 1 : 0; };
    const std::jthread first(call);
    const std::jthread second(call);
  }
  CHECK(passed == 10);
}

TEST_CASE("a container's quota is rounded up to whole cores") {
  CHECK(cores_in_quota("150000 100000\n") == 2);
  CHECK(cores_in_quota("400000 100000\n") == 4);
  CHECK(cores_in_quota("1000 100000") == 1);
  for (const char* none : {"max 100000\n", "", "100000"}) CHECK(cores_in_quota(none) > kMaxThreads);
}

#if !SPANSTEP_OPENMP && defined(__linux__)
TEST_CASE("without OpenMP, the default is a thread for each core of the affinity mask") {
  int workers = 0;
  std::jthread([&] {
    cpu_set_t mask;
    CPU_ZERO(&mask);
    CPU_SET(sched_getcpu(), &mask);
    if (sched_setaffinity(0, sizeof mask, &mask) == 0) workers = Threads(0, nullptr).workers();
  }).join();
  CHECK(workers == 1);
}
#endif

TEST_CASE("a task can fork again") {
  std::atomic<int> passed = 0;
  Threads(2, nullptr).run(6, kParallelCost, [&](std::int64_t, int) {
    passed += runs_each_once(2, 3) ? 1 : 0;
  });
  CHECK(passed == 6);
}

}  // namespace
}  // namespace test
