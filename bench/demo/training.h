// One training run: the part of the demo that uses the optimizers.
#pragma once

#include <spanstep/spanstep.h>

#include "common/flags.h"
#include "demo/model.h"

namespace demo {

struct Settings {
  Settings();

  /// The flags that every mode has.
  std::vector<bench::Flag> flags();
  [[nodiscard]] spanstep::Precision precision() const;

  std::string text;
  Shape shape;
  std::int64_t steps = 400;
  std::int64_t batch = 16;
  std::int64_t seed = 1;
  std::int64_t threads;
  std::string state_dtype = "f32";
};

inline constexpr std::int64_t kValidationWindows = 128;

struct Sample {
  std::int64_t step = 0;
  double seconds = 0;  ///< Of training so far, without validation.
  double loss = 0;     ///< On the validation text.
};

struct Run {
  std::vector<Sample> curve;
  double optimizer_seconds = 0;  ///< The median of a step, guard and clipping included.
  std::int64_t skipped_steps = 0;
};

/// The ranks of a data-parallel run, each of which takes an equal share of every batch.
struct Peers {
  int rank = 0;
  int ranks = 1;
  spanstep::Optimizer (*make_optimizer)(const spanstep::OptimizerOptions&) =
      [](const spanstep::OptimizerOptions& options) { return spanstep::Optimizer(options); };
};

/// In seconds.
double now();
double median(std::vector<double> values);

/// Hidden matrices take `rules.matrix`, and the rest `rules.partner`.
spanstep::Optimizer optimizer_for(Model& model, const spanstep::RecipeRules& rules,
                                  const Settings& settings, const Peers& peers = {});

Run train(Model& model, const Corpus& corpus, const spanstep::RecipeRules& rules,
          const Settings& settings, const std::string& label, const Peers& peers = {});

}  // namespace demo
