#include "harness.h"

#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>
#include <set>

#include "base/memory.h"
#include "common/flags.h"
#include "probes.h"

namespace micro {
namespace {

using spanstep::DType;

constexpr const char* kColumns = R"(
Time, CPU         The mean time of a run, on the clock and of the calling thread.
ns/value          The median run, for one weight or quantized value.
GB/s, GFLOP/s     Its rate: the bytes that it must move, or the least operations that it needs.
percent_of_limit  The best rate over that of a plain loop, which only moves memory or multiplies.
For the time and memory of your own job: bench/run micro --shape 4096x1024 --rule muon
)";

/// The rate of one run of a probe. Its arrays are far larger than any cache, and on huge pages
/// where there are any. Runs take turns with and without prefetching.
double probe(Limit limit, const Setup& setup) {
  constexpr std::int64_t kChunk = 1 << 17;
  constexpr std::int64_t kChunks = 1 << 8;
  constexpr std::int64_t kPitch = kChunk * kChunks + 272;
  static const spanstep::internal::Buffer buffer(16 * kPitch, {"probes"});
  static std::map<Limit, std::int64_t> runs;
  const std::int64_t ahead = runs[limit]++ % 2 * 256;
  const auto& loops = spanstep::internal::kernels::probes(
      limit == Limit::multiplying ? setup.isa : spanstep::available_isas().back());
  double amount = 0;
  const double seconds = seconds_of([&] {
#pragma omp parallel for schedule(dynamic) num_threads(setup.threads) reduction(+ : amount)
    for (std::int64_t chunk = 0; chunk < kChunks; ++chunk) {
      float sink = 0.5F;
      float* start = reinterpret_cast<float*>(buffer.span().data()) + chunk * kChunk;
      if (limit == Limit::multiplying) {
        amount += loops.multiply(20000, &sink);
      } else if (limit == Limit::reading) {
        sink = loops.read(start, kPitch, kChunk, ahead);
        amount += 16 * kChunk;
      } else {
        loops.stream(start, kPitch, kChunk, ahead);
        amount += 28 * kChunk;
      }
      benchmark::DoNotOptimize(sink);
    }
  });
  return amount / seconds;
}

/// Runs the probes once more, and gives the least time in which their best rates allow the work.
double least_seconds(const Work& work, const Setup& setup, std::array<double, 2>& best_rates) {
  best_rates[0] = std::max(best_rates[0], probe(work.limit, setup));
  if (work.limit != Limit::streaming) return work.amount / best_rates[0];
  // Where writes are nearly free, the reads alone are the tighter bound.
  best_rates[1] = std::max(best_rates[1], probe(Limit::reading, setup));
  return std::max(work.amount / best_rates[0], work.bytes_read / best_rates[1]);
}

const char* unit_of(Limit limit) { return limit == Limit::multiplying ? "GFLOP/s" : "GB/s"; }

}  // namespace

double seconds_of(const std::function<void()>& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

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
  std::vector<double> times = {seconds_of(action)};
  double bound = 0;
  double since_probe = 1;
  std::array<double, 2> rates = {};
  while (state.KeepRunning()) {
    // Probes and work take turns, so that both see the same neighbors on a shared machine.
    if (work.limit != Limit::none && since_probe > 0.03) {
      state.PauseTiming();
      bound = least_seconds(work, setup, rates);
      since_probe = 0;
      state.ResumeTiming();
    }
    since_probe += times.emplace_back(seconds_of(action));
  }
  std::ranges::sort(times);
  const double median = times[(times.size() - 1) / 2];
  state.counters["ns/value"] = 1e9 * median / work.values;
  state.counters[unit_of(work.limit)] = 1e-9 * work.amount / median;
  if (work.limit == Limit::none) return;
  state.counters["percent_of_limit"] = 100 * bound / times.front();
}

void add_limits() {
  for (const auto& [name, limit] :
       {std::pair{"streaming", Limit::streaming}, std::pair{"reading", Limit::reading},
        std::pair{"fma", Limit::multiplying}}) {
    add(std::string("limit/") + name, limit == Limit::multiplying,
        [kind = limit](benchmark::State& state, const Setup& setup) {
          double best = 0;
          while (state.KeepRunning()) best = std::max(best, probe(kind, setup));
          state.counters[unit_of(kind)] = 1e-9 * best;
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
  if (micro::asks_for_sizing({argv + 1, argv + argc}))
    return bench::run_program(argc, argv, micro::size_job);
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  micro::add_limits();
  micro::add_optimizers();
  micro::add_registry();
  micro::add_quantizer();
  micro::add_kv_cache();
  if (benchmark::RunSpecifiedBenchmarks() == 0) return 1;
  std::fputs(micro::kColumns, stderr);  // Standard output may be JSON.
  return 0;
}
