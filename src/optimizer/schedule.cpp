#include "spanstep/schedule.h"

#include <cmath>
#include <numbers>

#include "base/fields.h"
#include "exec/float_mode.h"

namespace spanstep::internal {
namespace {

/// `fall` takes the elapsed share of the decay to the share of the height that remains.
template <class Schedule, class Fall>
double scale_at(Schedule schedule, std::optional<std::int64_t> decay_steps, std::int64_t step,
                Fall fall) {
  const FloatMode mode(FloatMode::keep);
  const auto total = static_cast<double>(schedule.total_steps);
  const auto warmup = static_cast<double>(schedule.warmup_steps);
  check("schedule", {{"total_steps", &schedule.total_steps, at_least(1)},
                     {"warmup_steps", &schedule.warmup_steps, between(0, total)},
                     {"final_scale", &schedule.final_scale, kUnit},
                     {"step", &step}});
  std::int64_t decay = decay_steps.value_or(schedule.total_steps - schedule.warmup_steps);
  check("schedule", {{"decay_steps", &decay, between(0, total - warmup)}});

  if (step < schedule.warmup_steps) return static_cast<double>(step + 1) / warmup;
  if (step >= schedule.total_steps) return schedule.final_scale;
  const std::int64_t elapsed = step - (schedule.total_steps - decay);
  if (elapsed <= 0) return 1;
  const double height = fall(static_cast<double>(elapsed) / static_cast<double>(decay));
  return std::lerp(schedule.final_scale, 1.0, height);
}

double linear(double share) { return 1 - share; }

}  // namespace
}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

double CosineSchedule::operator()(std::int64_t step) const {
  return scale_at(*this, {}, step,
                  [](double share) { return (1 + std::cos(std::numbers::pi * share)) / 2; });
}

double LinearSchedule::operator()(std::int64_t step) const {
  return scale_at(*this, {}, step, linear);
}

double ConstantSchedule::operator()(std::int64_t step) const {
  const FloatMode mode(FloatMode::keep);
  std::int64_t warmup = warmup_steps;
  check("schedule", {{"warmup_steps", &warmup}, {"step", &step}});
  return step < warmup ? static_cast<double>(step + 1) / static_cast<double>(warmup) : 1;
}

double WsdSchedule::operator()(std::int64_t step) const {
  return scale_at(*this, decay_steps, step, linear);
}

}  // namespace spanstep
