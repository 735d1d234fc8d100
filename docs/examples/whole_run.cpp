// Trains with float16 gradients and a loss scaler, and keeps the whole run in one file. Each call
// of `train` stands for a new process.
#include <spanstep/spanstep.h>

#include <cmath>
#include <cstdio>
#include <filesystem>
#include <string>
#include <vector>

namespace {

std::vector<float> train(const std::filesystem::path& path, int last_step) {
  std::vector<float> w(1000);
  std::vector<spanstep::Float16> dw(1000);
  spanstep::Optimizer optimizer;
  optimizer.add(optimizer.add_group(spanstep::AdamW{.lr = 0.05}), "w", w, dw);
  const spanstep::CosineSchedule schedule = {.warmup_steps = 10, .total_steps = 300};
  spanstep::LossScaler scaler = {.growth_interval = 20};
  int step = 0;

  if (exists(path)) {
    const spanstep::Metadata saved = optimizer.load(path).metadata;
    step = std::stoi(saved.at("step"));
    scaler.scale = std::exp2(std::stoi(saved.at("log2_scale")));
    scaler.good_steps = std::stoi(saved.at("good_steps"));
  }

  while (step < last_step) {
    // The backward pass of the scaled loss, which is the squared distance from a sine wave.
    for (std::size_t i = 0; i < w.size(); ++i) {
      dw[i] = spanstep::to_f16(static_cast<float>(scaler.scale * (w[i] - 3 * std::sin(i))));
    }
    const bool applied =
        optimizer.step({.lr_scale = schedule(step), .grad_scale = 1 / scaler.scale}).applied;
    scaler.update(applied);
    if (applied) ++step;  // After an overflow, try again at the lower scale.
  }

  optimizer.save(path, {.weights = true,
                        .metadata = {{"step", std::to_string(step)},
                                     {"log2_scale", std::to_string(std::ilogb(scaler.scale))},
                                     {"good_steps", std::to_string(scaler.good_steps)}}});
  return w;
}

}  // namespace

int main() {
  const std::filesystem::path path = "whole_run.safetensors";
  remove(path);
  const std::vector<float> unbroken = train(path, 300);
  remove(path);
  train(path, 130);
  const std::vector<float> resumed = train(path, 300);
  remove(path);
  std::printf("w[1] is %g, and should be %g\n", resumed[1], 3 * std::sin(1.0));
  return resumed == unbroken && std::abs(resumed[1] - 3 * std::sin(1.0)) < 0.01 ? 0 : 1;
}
