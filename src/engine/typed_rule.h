// How a rule is written: as the `Definition` of the struct that holds its options.
#pragma once

#include <variant>

#include "engine/definition.h"

namespace spanstep::internal {

/// Hands a rule its own options, where the engine has a `Rule`. `RuleDefinition` describes each
/// function. `Family` is `ElementRule`, `RowRule`, `MatrixRule` or `RuleDefinition` itself.
template <class Options, class Family>
class TypedRule : public Family {
 public:
  /// The name is as JSON and checkpoints spell it. The other arguments are the family's.
  template <class... Arguments>
  constexpr explicit TypedRule(const char* rule_name, Arguments... arguments)
      : Family(arguments...), name_(rule_name) {}

 protected:
  ~TypedRule() = default;

  static const Options& options_of(const Rule& rule) { return std::get<Options>(rule); }

  [[nodiscard]] virtual Fields fields(Options& rule) const = 0;
  virtual void check(const Options& /*rule*/) const {}
  virtual void check_sides(const Options& /*rule*/, const Extents& /*whole*/,
                           const Subject& /*weights*/) const {}
  [[nodiscard]] virtual StateSpecs state(const Options& rule, int rank) const = 0;
  virtual void set_scalars(const Options& rule, const StepNumber& step,
                           kernels::StepScalars& scalars) const = 0;

 private:
  const char* name(const Rule& /*rule*/) const override { return name_; }
  Fields fields(Rule& rule) const final { return fields(std::get<Options>(rule)); }
  void check(const Rule& rule) const final { check(options_of(rule)); }
  void check_sides(const Rule& rule, const Extents& whole, const Subject& weights) const final {
    check_sides(options_of(rule), whole, weights);
  }
  StateSpecs state(const Rule& rule, int rank) const final { return state(options_of(rule), rank); }
  void set_scalars(const Rule& rule, const StepNumber& step,
                   kernels::StepScalars& scalars) const final {
    set_scalars(options_of(rule), step, scalars);
  }

  const char* name_;
};

/// Each rule specializes this, and then instantiates `definition_for`.
template <class Options>
class Definition;

template <class Options>
const RuleDefinition& definition_for() {
  static constexpr Definition<Options> kDefinition;
  return kDefinition;
}

}  // namespace spanstep::internal
