// The host's floating-point mode.
#include "exec/float_mode.h"

#include <cfenv>
#include <cmath>

#include "support/c_api.h"
#include "support/checkpoints.h"

namespace test {
namespace {

using namespace spanstep;
using namespace spanstep::internal;

/// Sees the mode that a thread would inherit if it started now.
struct Watcher final : Executor {
  [[nodiscard]] int workers() const override { return 2; }
  void run(std::int64_t task_count, TaskFunction function, void* context) override {
    mode = ScopedMode::read();
    for (std::int64_t task = 0; task < task_count; ++task) function(context, task, 0);
  }

  std::uint64_t mode = 0;
};

TEST_CASE("a pool that a step starts inherits the caller's mode") {
  for (const std::uint64_t flush : {ScopedMode::kFlush, std::uint64_t{0}}) {
    Watcher watcher;
    Rig rig({AdamW{}, {100000}, {.executor = &watcher}});
    const ScopedMode host(ScopedMode::kDefault | flush);
    rig.advance(0, 1);
    CHECK((watcher.mode & ScopedMode::kFlush) == flush);
  }
}

TEST_CASE("a host that traps on NaN gets the usual errors") {
  Rig rig({AdamW{}, {1}});
  const Values values = {NAN, 1, 1};
  const Bytes file = safetensors_file(
      R"({"w.exp_avg": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
      "w.exp_avg_sq": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]},
      "w.step": {"dtype": "F32", "shape": [1], "data_offsets": [8, 12]}})",
      std::as_bytes(std::span(values)));
  const ScopedMode restore(ScopedMode::read());
  feenableexcept(FE_INVALID | FE_OVERFLOW | FE_DIVBYZERO);
  check_error([&] { validate(AdamW{.lr = NAN}); }, {"lr is nan"});
  check_error([&] { validate(Muon{.coefficients = std::vector<NsStep>{{9, 9, 9}}}); }, {"muon"});
  check_error([&] { rig.optimizer.set_lr(rig.group, NAN); }, {"lr is nan"});
  check_error([&] { rig.optimizer.step({.lr_scale = NAN}); }, {"lr_scale is nan"});
  check_error([&] { rig.optimizer.load(file); }, {"not finite"}, ErrorCode::mismatch);
  CHECK(!rig.step({NAN}).applied);
  fedisableexcept(FE_ALL_EXCEPT);
}

TEST_CASE("options and schedules have the same bits under any rounding mode") {
  const auto results = [] {
    spanstep_optimizer* optimizer = nullptr;
    spanstep_optimizer_create(nullptr, &optimizer);
    spanstep_optimizer_add_group(optimizer, R"({"rule": "adamw", "lr": 0.3, "beta1": 0.9})",
                                 nullptr);
    const char* json = "";
    spanstep_optimizer_get_rule(optimizer, 0, &json);
    const std::string rule = json;
    spanstep_optimizer_destroy(optimizer);
    return std::tuple(rule, CosineSchedule{3, 10}(0), CosineSchedule{3, 10}(5),
                      LinearSchedule{0, 10}(1), ConstantSchedule{3}(0));
  };
  const auto expected = results();
  CHECK(std::get<0>(expected).find(R"("beta1":0.9,)") != std::string::npos);
  for (const int mode : {FE_DOWNWARD, FE_UPWARD, FE_TOWARDZERO}) {
    std::fesetround(mode);
    const auto got = results();
    const int after = std::fegetround();
    std::fesetround(FE_TONEAREST);
    CHECK((got == expected && after == mode));
  }
}

}  // namespace
}  // namespace test
