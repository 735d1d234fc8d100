#pragma once

#include <spanstep/lut.h>

#include "support/tensor.h"

namespace test {

struct Quantized {
  Quantized(const spanstep::LutOptions& options, const spanstep::ConstView& values)
      : lut(options),
        shape(values.shape.begin(), values.shape.begin() + values.rank),
        codes(lut.layout(values).code_count()),
        codebooks(lut.layout(values).level_count()) {
    lut.quantize(values, codes, codebooks);
  }

  Values decoded() {
    const Tensor out(shape);
    lut.dequantize(codes, codebooks, out.view);
    return out.values();
  }

  bool operator==(const Quantized& other) const {
    return codes == other.codes && same_bits(codebooks, other.codebooks);
  }

  spanstep::Lut lut;
  Shape shape;
  std::vector<std::uint8_t> codes;
  Values codebooks;
};

}  // namespace test
