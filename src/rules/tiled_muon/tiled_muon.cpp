#include <cmath>

#include "engine/typed_rule.h"
#include "rules/muon/matrix_rule.h"

namespace spanstep::internal {

template <>
class Definition<TiledMuon> final : public TypedRule<TiledMuon, MatrixRule> {
 public:
  constexpr Definition() : TypedRule("tiled_muon") {}

  Fields fields(TiledMuon& rule) const override {
    return {{"lr", &rule.lr},
            {"momentum", &rule.momentum, kBelowOne},
            {"eps", &rule.eps},
            {"weight_decay", &rule.weight_decay},
            {"tile_size", &rule.tile_size, at_least(1)},
            {"ns_steps", &rule.ns_steps, kIterationSteps}};
  }

  StateSpecs state(const TiledMuon& /*rule*/, int /*rank*/) const override {
    return {StateSpec{"momentum_buffer"}};
  }

  Orthogonalization method(const Rule& options) const override {
    static constexpr std::array<NsStep, 1> kCubic = {{{1.5, -0.5, 0}}};
    const auto& rule = options_of(options);
    return {.tile_size = rule.tile_size,
            .iteration = {.steps = rule.ns_steps, .polynomials = kCubic, .may_stay_small = false},
            .norm_floor = rule.eps,
            .scale = [](double rows, double columns) { return std::sqrt(rows / columns); }};
  }

  void set_scalars(const TiledMuon& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const double lr = rule.lr * step.lr_scale;
    scalars.set(kernels::Descent::by(lr, lr * rule.weight_decay),
                kernels::MuonScalars{.momentum = kernels::Average::with(rule.momentum),
                                     .blend = kernels::Average::with(1)});
  }
};

template const RuleDefinition& definition_for<TiledMuon>();

}  // namespace spanstep::internal
