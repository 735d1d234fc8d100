// An elementwise rule of your own. docs/custom-rules.md has a whole example.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "spanstep/version.h"

namespace spanstep {

namespace internal {
struct CustomParts;
}  // namespace internal

/// Some elements of one parameter. All spans have one size, and index `i` is one weight in all.
struct CustomBlock {
  std::int64_t step = 1;                 ///< The parameter's own count, from 1.
  double lr = 0;                         ///< With the step's `lr_scale`.
  std::span<const float> gradient = {};  ///< Scaled and clipped.
  std::span<const float> weights = {};
  /// In the order of their names, and zero before the first step. Update them in place.
  std::array<std::span<float>, 6> state = {};
  /// Write u here. The library applies w <- (1 - lr * weight_decay) * w - lr * u.
  std::span<float> direction = {};
};

/// A name, up to six state tensors with a value per weight, and the function that steps them. It
/// never changes, and copies share it.
class SPANSTEP_API CustomKernel {
 public:
  /// Runs on several threads at once, and must not throw. An element's result must depend on that
  /// element alone, as blocks are cut in any way.
  using Function = std::function<void(const CustomBlock& block)>;

  CustomKernel() = default;
  /// Names are of letters, digits and underscores. The rule's becomes "custom:NAME", by which
  /// checkpoints know it.
  CustomKernel(std::string_view name, std::vector<std::string> state_names, Function function);

 private:
  friend struct internal::CustomParts;
  std::shared_ptr<const internal::CustomParts> parts_;
};

struct CustomRule {
  CustomKernel kernel = {};
  double lr = 1e-3;
  double weight_decay = 0;
  bool maximize = false;
  std::optional<double> average_decay = {};
};

}  // namespace spanstep
