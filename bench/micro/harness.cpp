#include "harness.h"

#include <omp.h>

#include <chrono>
#include <cstring>
#include <map>
#include <random>
#include <set>

#include "probes.h"
#include "runtime/memory.h"

namespace micro {
namespace {

using spanstep::DType;

double seconds_of(const std::function<void()>& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

/// The best rate of a probe over several runs, with and without prefetching. The arrays are far
/// larger than any cache, and on huge pages where there are any.
double probe(Limit limit, const Setup& setup) {
  constexpr std::int64_t kChunk = 1 << 15;
  constexpr std::int64_t kChunks = 1 << 10;
  constexpr std::int64_t kPitch = kChunk * kChunks + 272;
  const auto& vector = spanstep::kernels::probes(
      limit == Limit::multiplying ? setup.isa : spanstep::available_isas().back());
  const spanstep::Buffer buffer(limit == Limit::multiplying ? 4 : 16 * kPitch, {"probes"});
  auto* a = reinterpret_cast<float*>(buffer.span().data());
  double best = 0;
  for (int run = 0; run < 18; ++run) {
    const std::int64_t ahead = run % 3 * 256;
    double amount = 0;
    const double seconds = seconds_of([&] {
#pragma omp parallel for schedule(dynamic) num_threads(setup.threads) reduction(+ : amount)
      for (std::int64_t chunk = 0; chunk < kChunks; ++chunk) {
        float sink = 0.5F;
        const std::int64_t at = chunk * kChunk;
        if (limit == Limit::multiplying) {
          amount += vector.multiply(10000, &sink);
        } else if (limit == Limit::reading) {
          sink = vector.read(a + 4 * at, 4 * kChunk, ahead);
          amount += 16 * kChunk;
        } else {
          vector.stream(a + at, a + kPitch + at, a + 2 * kPitch + at, a + 3 * kPitch + at, kChunk,
                        ahead);
          amount += 28 * kChunk;
        }
        benchmark::DoNotOptimize(sink);
      }
    });
    best = std::max(best, amount / seconds);
  }
  return best;
}

double rate_limit(Limit limit, const Setup& setup) {
  static std::map<std::tuple<Limit, int, spanstep::Isa>, double> known;
  const spanstep::Isa isa = limit == Limit::multiplying ? setup.isa : spanstep::Isa::automatic;
  double& rate = known[{limit, setup.threads, isa}];
  if (rate == 0) rate = probe(limit, setup);
  return rate;
}

const char* unit_of(Limit limit) { return limit == Limit::multiplying ? "GFLOP/s" : "GB/s"; }

}  // namespace

void add(const std::string& name, bool every_isa,
         const std::function<void(benchmark::State&, const Setup&)>& body) {
  for (const spanstep::Isa isa : spanstep::available_isas()) {
    if (!every_isa && isa != spanstep::available_isas().back()) continue;
    for (const int threads : std::set{1, omp_get_max_threads()}) {
      const std::string label = name + '/' + name_of(isa) + "/threads:" + std::to_string(threads);
      benchmark::RegisterBenchmark(label.c_str(), body, Setup{threads, isa})
          ->Unit(benchmark::kMillisecond)
          ->UseRealTime();
    }
  }
}

void measure(benchmark::State& state, const Setup& setup, const Work& work,
             const std::function<void()>& action) {
  double best = seconds_of(action);
  while (state.KeepRunning()) best = std::min(best, seconds_of(action));
  state.counters["ns/value"] = 1e9 * best / work.values;
  state.counters[unit_of(work.limit)] = 1e-9 * work.amount / best;
  if (work.limit == Limit::none) return;
  state.counters["percent_of_limit"] = 100 * work.amount / best / rate_limit(work.limit, setup);
}

void add_limits() {
  for (const auto& [name, limit] :
       {std::pair{"streaming", Limit::streaming}, std::pair{"reading", Limit::reading},
        std::pair{"fma", Limit::multiplying}}) {
    add(std::string("limit/") + name, limit == Limit::multiplying,
        [kind = limit](benchmark::State& state, const Setup& setup) {
          state.counters[unit_of(kind)] = 1e-9 * rate_limit(kind, setup);
          while (state.KeepRunningBatch(state.max_iterations)) continue;
        });
  }
}

Array::Array(std::int64_t count, DType dtype)
    : dtype_(dtype), lines_(count * size_of(dtype) / 64 + 1) {
  // A prime period keeps rows apart, and spares most calls of the generator.
  constexpr std::int64_t kPeriod = 1000003;
  static std::mt19937 random(1);
  std::normal_distribution<float> normal(0, 0.02F);
  auto* bytes = reinterpret_cast<std::byte*>(lines_.data());
  const std::int64_t size = size_of(dtype);
  for (std::int64_t i = 0; i < std::min(count, kPeriod); ++i) {
    const float value = normal(random);
    const std::uint16_t half =
        dtype == DType::f16 ? spanstep::to_f16(value).bits : spanstep::to_bf16(value).bits;
    std::memcpy(bytes + i * size, dtype == DType::f32 ? static_cast<const void*>(&value) : &half,
                size);
  }
  for (std::int64_t i = kPeriod; i < count; i += kPeriod) {
    std::memcpy(bytes + i * size, bytes, std::min(kPeriod, count - i) * size);
  }
}

spanstep::View Array::matrix(std::int64_t rows, std::int64_t columns) {
  return {lines_.data(), dtype_, 2, {rows, columns}, {columns, 1}};
}

}  // namespace micro

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  micro::add_limits();
  micro::add_optimizers();
  micro::add_quantizer();
  return benchmark::RunSpecifiedBenchmarks() > 0 ? 0 : 1;
}
