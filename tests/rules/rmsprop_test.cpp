#include <cmath>

#include "support/c_api.h"
#include "support/exact.h"

namespace test {
namespace {

using namespace spanstep;

/// The largest change in a weight in any of the steps after `settled`, on gradients of 2 plus and
/// minus `swing` by turns.
double largest_step(const Trial& trial, float swing, int settled) {
  Rig rig(trial);
  const Tensor change(trial.shape, {}, trial.weight_type);
  rig.optimizer.set_output(rig.param, change.view);
  double largest = 0;
  for (int step = 0; step < trial.steps; ++step) {
    rig.step(Values(16, step % 2 == 0 ? 2 - swing : 2 + swing));
    if (step < settled) continue;
    for (const float value : change.values()) largest = std::max<double>(largest, std::abs(value));
  }
  return largest;
}

TEST_CASE("centered RMSprop finds a small variance with bf16 state too") {
  const Trial trial = {.rule = RmsProp{.centered = true},
                       .shape = {16},
                       .precision = {.state_dtype = DType::bf16},
                       .steps = 1000};
  CHECK(std::abs(largest_step(trial, 0.1F, 0) - 0.21) < 0.005);
}

TEST_CASE("centered RMSprop takes no variance from rounding") {
  for (const double alpha : {0.5, 0.9, 0.99}) {
    for (const float swing : {1e-2F, 1e-3F, 1e-4F, 1e-5F}) {
      CAPTURE(alpha, swing);
      const Trial trial = {
          .rule = RmsProp{.alpha = alpha, .centered = true}, .shape = {16}, .steps = 3000};
      CHECK(largest_step(trial, swing, 2500) < 2 * 0.01 * 2 / swing);
    }
  }
}

TEST_CASE("eps_in_sqrt puts eps under the root") {
  for (const auto& [json, expected] :
       {std::pair(R"({"rule": "rmsprop", "lr": 1, "alpha": 0, "eps": 16, "eps_in_sqrt": true})",
                  -3 / 5.0),
        std::pair(R"({"rule": "rmsprop", "lr": 1, "alpha": 0, "eps": 16})", -3 / 19.0)}) {
    float weight = 0;
    float gradient = 3;
    const spanstep_view w = spanstep_flat(&weight, SPANSTEP_F32, 1);
    const spanstep_view g = spanstep_flat(&gradient, SPANSTEP_F32, 1);
    const auto optimizer = create_optimizer();
    ok(spanstep_optimizer_add_group(optimizer.get(), json, nullptr));
    ok(spanstep_optimizer_add_param(optimizer.get(), 0, "w", &w, nullptr));
    ok(spanstep_optimizer_set_grad(optimizer.get(), 0, &g));
    ok(spanstep_optimizer_step(optimizer.get(), nullptr, nullptr));
    CHECK(std::abs(weight - expected) < 1e-7);
  }
}

}  // namespace
}  // namespace test
