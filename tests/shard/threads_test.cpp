// Threads as the ranks of the tests in this folder, which so need no MPI and run under sanitizers.
#include <condition_variable>
#include <mutex>
#include <numeric>
#include <thread>

#include "support/ranks.h"

namespace test {
namespace {

using Sizes = spanstep::Transport::Sizes;

/// Only the rank that holds the mutex runs, as Catch2's macros are not for threads.
struct Meeting {
  explicit Meeting(int ranks) : offers(ranks) {}

  void wait_for_all() {
    const std::size_t round = arrivals++ / offers.size();
    arrived.notify_all();
    arrived.wait(mutex, [&] { return arrivals / offers.size() > round; });
  }

  std::mutex mutex;
  std::condition_variable_any arrived;
  std::size_t arrivals = 0;
  std::vector<std::pair<const std::byte*, Sizes>> offers;
};

template <class Byte>
std::span<Byte> part_of(Byte* parts, Sizes sizes, int rank) {
  return {parts + std::accumulate(sizes.begin(), sizes.begin() + rank, std::int64_t{0}),
          static_cast<std::size_t>(sizes[rank])};
}

void deliver(std::span<const std::byte> from, std::span<std::byte> to) {
  if (from.size() != to.size()) std::abort();  // The ranks are out of step, and would hang.
  if (from.data() != to.data()) std::ranges::copy(from, to.begin());
}

class ThreadTransport final : public spanstep::Transport {
 public:
  ThreadTransport(Meeting& meeting, int rank) : meeting_(meeting), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int ranks() const override { return static_cast<int>(meeting_.offers.size()); }

  void all_to_all(const std::byte* out, Sizes out_sizes, std::byte* in, Sizes in_sizes) override {
    exchange(out, out_sizes, [&](int from, const std::byte* theirs, Sizes sizes) {
      deliver(part_of(theirs, sizes, rank_), part_of(in, in_sizes, from));
    });
  }

  void all_gather(std::byte* parts, Sizes own_sizes) override {
    exchange(parts, own_sizes, [&](int from, const std::byte* theirs, Sizes sizes) {
      deliver(part_of(theirs, sizes, from), part_of(parts, own_sizes, from));
    });
  }

  void broadcast(std::span<std::byte> bytes, int root) override {
    const std::int64_t size = std::ssize(bytes);
    exchange(bytes.data(), {&size, 1}, [&](int from, const std::byte* theirs, Sizes sizes) {
      if (from == root) deliver(part_of(theirs, sizes, 0), bytes);
    });
  }

 private:
  template <class Take>
  void exchange(const std::byte* data, Sizes sizes, Take take) {
    meeting_.offers[rank_] = {data, sizes};
    meeting_.wait_for_all();
    for (int from = 0; from < ranks(); ++from) {
      take(from, meeting_.offers[from].first, meeting_.offers[from].second);
    }
    meeting_.wait_for_all();
  }

  Meeting& meeting_;
  int rank_;
};

}  // namespace

void on_ranks(int count, const std::function<void(const Rank&)>& body) {
  Meeting meeting(count);
  std::vector<std::jthread> threads(count);
  for (int index = 0; index < count; ++index) {
    threads[index] = std::jthread([&, index] {
      const std::lock_guard turn(meeting.mutex);
      body({index, count, [&](const spanstep::OptimizerOptions& options) {
              return spanstep::Optimizer(std::make_unique<ThreadTransport>(meeting, index),
                                         options);
            }});
    });
  }
}

}  // namespace test
