// A matrix has three stages: the means of its squared gradients by row and column, the RMS of its
// direction, and the step. A flat parameter has the last two.

#include <cmath>

#include "engine/phase.h"
#include "engine/typed_rule.h"
#include "rules/adafactor/carry.h"

namespace spanstep::internal {
namespace {

double beta_at(const Adafactor& rule, std::int64_t t) {
  return 1 - std::pow(static_cast<double>(t), rule.beta2_decay);
}

AdafactorCarry carry_of(const BoundParam& param) {
  Arena arena(static_cast<std::byte*>(param.carry));
  return {arena, param.oriented(param.sides.own), param.tasks.boxes, param.sides.is_flat};
}

/// Advances the means by row and column, and leaves their inverse roots as the factors. Those of
/// the rows are relative to their own mean.
template <class Real>
void update_factors(const BoundParam& param, const AdafactorCarry& carry, double beta,
                    double eps1) {
  for (std::int64_t matrix = 0; matrix < carry.extent[0]; ++matrix) {
    for (const bool of_lines : {true, false}) {
      const bool of_rows = of_lines != param.by_columns;
      const std::int64_t count = carry.extent[of_lines ? 1 : 2];
      const auto terms = static_cast<double>(carry.extent[of_lines ? 2 : 1]);
      const auto sums_of = [&](std::int64_t box) {
        return of_lines ? carry.line_sums_of(matrix, box) : carry.position_sums_of(matrix, box);
      };
      double* sums = sums_of(0);
      for (std::int64_t box = 1; box < carry.counts[of_lines ? 2 : 1]; ++box) {
        std::transform(sums, sums + count, sums_of(box), sums, std::plus());
      }

      Real* means = reinterpret_cast<Real*>(param.state[of_rows ? 1 : 2].data) + matrix * count;
      double total = 0;
      for (std::int64_t i = 0; i < count; ++i) {
        total += means[i] = static_cast<Real>(beta * means[i] + (1 - beta) / terms * sums[i]);
      }
      const auto level = static_cast<Real>(
          of_rows ? std::sqrt(std::max(total / static_cast<double>(count), eps1)) : 1);
      Real* factors =
          reinterpret_cast<Real*>(of_lines ? carry.line_factors : carry.position_factors) +
          matrix * count;
      for (std::int64_t i = 0; i < count; ++i) factors[i] = level / std::sqrt(means[i]);
    }
  }
}

}  // namespace

template <>
class Definition<Adafactor> final : public TypedRule<Adafactor, RuleDefinition> {
  enum class Stage { gradients, directions, step };

  static Stage stage_of(const BoundParam& param, int stage) {
    return Stage(stage + (param.sides.is_flat ? 1 : 0));
  }

 public:
  constexpr Definition()
      : TypedRule("adafactor",
                  RuleNeeds{.whole = RuleNeeds::Whole::parameter, .takes_doubles = true}) {}

  Fields fields(Adafactor& rule) const override {
    return {{"lr", &rule.lr},
            {"beta2_decay", &rule.beta2_decay, between(-1e6, 0)},
            {"eps1", &rule.eps1},
            {"eps2", &rule.eps2},
            {"d", &rule.d, at_least(1)},
            {"weight_decay", &rule.weight_decay}};
  }

  StateSpecs state(const Adafactor& /*rule*/, int rank) const override {
    if (rank == 1) return {StateSpec{.name = "variance", .is_square = true}};
    constexpr auto kPrecise = StateSpec::Storage::precise;
    return {StateSpec(), StateSpec{"row_var", StateSpec::Axes::rows, kPrecise, 1, true},
            StateSpec{"col_var", StateSpec::Axes::columns, kPrecise, 1, true}};
  }

  RuleScratch scratch(const Rule& /*options*/, const Sides& sides) const override {
    const auto bytes = [&](const Extents& extent) {
      Arena counter;
      const AdafactorCarry counted(counter, extent, AdafactorCarry::boxes_of(extent, sides.is_flat),
                                   sides.is_flat);
      return counter.bytes();
    };
    return {.carry = std::max(bytes(sides.own), bytes(swap_lines(sides.own)))};
  }

