#include "harness.h"

namespace micro {
namespace {

using namespace spanstep;

constexpr std::int64_t kHeads = 8;
constexpr std::int64_t kHeadDim = 128;

struct Filled {
  Filled(const Setup& setup, std::int64_t bits, std::int64_t tokens)
      : array(kHeads * tokens * kHeadDim),
        view(stack(array.floats(), kHeads, tokens, kHeadDim)),
        cache({kHeads, kHeadDim, bits, bits, 128, 1, setup.threads, setup.isa}) {
    cache.append(view, view);
  }

  /// Keys and values, each `bytes` long.
  [[nodiscard]] Work work(double bytes) const {
    const auto values = static_cast<double>(2 * view.size());
    return {values, values * bytes};
  }

  Array array;
  View view;
  KvCache cache;
};

}  // namespace

void add_kv_cache() {
  for (const std::int64_t at_once : {1, 2048}) {
    for (const std::string kind : {"append", "append_with_feedback", "observe_and_append"}) {
      add("kv/" + kind + "/" + std::to_string(at_once) + "_at_once", false,
          [=](benchmark::State& state, const Setup& setup) {
            Filled f(setup, 4, 2048);
            Array numbers(4 * f.view.size());
            const View queries = stack(numbers.floats(), 4 * kHeads, 2048, kHeadDim);
            const bool observes = kind == "observe_and_append";
            measure(state, setup, f.work(4), [&] {
              f.cache.truncate(0);
              if (kind == "append_with_feedback") f.cache.observe(queries.slice(1, 0, 8));
              for (std::int64_t first = 0; first < 2048; first += at_once) {
                if (observes) f.cache.observe(queries.slice(1, first, at_once));
                f.cache.append(f.view.slice(1, first, at_once), f.view.slice(1, first, at_once));
              }
            });
          });
    }
  }
  add("kv/prefill", false, [](benchmark::State& state, const Setup& setup) {
    Filled f(setup, 4, 4096);
    Array out(4 * kHeads * 256 * kHeadDim);
    const double values = f.work(0).values;
    measure(state, setup, {values, 256 * 8 * values, Limit::multiplying}, [&] {
      f.cache.attend(stack(f.array.floats(), 4 * kHeads, 256, kHeadDim), 0.1,
                     stack(out.floats(), 4 * kHeads, 256, kHeadDim));
    });
  });
  add("kv/read", false, [](benchmark::State& state, const Setup& setup) {
    Filled f(setup, 4, 2048);
    Array values(f.view.size());
    measure(state, setup, f.work(4),
            [&] { f.cache.read(0, f.view, stack(values.floats(), kHeads, 2048, kHeadDim)); });
  });
  for (const std::int64_t bits : {2, 3, 4, 8}) {
    add("kv/attend/" + std::to_string(bits) + "_bits", bits == 4,
        [=](benchmark::State& state, const Setup& setup) {
          Filled f(setup, bits, 16384);
          Array out(4 * kHeads * kHeadDim);
          const double values = f.work(0).values;
          measure(state, setup, {values, 8 * values, Limit::multiplying}, [&] {
            f.cache.attend(f.array.matrix(4 * kHeads, kHeadDim), 0.1,
                           out.matrix(4 * kHeads, kHeadDim));
          });
        });
  }
}

}  // namespace micro
