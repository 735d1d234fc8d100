// The two ways to run the phases of one piece. `stream` is for phases that touch the parameter.
#pragma once

#include "engine/phase.h"

namespace spanstep::internal {

/// Fetches the operands of a small piece into the cache, a few lines at a time. Its short lines are
/// more streams than the CPU follows by itself.
class Lookahead {
 public:
  Lookahead(const BoundParam& param, std::int64_t piece) {
    if (piece >= param.tasks.boxes.count() || volume(param.tasks.boxes.tile()) > kBoxValues / 4)
      return;
    const Box box = param.tasks.boxes.box(piece);
    const Extents size = param.oriented(box.size);
    lines_ = size[1];
    batch_ = divide_up(lines_, kPhases);
    Stream* stream = streams_.data();
    for (const Grid* grid : {&param.gradient, &param.state[0], &param.weights}) {
      const std::int64_t bytes = size_of(grid->dtype);
      *stream++ = {grid->address(param.oriented(box.first)), grid->strides[1] * bytes,
                   grid->strides[2] == 1 ? size[2] * bytes : 0};
    }
  }

  void fetch_some() {
    for (std::int64_t line = 0; line < batch_ && lines_ > 0; ++line, --lines_) {
      for (auto& [start, pitch, bytes] : streams_) {
        // A first, partial cache line ends the piece before, and has come with it.
        for (std::int64_t i = 0; i < bytes; i += kCacheLine)
          __builtin_prefetch(start + i + kCacheLine - 1, 0, 2);
        start += pitch;
      }
    }
  }

 private:
  static constexpr std::int64_t kPhases = 11;  // About as many as the usual five steps have.

  struct Stream {
    const std::byte* start;
    std::int64_t pitch;
    std::int64_t bytes;
  };

  std::array<Stream, 3> streams_ = {};
  std::int64_t lines_ = 0;
  std::int64_t batch_ = 0;
};

/// As plain loops within one task, which fetch the next piece between them.
struct OnOneWorker {
  BlockLoader& loader;
  Lookahead& next;

  [[nodiscard]] static std::int64_t workers() { return 1; }
  [[nodiscard]] Isa isa() const { return loader.isa(); }

  template <class Body>
  void run(std::int64_t count, std::int64_t /*cost*/, Body body) const {
    next.fetch_some();
    for (std::int64_t task = 0; task < count; ++task) body(task);
  }

  template <class Body>
  void stream(std::int64_t count, std::int64_t cost, Body body) const {
    run(count, cost, [&](std::int64_t task) { body(task, loader); });
  }
};

struct OnAllThreads {
  /// A piece's phases follow each other while the threads are awake, so smaller ones pay.
  static constexpr std::int64_t kHaste = 4;

  const StepContext& context;

  [[nodiscard]] std::int64_t workers() const { return context.threads.workers(); }
  [[nodiscard]] Isa isa() const { return context.settings.isa; }

  template <class Body>
  void run(std::int64_t count, std::int64_t cost, Body body) const {
    context.threads.run(count, kHaste * cost, [&](std::int64_t task, int) { body(task); });
  }

  template <class Body>
  void stream(std::int64_t count, std::int64_t cost, Body body) const {
    context.threads.run(count, kHaste * cost, [&](std::int64_t task, int worker) {
      BlockLoader loader(context.settings, context.scratch.workers, worker);
      body(task, loader);
    });
  }
};

}  // namespace spanstep::internal
