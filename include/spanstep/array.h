// Arrays: a parameter of any rank, in the host's own order of axes.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <vector>

#include "spanstep/view.h"

namespace spanstep {

inline constexpr int kMaxRank = 8;

/// Owns nothing. Strides are in elements; with none given, it is dense and row-major.
struct SPANSTEP_API Array {
  using Sides = std::span<const std::int64_t>;

  /// Stands for "none".
  Array() = default;
  Array(void* first, DType type, Sides sides, Sides steps = {});

  template <Element T>
  Array(T* first, std::initializer_list<std::int64_t> sides,
        std::initializer_list<std::int64_t> steps = {})
      : Array(const_cast<std::remove_const_t<T>*>(first), DTypeOf<std::remove_const_t<T>>::value,
              Sides(sides), Sides(steps)) {
    writable = !std::is_const_v<T>;
  }

  void* data = nullptr;
  DType dtype = DType::f32;
  int rank = 0;
  std::array<std::int64_t, kMaxRank> shape = {};
  std::array<std::int64_t, kMaxRank> strides = {};
  bool writable = true;
};

/// How an array is seen as matrices. All other axes are fan-in; negative ones count from the end.
struct Axes {
  std::vector<int> fan_out = {0};
  std::vector<int> stack = {};  ///< Each of their entries is a matrix of its own.
};

}  // namespace spanstep
