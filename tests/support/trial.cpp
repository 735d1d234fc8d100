#include "support/trial.h"

#include <cmath>
#include <set>
#include <stdexcept>

#include "engine/definition.h"

namespace test {

using namespace spanstep;

CustomKernel mean_size_kernel() {
  return {"mean_size", {"exp_avg", "mean_size"}, [](const CustomBlock& block) {
            const std::span<float> m = block.state[0];
            const std::span<float> size = block.state[1];
            for (std::size_t i = 0; i < block.gradient.size(); ++i) {
              m[i] = 0.8F * m[i] + 0.2F * block.gradient[i] * (1 + block.weights[i]);
              size[i] += (std::abs(block.gradient[i]) - size[i]) / static_cast<float>(block.step);
              block.direction[i] = m[i] / (size[i] + 1e-3F);
            }
          }};
}

std::vector<NamedRule> all_rules() {
  return {
      {"adamw", AdamW{.lr = 0.01, .weight_decay = 0.1}},
      {"adam with L2", AdamW{.lr = 0.01, .weight_decay = 0.1, .decay_mode = DecayMode::coupled}},
      {"muon", Muon{}},
      {"iterated muon", Muon{.method = MuonMethod::newton_schulz}},
      {"iterated muon by heads", Muon{.ns_steps = 5, .head_splits = 2}},
      {"muon in bf16", Muon{.ns_steps = 2, .arithmetic = Arithmetic::bf16}},
      {"cubic muon",
       Muon{.coefficients = NsPreset::cubic5, .normalization = NsNormalization::schatten4}},
      {"normuon", Muon{.ns_steps = 5,
                       .head_splits = 2,
                       .nesterov = false,
                       .scale = MuonScale::match_rms,
                       .row_norm_beta = 0.9}},
      {"polar express",
       Muon{.scale = MuonScale::spectral, .coefficients = NsPreset::polar_express}},
      {"cautious muon",
       Muon{.ns_steps = 7,
            .coefficients =
                std::vector<NsStep>{{3, -3.2, 1.2}, {1.5, -0.5, 0}, {1.875, -1.25, 0.375}},
            .cautious_decay = true}},
      {"direct muon in i16", Muon{.arithmetic = Arithmetic::i16}},
      {"direct normuon with one pole",
       Muon{.head_splits = 2, .arithmetic = Arithmetic::f32, .row_norm_beta = 0.9, .poles = 1}},
      {"critical_momenta", CriticalMomenta{.lr = 0.01, .weight_decay = 0.1, .buffer_capacity = 2}},
      {"tiled_muon", TiledMuon{.lr = 0.01, .weight_decay = 0.1}},
      {"tiled_muon with large tiles", TiledMuon{.lr = 0.01, .tile_size = 150}},
      {"rmnp", Rmnp{.lr = 0.02, .weight_decay = 0.1}},
      {"row_blend_adamw",
       RowBlendAdamW{
           .lr = 0.01, .weight_decay = 0.1, .row_blend = 0.8, .row_blend_warmup_steps = 2}},
      {"adam_cm", AdamCM{.lr = 1e-3, .weight_decay = 0.1, .buffer_capacity = 2}},
      {"adam_cm in bf16", AdamCM{.lr = 1e-3, .buffer_capacity = 2, .arithmetic = Arithmetic::bf16}},
      {"sgd", Sgd{.lr = 0.3, .weight_decay = 0.1}},
      {"sgd with momentum", Sgd{.lr = 0.1, .momentum = 0.8, .dampening = 0.3}},
      {"nesterov sgd", Sgd{.lr = 0.1, .momentum = 0.9, .weight_decay = 0.1, .nesterov = true}},
      {"adafactor", Adafactor{.lr = 0.1, .weight_decay = 0.1}},
      {"averaged nesterov amsgrad",
       AdamW{.lr = 0.01, .beta2 = 0.6, .amsgrad = true, .nesterov = true, .average_decay = 0.7}},
      {"centered rmsprop",
       RmsProp{.alpha = 0.9, .eps = 1e-4, .weight_decay = 0.1, .momentum = 0.5, .centered = true}},
      {"rmsprop with eps in the root", RmsProp{.eps = 1e-4, .eps_in_sqrt = true}},
      {"adagrad",
       Adagrad{.lr = 0.1, .lr_decay = 0.1, .weight_decay = 0.1, .initial_accumulator_value = 0.01}},
      {"lion", Lion{.lr = 0.01, .weight_decay = 0.1}},
      {"ademamix", AdEMAMix{.lr = 0.01, .weight_decay = 0.1, .beta3 = 0.95, .warmup_steps = 3}},
      {"schedule_free_adamw",
       ScheduleFreeAdamW{.lr = 0.02, .weight_decay = 0.1, .warmup_steps = 2}},
      {"custom", CustomRule{mean_size_kernel(), 0.01, 0.1}},
  };
}

bool takes_flat(const Rule& rule) {
  return internal::definition_of(rule).needs(rule).whole !=
         internal::RuleNeeds::Whole::part_of_matrix;
}

bool shows_tiny_decay(const Rule& rule) {
  if (const auto* adam = std::get_if<AdamW>(&rule)) return adam->decay_mode != DecayMode::coupled;
  const std::set<std::string_view> others = {"sgd", "rmsprop", "adagrad", "schedule_free_adamw",
                                             "lion"};
  return !others.contains(name_of(rule));
}

std::vector<Shape> shapes_for(const Rule& rule) {
  std::vector<Shape> shapes = {{2, 1}, {10, 7}, {34, 34}, {5, 18, 37}, {300, 130}};
  if (!std::holds_alternative<Muon>(rule) && !std::holds_alternative<TiledMuon>(rule)) {
    shapes.push_back({2, 2, 20001});
  }
  if (takes_flat(rule)) shapes.insert(shapes.begin(), {70001});
  return shapes;
}

Values Trial::start() const {
  const Values values = gaussian(count_of(shape), 1, 0.05F);
  return is_coarse || size_of(weight_type) == 2 ? coarse(values) : values;
}

Values Trial::gradient(int step) const {
  constexpr std::array kSpreads = {0.02F, 0.1F, 0.005F, 0.05F, 0.01F};
  const Values values = gaussian(count_of(shape), 100 + step, kSpreads[step % kSpreads.size()]);
  return is_coarse || size_of(gradient_type) == 2 ? coarse(values) : values;
}

Values Trial::run() const {
  Rig rig(*this);
  rig.advance(0, steps);
  if (!rig.weights.fences_intact() || !rig.gradient.fences_intact()) {
    throw std::logic_error("a byte beside the elements has changed");
  }
  return rig.weights.values();
}

Rig::Rig(const Trial& setup)
    : trial(setup),
      weights(trial.shape, trial.start(), trial.weight_type, trial.weight_layout),
      gradient(trial.shape, {}, trial.gradient_type, trial.gradient_layout),
      optimizer(trial.options),
      group(optimizer.add_group(trial.rule, trial.precision)),
      param(optimizer.add(group, "w", weights.view, gradient.view)) {}

StepReport Rig::step(const Values& values, const StepOptions& options) {
  write(gradient.view, values);
  return optimizer.step(options);
}

void Rig::advance(int first, int end) {
  for (int number = first; number < end; ++number) {
    const Values values = trial.gradient(number);
    if (!step(values).applied) throw std::logic_error("a step was skipped");
    if (!same_bits(gradient.values(), values)) throw std::logic_error("the gradient has changed");
  }
}

Values Rig::snapshot() const {
  Values all = weights.values();
  const Values state = state_of(optimizer);
  all.insert(all.end(), state.begin(), state.end());
  return all;
}

Values state_of(const Optimizer& optimizer) {
  Values all;
  for (const ParamId id : optimizer.params()) {
    for (const StateTensor& tensor : optimizer.state(id).tensors()) {
      const Values values = read(tensor.view);
      all.insert(all.end(), values.begin(), values.end());
    }
    all.push_back(static_cast<float>(optimizer.step_count(id)));
  }
  return all;
}

}  // namespace test
