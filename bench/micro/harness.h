// What the microbenchmarks share: registration, data, and reports against the machine's limits.
#pragma once

#include <benchmark/benchmark.h>
#include <spanstep/spanstep.h>

#include <functional>
#include <string>
#include <vector>

namespace micro {

struct Setup {
  int threads = 1;
  spanstep::Isa isa = spanstep::Isa::baseline;
};

enum class Limit { none, streaming, reading, multiplying };

struct Work {
  double values = 0;
  double amount = 0;  ///< FLOPs if the limit is `multiplying`, else bytes.
  Limit limit = Limit::none;
  double bytes_read = 0;  ///< Of the bytes of `streaming` work.
};

/// Registers NAME/ISA/threads:N for one thread and for all, on the best instruction set and, if
/// asked, on the others.
void add(const std::string& name, bool every_isa,
         const std::function<void(benchmark::State&, const Setup&)>& body);

double seconds_of(const std::function<void()>& action);

/// Times `action`. The counters give its median run, and its best over the limit's best.
void measure(benchmark::State& state, const Setup& setup, const Work& work,
             const std::function<void()>& action);

/// Gaussian values of a type, on a cache line as a framework's tensors are.
class Array {
 public:
  explicit Array(std::int64_t count, spanstep::DType dtype = spanstep::DType::f32);

  [[nodiscard]] spanstep::View matrix(std::int64_t rows, std::int64_t columns);
  [[nodiscard]] float* floats() { return reinterpret_cast<float*>(lines_.data()); }

 private:
  struct alignas(64) Line {
    std::array<std::byte, 64> bytes;
  };

  spanstep::DType dtype_;
  std::vector<Line> lines_;
};

/// Whether there is an argument that is not Google Benchmark's.
bool asks_for_sizing(std::span<char*> arguments);
void size_job(std::span<char*> arguments);

void add_limits();
void add_optimizers();
void add_registry();
void add_quantizer();
void add_kv_cache();

}  // namespace micro
