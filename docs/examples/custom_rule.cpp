// Signum (Bernstein et al.), the sign of the momentum, as a rule of one's own.

#include <spanstep/spanstep.h>

#include <cmath>
#include <cstdio>
#include <vector>

int main() {
  const spanstep::CustomKernel signum(
      "signum", {"momentum"}, [](const spanstep::CustomBlock& block) {
        const std::span<float> momentum = block.state[0];
        for (std::size_t i = 0; i < momentum.size(); ++i) {
          momentum[i] = 0.9F * momentum[i] + 0.1F * block.gradient[i];
          block.direction[i] = momentum[i] == 0 ? 0 : std::copysign(1.0F, momentum[i]);
        }
      });

  std::vector<float> w(1000);
  std::vector<float> dw(1000);
  spanstep::Optimizer optimizer({.max_grad_norm = 1.0});
  const auto group = optimizer.add_group(spanstep::CustomRule{.kernel = signum, .lr = 0.05});
  optimizer.add(group, "w", w, dw);

  // The loss is the squared distance of each weight from the sine of its index.
  const spanstep::LinearSchedule schedule = {.total_steps = 200};
  double loss = 0;
  for (int step = 0; step < 200; ++step) {
    loss = 0;
    for (std::size_t i = 0; i < w.size(); ++i) {
      dw[i] = w[i] - std::sin(static_cast<float>(i));
      loss += dw[i] * dw[i] / 2;
    }
    optimizer.step({.lr_scale = schedule(step)});
  }
  std::printf("loss %.4f\n", loss);
  return loss < 0.1 ? 0 : 1;
}
