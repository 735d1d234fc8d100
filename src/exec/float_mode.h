#pragma once

#include <cstdint>

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

namespace spanstep::internal {

/// For its lifetime: round to nearest, no traps, and subnormals flushed to zero. Moments decay into
/// the subnormal range, where some CPUs are a hundred times slower, and a fixed mode makes results
/// independent of the thread that computes them.
class FloatMode {
 public:
  enum Subnormals { flush, keep };

  explicit FloatMode(Subnormals subnormals = flush) : saved_(read()) {
    write(subnormals == flush ? kDefault | kFlush : kDefault);
  }
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;
  ~FloatMode() { write(saved_); }

 private:
#if defined(__SSE2__)
  static constexpr std::uint64_t kDefault = 0x1F80;  // MXCSR: all exceptions masked
  static constexpr std::uint64_t kFlush = 0x8040;    // FTZ and DAZ
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kDefault = 0;
  static constexpr std::uint64_t kFlush = 1U << 24;  // FPCR.FZ
  static std::uint64_t read() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
  static constexpr std::uint64_t kDefault = 0;
  static constexpr std::uint64_t kFlush = 0;
  static std::uint64_t read() { return 0; }
  static void write(std::uint64_t /*mode*/) {}
#endif

  std::uint64_t saved_;
};

}  // namespace spanstep::internal
