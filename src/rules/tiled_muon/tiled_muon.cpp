#include "engine/method.h"

namespace spanstep::internal {

Fields fields_of(TiledMuon& rule) {
  return {{"lr", &rule.lr},
          {"momentum", &rule.momentum, kBelowOne},
          {"eps", &rule.eps},
          {"weight_decay", &rule.weight_decay},
          {"tile_size", &rule.tile_size, at_least(1)},
          {"ns_steps", &rule.ns_steps, kIterationSteps}};
}

Method method_of(const TiledMuon& rule) {
  static constexpr std::array<NsStep, 1> kCubic = {{{1.5, -0.5, 0}}};
  return {.unit = Method::Unit::piece,
          .first = kMomentum,
          .iteration = {
              .tile_size = rule.tile_size,
              .steps = rule.ns_steps,
              .polynomials = kCubic,
              .norm_floor = rule.eps,
              .scale = [](double rows, double columns) { return std::sqrt(rows / columns); }}};
}

kernels::Coefficients coefficients_of(const TiledMuon& rule, const StepContext& context) {
  const double lr = rule.lr * context.lr_scale;
  kernels::Coefficients c = descent(lr, lr * rule.weight_decay);
  c.first = average_with(rule.momentum);
  c.second = average_with(1);  // No Nesterov blend.
  return c;
}

}  // namespace spanstep::internal
