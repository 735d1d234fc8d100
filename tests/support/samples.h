// What the stored samples of tests/data were made from. Never change it.
#pragma once

#include <spanstep/optimizer.h>

#include "support/tensor.h"

namespace test {

/// Evenly spread over [-1, 1), and the same on every platform.
inline Values sample_values(std::int64_t count, std::uint32_t seed) {
  Values values(count);
  for (float& value : values) {
    seed = seed * 1664525 + 1013904223;
    value = static_cast<float>(seed >> 16) / 32768 - 1;
  }
  return values;
}

/// Of stochastic_v1.safetensors. The baseline has no FMA, so its bits are the same on every CPU.
struct StochasticRun {
  StochasticRun() {
    using namespace spanstep;
    const GroupId group = optimizer.add_group(AdamW{.lr = 0.01, .bias_correction = false},
                                              {DType::bf16, HalfWeights::stochastic});
    optimizer.add(group, "blocks.0.attention.\xC3\xA9.weight", weights.view, gradient.view);
  }

  void advance(int first, int end) {
    for (int step = first; step < end; ++step) {
      write(gradient.view, sample_values(gradient.view.size(), 2 + step));
      optimizer.step();
    }
  }

  Tensor weights{{48, 80}, sample_values(3840, 1), spanstep::DType::bf16};
  Tensor gradient{{48, 80}};
  spanstep::Optimizer optimizer{{.isa = spanstep::Isa::baseline, .seed = 77}};
};

}  // namespace test
