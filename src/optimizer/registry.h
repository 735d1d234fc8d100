// What an `Optimizer` holds, and the calls that change more than one of its parts.
#pragma once

#include "optimizer/stepper.h"

namespace spanstep::internal {

class Registry {
 public:
  void set_options(const OptimizerOptions& options);
  /// All or none. Returns the id of the first.
  std::size_t add_groups(std::span<const Rule> rules, const Precision& precision);
  std::size_t add(std::size_t group, std::string_view name, const Operand& operand,
                  const Folding& folding, const Gradient& gradient, const State* host_state);
  void set_rule(std::size_t group, const Rule& rule);

  // Checkpoints, in registry_files.cpp.
  void save(const std::filesystem::path& path, const SaveOptions& options);
  void save(std::span<std::byte> memory, const SaveOptions& options);
  [[nodiscard]] std::size_t checkpoint_bytes(const SaveOptions& options);
  LoadReport load(const std::filesystem::path& path, const LoadOptions& options);
  LoadReport load(std::span<const std::byte> memory, const LoadOptions& options);

  /// In registry_average.cpp. `out` may throw.
  void average(ParamId param, const std::function<Operand(const Parameter&)>& out);

  Catalog catalog;
  Bindings bindings{catalog};
  Stepper stepper{catalog, bindings};

 private:
  /// The states that new options reshape, by parameter.
  using NextStates = std::map<std::size_t, ParamState>;

  /// Does all that can fail before a group takes a rule.
  void prepare_rule(std::size_t group, const Rule& rule, NextStates& states);
  /// Exchanges the group's rule with `rule`.
  void adopt_rule(std::size_t group, Rule& rule, NextStates& states);

  template <class Open>
  void save_to(const SaveOptions& options, bool wants_copy, Open open);
  template <class Origin>
  LoadReport load_from(const Origin& origin, LoadOptions options);
  LoadReport load(const Source& source, const LoadOptions& options);
};

}  // namespace spanstep::internal
