// A transport, and the protocol by which a failure on one rank becomes a failure on all.
#pragma once

#include <algorithm>
#include <cstring>
#include <string>
#include <vector>

#include "base/memory.h"
#include "spanstep/transport.h"

namespace spanstep::internal {

/// A rank that fails within `run` reports that in place of its next `sync`, so the others meet the
/// error there. Hence the one rule: nothing may throw between a `sync` and a later transfer.
class Collective {
 public:
  explicit Collective(Transport& transport);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return ranks_; }

  /// Throws on all ranks or on none. Ends with a `sync`.
  template <class Body>
  void run(Body body) {
    all_know_ = false;
    try {
      body();
    } catch (...) {
      if (all_know_ || broken_) throw;
      announce_exception();
    }
    sync();
  }

  /// Throws if another rank has failed.
  void sync() { settle(0, {}); }

  /// In place of a `sync`: makes the other ranks throw there.
  void cancel(std::string_view reason) noexcept;

  /// Calls `take(rank, index, value)` with every rank's `give(index)`, for each index in the order
  /// of the ranks. `give` has been called for an index before `take` is.
  template <class Give, class Take>
  void gather(std::size_t count, Give give, Take take) {
    using Value = decltype(give(count));
    constexpr std::size_t kBatch = kControlBytes / sizeof(Value);
    for (std::size_t first = 0; first < count; first += kBatch) {
      const std::size_t batch = std::min(kBatch, count - first);
      const auto place = [&](int from, std::size_t i) {
        return control_.span().data() + (from * batch + i) * sizeof(Value);
      };
      for (std::size_t i = 0; i < batch; ++i) {
        const Value value = give(first + i);
        std::memcpy(place(rank_, i), &value, sizeof value);
      }
      std::ranges::fill(sizes_, batch * sizeof(Value));
      all_gather(place(0, 0), sizes_);
      for (int from = 0; from < ranks_; ++from) {
        for (std::size_t i = 0; i < batch; ++i) {
          Value value;
          std::memcpy(&value, place(from, i), sizeof value);
          take(from, first + i, value);
        }
      }
    }
  }

  void all_to_all(const std::byte* out, Transport::Sizes out_sizes, std::byte* in,
                  Transport::Sizes in_sizes);
  void all_gather(std::byte* parts, Transport::Sizes sizes);
  /// Of any size.
  void broadcast(std::span<std::byte> bytes, int root);

  /// The root's text. Only within `run`.
  std::string text_of(int root, const std::string& own);

 private:
  static constexpr std::size_t kControlBytes = 1024;

  [[noreturn]] void announce_exception();
  /// Throws the first error that any rank has; code 0 is none.
  void settle(int code, std::string_view message);

  template <class Call>
  void transfer(Call call);

  Transport& transport_;
  int rank_;
  int ranks_;
  Buffer control_;
  std::vector<std::int64_t> sizes_;
  bool all_know_ = false;  ///< Of the error in flight.
  bool broken_ = false;
};

}  // namespace spanstep::internal
