#include <cmath>

#include "rules/list.h"
#include "rules/muon/matrix_rule.h"

namespace spanstep::internal {
namespace {

class TiledMuonDefinition final : public MatrixRule {
  const char* name(const Rule& /*options*/) const override { return "tiled_muon"; }

  Fields fields(Rule& options) const override {
    auto& rule = std::get<TiledMuon>(options);
    return {{"lr", &rule.lr},
            {"momentum", &rule.momentum, kBelowOne},
            {"eps", &rule.eps},
            {"weight_decay", &rule.weight_decay},
            {"tile_size", &rule.tile_size, at_least(1)},
            {"ns_steps", &rule.ns_steps, kIterationSteps}};
  }

  StateSpecs state(const Rule& /*options*/, int /*rank*/) const override {
    return {StateSpec{"momentum_buffer"}};
  }

  Orthogonalization method(const Rule& options) const override {
    static constexpr std::array<NsStep, 1> kCubic = {{{1.5, -0.5, 0}}};
    const auto& rule = std::get<TiledMuon>(options);
    return {.tile_size = rule.tile_size,
            .iteration = {.steps = rule.ns_steps, .polynomials = kCubic, .may_stay_small = false},
            .norm_floor = rule.eps,
            .scale = [](double rows, double columns) { return std::sqrt(rows / columns); }};
  }

  void set_scalars(const Rule& options, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const auto& rule = std::get<TiledMuon>(options);
    const double lr = rule.lr * step.lr_scale;
    scalars.set(kernels::Descent::by(lr, lr * rule.weight_decay),
                kernels::MuonScalars{.momentum = kernels::Average::with(rule.momentum),
                                     .blend = kernels::Average::with(1)});
  }
};

}  // namespace

const RuleDefinition& definition_of(const TiledMuon& /*options*/) {
  static constexpr TiledMuonDefinition kDefinition;
  return kDefinition;
}

}  // namespace spanstep::internal