  Tasks divide(const BoundParam& param) const override {
    const Tiling boxes =
        AdafactorCarry::boxes_of(param.oriented(param.sides.own), param.sides.is_flat);
    return {boxes, volume(boxes.tile()), param.sides.is_flat ? 2 : 3};
  }

  void begin(int stage, const BoundParam& param, const StepContext& /*context*/) const override {
    const auto& rule = options_of(*param.rule);
    const AdafactorCarry carry = carry_of(param);
    // A subnormal square is flushed to zero, and the floor must then stand in for its root.
    const bool in_double = param.moment_type == DType::f64;
    const double eps1 = in_double ? std::max(rule.eps1.value_or(0x1p-52), 0x1p-511)
                                  : std::max(rule.eps1.value_or(0x1p-23), 0x1p-63);
    if (stage == 0) {
      *carry.shared = {nullptr, nullptr, 1 / eps1, 1};
      std::fill_n(carry.task_sums, param.tasks.boxes.count(), kernels::AdafactorSums());
    } else if (stage_of(param, stage) == Stage::directions) {
      (in_double ? update_factors<double> : update_factors<float>)(param, carry,
                                                                   beta_at(rule, param.step), eps1);
    } else {
      kernels::AdafactorSums all;
      for (const auto& own : std::span(carry.task_sums, param.tasks.boxes.count())) {
        all = {all.weights + own.weights, all.direction + own.direction};
      }
      const auto rms = [&](double sum) {
        return std::sqrt(sum / static_cast<double>(volume(param.sides.own)));
      };
      carry.shared->gain =
          std::max(rule.eps2, rms(all.weights)) / std::max(1.0, rms(all.direction) / rule.d);
    }
  }

  void run(int stage, const BoundParam& param, std::int64_t task,
           BlockLoader& loader) const override {
    const kernels::AdafactorKernels& kernel = kernels::adafactor_kernels(loader.isa());
    const AdafactorCarry carry = carry_of(param);
    const Stage now = stage_of(param, stage);
    const Box box = param.tasks.boxes.box(task);
    const Extents& tile = param.tasks.boxes.tile();
    const std::int64_t width = size_of(param.state[1].dtype);

    // In strips that the loader can copy.
    const std::int64_t most_lines = kBoxValues / box.size[2];
    for (std::int64_t done = 0; done < box.size[1]; done += most_lines) {
      const std::int64_t line = box.first[1] + done;
      const Box strip = {{box.first[0], line, box.first[2]},
                         {box.size[0], std::min(most_lines, box.size[1] - done), box.size[2]}};
      const auto update = [&](const kernels::Block& block, std::int64_t matrix) {
        if (now == Stage::gradients) {
          double* lines = carry.line_sums_of(matrix, box.first[2] / tile[2]) + line;
          double* positions = carry.position_sums_of(matrix, box.first[1] / tile[1]) + box.first[2];
          std::fill_n(lines, block.lines, 0);
          if (done == 0) std::fill_n(positions, round_up(block.length, 16), 0);
          return kernel.sum_gradients(block, lines, positions, carry.task_sums[task]);
        }
        kernels::AdafactorFactors factors = *carry.shared;
        if (!param.sides.is_flat) {
          factors.of_lines = carry.line_factors + (matrix * carry.extent[1] + line) * width;
          factors.of_positions =
              carry.position_factors + (matrix * carry.extent[2] + box.first[2]) * width;
        }
        now == Stage::directions ? kernel.sum_directions(block, factors, carry.task_sums[task])
                                 : kernel.apply(block, factors);
      };
      const bool reads_weights = now == Stage::gradients || param.sides.is_flat;
      loader.for_each_block(
          param, strip,
          now == Stage::step ? Touch::all : (reads_weights ? Touch::inputs : Touch::gradient),
          update);
    }
  }

  void set_scalars(const Adafactor& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const override {
    const double lr = rule.lr * step.lr_scale;
    scalars.set(kernels::Descent::by(std::min(lr, 1 / std::sqrt(static_cast<double>(step.t))),
                                     lr * rule.weight_decay),
                kernels::AdafactorScalars{kernels::Average::with(beta_at(rule, step.t))});
  }
};

template const RuleDefinition& definition_for<Adafactor>();

}  // namespace spanstep::internal
