#pragma once

#include <cstdint>

#if defined(__SSE2__)
#include <xmmintrin.h>
#endif

namespace spanstep::internal {

/// Sets this thread's floating-point control register, and restores it at the end of the scope.
class ScopedMode {
 public:
  explicit ScopedMode(std::uint64_t mode) : saved_(read()) { write(mode); }
  ScopedMode(const ScopedMode&) = delete;
  ScopedMode& operator=(const ScopedMode&) = delete;
  ~ScopedMode() { write(saved_); }

  [[nodiscard]] std::uint64_t saved() const { return saved_; }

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
#elif defined(__arm__) && defined(__ARM_FP)
  static constexpr std::uint64_t kDefault = 0;
  static constexpr std::uint64_t kFlush = 1U << 24;  // FPSCR.FZ
  static std::uint64_t read() {
    std::uint32_t mode = 0;
    asm volatile("vmrs %0, fpscr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) {
    asm volatile("vmsr fpscr, %0" : : "r"(static_cast<std::uint32_t>(mode)) : "memory");
  }
#else
  static constexpr std::uint64_t kDefault = 0;
  static constexpr std::uint64_t kFlush = 0;
  static std::uint64_t read() { return 0; }
  static void write(std::uint64_t /*mode*/) {}
#endif

 private:
  std::uint64_t saved_;
};

/// For its lifetime: round to nearest, no traps, and subnormals flushed to zero. Moments decay into
/// the subnormal range, where some CPUs are a hundred times slower, and a fixed mode makes results
/// independent of the thread that computes them. Whatever looks at a caller's numbers needs one, as
/// the caller may trap on a NaN.
class FloatMode {
 public:
  enum Subnormals { flush, keep };

  explicit FloatMode(Subnormals subnormals = flush)
      : mode_(ScopedMode::kDefault | (subnormals == flush ? ScopedMode::kFlush : 0)) {
    if (outermost_ == nullptr) outermost_ = &mode_;
  }
  ~FloatMode() {
    if (outermost_ == &mode_) outermost_ = nullptr;
  }

  /// The mode in which this thread entered the library.
  static std::uint64_t of_caller() {
    return outermost_ == nullptr ? ScopedMode::read() : outermost_->saved();
  }

 private:
  static inline thread_local const ScopedMode* outermost_ = nullptr;
  ScopedMode mode_;
};

}  // namespace spanstep::internal
