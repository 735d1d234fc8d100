// One parameter trained for a few steps on seeded gradients.
#pragma once

#include <spanstep/optimizer.h>

#include <string>

#include "support/tensor.h"

namespace test {

struct NamedRule {
  std::string name;
  spanstep::Rule rule;
};

/// A custom rule that uses all that a block offers: momentum over the mean size of the gradients.
spanstep::CustomKernel mean_size_kernel();

/// Every rule, with its variants that take another path.
std::vector<NamedRule> all_rules();

bool takes_flat(const spanstep::Rule& rule);

/// Whether a decay below the weights' spacing can be measured. Not if it joins the gradient or the
/// direction, nor if all steps have one size, as those all round alike.
bool shows_tiny_decay(const spanstep::Rule& rule);

/// Sizes at which the rule takes each of its paths: one task, many, and several phases.
std::vector<Shape> shapes_for(const spanstep::Rule& rule);

struct Trial {
  spanstep::Rule rule;
  Shape shape = {};
  spanstep::OptimizerOptions options = {.threads = 1};
  spanstep::Precision precision = {};
  spanstep::DType weight_type = spanstep::DType::f32;
  spanstep::DType gradient_type = spanstep::DType::f32;
  Layout weight_layout = Layout::row_major;
  Layout gradient_layout = Layout::row_major;
  int steps = 4;
  /// Gives float32 operands the values that half-precision ones get.
  bool is_coarse = false;

  [[nodiscard]] Values start() const;
  /// Of step 0, 1 and so on. Their norms go up and down.
  [[nodiscard]] Values gradient(int step) const;

  /// The weights at the end. Throws if a step is skipped, a gradient changes or a fence breaks.
  [[nodiscard]] Values run() const;
};

/// A trial's objects, for tests that take the steps themselves.
struct Rig {
  explicit Rig(const Trial& setup);

  spanstep::StepReport step(const Values& values, const spanstep::StepOptions& options = {});
  /// Steps [first, end) of the trial.
  void advance(int first, int end);

  /// The weights, then all state and the step count.
  [[nodiscard]] Values snapshot() const;

  Trial trial;
  Tensor weights;
  Tensor gradient;
  spanstep::Optimizer optimizer;
  spanstep::GroupId group;
  spanstep::ParamId param;
};

/// All state and step counts.
Values state_of(const spanstep::Optimizer& optimizer);

}  // namespace test
