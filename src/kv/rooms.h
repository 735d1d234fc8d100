#pragma once

#include "base/memory.h"
#include "exec/threads.h"

namespace spanstep::internal::kv {

/// Scratch for the tasks of a phase that can run at once. `make(arena)` lays out one task's room.
template <class Make>
class Rooms {
 public:
  Rooms(const Threads& threads, std::int64_t tasks, Make make)
      : threads_(threads), tasks_(tasks), make_(make) {
    Arena counter;
    make_(counter);
    room_bytes_ = counter.bytes();
  }

  [[nodiscard]] std::int64_t bytes() const {
    return room_bytes_ * std::min<std::int64_t>(tasks_, threads_.workers());
  }

  /// Calls `body(task, room)` for each task. `memory` has `bytes()` bytes.
  template <class Body>
  void run(std::byte* memory, std::int64_t cost, Body body) const {
    threads_.run(tasks_, cost, [&](std::int64_t task, int worker) {
      Arena arena(memory + (tasks_ < threads_.workers() ? task : worker) * room_bytes_);
      body(task, make_(arena));
    });
  }

 private:
  const Threads& threads_;
  std::int64_t tasks_;
  Make make_;
  std::int64_t room_bytes_;
};

}  // namespace spanstep::internal::kv
