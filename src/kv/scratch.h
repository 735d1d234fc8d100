// Memory that a call needs only while it runs.
#pragma once

#include "exec/threads.h"
#include "kv/shared.h"
#include "simd/strided_rows.h"

namespace spanstep::internal::kv {

/// What a cache keeps from call to call, so that a step of decoding allocates nothing.
struct Scratch {
  Buffer tasks;    ///< For the tasks of one phase.
  Buffer outputs;  ///< For the results of `extend`, until nothing can fail.
};

/// Whether a call may enlarge the cache's scratch, or must leave nothing behind.
enum class Retention { keep, release };

/// A step of decoding, or a short draft, keeps its scratch for the next. A prompt does not.
constexpr Retention retention_for(std::int64_t call_tokens) {
  return call_tokens <= 16 ? Retention::keep : Retention::release;
}

/// At least `bytes` that may hold anything: in the `kept` buffer if it is large enough or may grow,
/// and else in a buffer of its own.
class BorrowedMemory {
 public:
  BorrowedMemory(Buffer& kept, std::int64_t bytes, Retention retention) {
    const bool fits = bytes <= std::ssize(kept.span());
    if (!fits && retention == Retention::keep) kept = tight_buffer(bytes, {"scratch"});
    if (!fits && retention == Retention::release)
      own_ = Buffer(bytes, {"scratch"}, Buffer::Fill::none);
    data_ = (own_.span().empty() ? kept : own_).span().data();
  }

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  Buffer own_;
  std::byte* data_;
};

/// With padded rows, and `kPad` floats after the last.
inline kernels::FloatMatrix take_matrix(Arena& arena, std::int64_t rows, std::int64_t columns) {
  const std::int64_t stride = kernels::padded(columns);
  return {arena.take<float>(rows * stride + kernels::kPad), rows, columns, stride};
}

/// Tasks that each need a workspace, which `make(arena)` lays out. There is one for each task that
/// can run at once.
template <class Make>
class Tasks {
 public:
  Tasks(const Threads& threads, std::int64_t count, Make make)
      : threads_(threads), count_(count), make_(make) {
    Arena counter;
    make_(counter);
    workspace_bytes_ = counter.bytes();
  }

  [[nodiscard]] std::int64_t bytes() const {
    return workspace_bytes_ * std::min<std::int64_t>(count_, threads_.workers());
  }

  /// Calls `body(task, workspace)` for each task. `memory` has `bytes()` bytes.
  template <class Body>
  void run(std::byte* memory, std::int64_t cost, Body body) const {
    run(count_, memory, cost, body);
  }
  /// The same for fewer tasks.
  template <class Body>
  void run(std::int64_t count, std::byte* memory, std::int64_t cost, Body body) const {
    threads_.run(count, cost, [&](std::int64_t task, int worker) {
      Arena arena(memory + (count_ < threads_.workers() ? task : worker) * workspace_bytes_);
      body(task, make_(arena));
    });
  }

 private:
  const Threads& threads_;
  std::int64_t count_;
  Make make_;
  std::int64_t workspace_bytes_;
};

}  // namespace spanstep::internal::kv
