// An optimizer on made-up matrices, for the benchmarks that time steps.
#pragma once

#include <deque>

#include "base/variants.h"
#include "harness.h"

namespace micro {

using Sides = std::array<std::int64_t, 2>;

struct Model {
  std::string name;
  std::vector<Sides> matrices;
  bool exceeds_caches = true;
  bool column_major = false;
  spanstep::DType gradient_type = spanstep::DType::f32;
  spanstep::Precision precision = {};
};

/// The hidden matrices of GPT-2 small, which has 12 blocks.
inline std::vector<Sides> gpt2_blocks(int count) {
  std::vector<Sides> sides(4 * count);
  constexpr std::array<Sides, 4> kBlock = {{{2304, 768}, {768, 768}, {3072, 768}, {768, 3072}}};
  for (std::size_t i = 0; i < sides.size(); ++i) sides[i] = kBlock[i % kBlock.size()];
  return sides;
}

/// Each of the library's own rules, with its defaults.
inline std::vector<spanstep::Rule> every_rule() {
  std::vector<spanstep::Rule> rules;
  for (std::size_t index = 0; index < std::variant_size_v<spanstep::Rule>; ++index) {
    auto rule = spanstep::internal::alternative<spanstep::Rule>(index);
    if (!std::holds_alternative<spanstep::CustomRule>(rule)) rules.push_back(std::move(rule));
  }
  return rules;
}

/// How many past moments the rule keeps. Its steps cost less until it has that many.
inline std::int64_t buffer_capacity(const spanstep::Rule& rule) {
  return std::visit(
      [](const auto& options) -> std::int64_t {
        if constexpr (requires { options.buffer_capacity; }) return options.buffer_capacity;
        return 0;
      },
      rule);
}

/// It starts with any buffer of the rule full.
struct Bound {
  Bound(const spanstep::Rule& rule, const Model& model, const spanstep::OptimizerOptions& options)
      : optimizer(options) {
    const spanstep::GroupId group = optimizer.add_group(rule, model.precision);
    for (const auto& [rows, columns] : model.matrices) {
      const auto view = [&, r = rows, c = columns](spanstep::DType dtype) {
        Array& array = arrays.emplace_back(r * c, dtype);
        return model.column_major ? array.matrix(c, r).transposed() : array.matrix(r, c);
      };
      const spanstep::View weights = view(spanstep::DType::f32);
      optimizer.add(group, std::to_string(arrays.size()), weights, view(model.gradient_type));
      values += static_cast<double>(weights.size());
    }
    for (std::int64_t step = 0; step < buffer_capacity(rule); ++step) optimizer.step();
  }

  std::deque<Array> arrays;
  spanstep::Optimizer optimizer;
  double values = 0;
};

}  // namespace micro
