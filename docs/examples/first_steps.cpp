// Fits y = W x + b, with Muon on the matrix and AdamW on the bias.
#include <spanstep/spanstep.h>

#include <cstdio>
#include <random>
#include <vector>

constexpr int kIn = 16;
constexpr int kOut = 8;
constexpr int kBatch = 64;

struct Layer {
  std::vector<float> w = std::vector<float>(std::size_t{kOut} * kIn);
  std::vector<float> b = std::vector<float>(kOut);
};

/// Adds a batch's gradients to `grad`, and returns its loss. The target is y[i] = x[2 i] + 0.5.
float backward(const Layer& layer, Layer& grad, std::mt19937& random) {
  std::normal_distribution<float> normal;
  std::vector<float> x(kIn);
  float loss = 0;
  for (int sample = 0; sample < kBatch; ++sample) {
    for (float& value : x) value = normal(random);
    for (std::size_t i = 0; i < kOut; ++i) {
      float error = layer.b[i] - (x[2 * i] + 0.5F);
      for (std::size_t j = 0; j < kIn; ++j) error += layer.w[i * kIn + j] * x[j];
      for (std::size_t j = 0; j < kIn; ++j) grad.w[i * kIn + j] += error * x[j] / kBatch;
      grad.b[i] += error / kBatch;
      loss += error * error / (2 * kBatch);
    }
  }
  return loss;
}

int main() {
  Layer layer;
  Layer grad;
  spanstep::Optimizer optimizer({.max_grad_norm = 1.0});
  const auto groups = optimizer.add_groups(spanstep::Muon{.lr = 0.05}, spanstep::AdamW{.lr = 0.02});
  optimizer.add(groups, "fc.weight", spanstep::matrix(layer.w.data(), kOut, kIn),
                spanstep::matrix(grad.w.data(), kOut, kIn));
  optimizer.add(groups, "fc.bias", layer.b, grad.b);

  const spanstep::CosineSchedule schedule = {.warmup_steps = 10, .total_steps = 300};
  std::mt19937 random(1);
  float loss = 0;
  for (int step = 0; step < 300; ++step) {
    optimizer.zero_grad();
    loss = backward(layer, grad, random);
    const spanstep::StepReport report = optimizer.step({.lr_scale = schedule(step)});
    if (!report.applied) std::printf("step %d skipped: a gradient is not finite\n", step);
  }
  std::printf("loss %g\n", loss);
  return loss < 1e-4F ? 0 : 1;
}
