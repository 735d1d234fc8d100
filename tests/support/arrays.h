// Float32 arrays whose axes lie in memory in any order.
#pragma once

#include <spanstep/array.h>

#include "support/tensor.h"

namespace test {

struct Block {
  /// `nesting` lists the axes from the outermost in memory to the innermost.
  Block(const Shape& shape, const std::vector<int>& nesting, const Values& values = {})
      : memory(count_of(shape)), array(memory.data(), spanstep::DType::f32, shape) {
    std::int64_t stride = 1;
    for (auto axis = nesting.rbegin(); axis != nesting.rend(); stride *= shape[*axis++])
      array.strides[*axis] = stride;
    set(values);
  }
  Block(const Block&) = delete;

  /// Both in the row-major order of the shape.
  void set(const Values& values) {
    for (std::size_t i = 0; i < values.size(); ++i) memory[offset(i)] = values[i];
  }
  [[nodiscard]] Values values() const {
    Values all(memory.size());
    for (std::size_t i = 0; i < all.size(); ++i) all[i] = memory[offset(i)];
    return all;
  }

  [[nodiscard]] std::int64_t offset(std::size_t index) const {
    std::int64_t result = 0;
    for (int axis = array.rank - 1; axis >= 0; index /= array.shape[axis--]) {
      result += static_cast<std::int64_t>(index % array.shape[axis]) * array.strides[axis];
    }
    return result;
  }

  Values memory;
  spanstep::Array array;
};

}  // namespace test
