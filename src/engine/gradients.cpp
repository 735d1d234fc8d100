#include "engine/gradients.h"

#include <cmath>
#include <cstring>
#include <numeric>

#include "exec/views.h"

namespace spanstep::internal {
namespace {

TaskCost sweep_cost(const BoundParam& param) {
  return {param.sweep.tiling.count(), volume(param.sweep.tiling.tile()) / 4};
}

bool is_harmful(const BoundParam& param, double grad_scale) {
  if (!std::isfinite(param.squared_norm)) return true;
  // The root of the arithmetic's largest number. A float64 gradient is narrowed before it is
  // scaled.
  const bool in_double = param.moment_type == DType::f64;
  const double limit = in_double ? 0x1p511 : 0x1p64 * (1 - 0x1p-23);
  const double most = std::min(limit / grad_scale, in_double ? limit : 0x1p128 * (1 - 0x1p-25));
  if (std::sqrt(param.squared_norm) < most / 2) return false;
  // Rare: the sum is so large that only the values themselves can tell.
  bool overflows = false;
  for (std::int64_t box = 0; box < param.sweep.tiling.count() && !overflows; ++box) {
    param.sweep.for_each_element(box, [&](const std::byte* address) {
      overflows |= std::abs(read_double(address, param.gradient.dtype)) >= most;
    });
  }
  return overflows;
}

/// The sum of the params' squared norms, none above `largest`. It is taken in fixed point, with 64
/// bits below the largest's first, so that it does not depend on their order.
double total_squares(std::span<const BoundParam> params, double largest) {
  const double unit = std::ldexp(1.0, std::max(std::ilogb(largest), -900) - 31);
  std::int64_t units = 0;
  std::int64_t fractions = 0;
  for (const BoundParam& param : params) {
    if (param.is_idle()) continue;
    const double scaled = param.squared_norm / unit;
    const auto whole = static_cast<std::int64_t>(scaled);
    units += whole;
    fractions += static_cast<std::int64_t>((scaled - static_cast<double>(whole)) * 0x1p32);
  }
  return (static_cast<double>(units) + static_cast<double>(fractions) * 0x1p-32) * unit;
}

}  // namespace

void measure_gradients(const StepContext& context, std::span<BoundParam> params, bool all) {
  const auto wanted = [&](const BoundParam& param) {
    return !param.is_idle() && (all || param.needs_norm);
  };
  auto* next = reinterpret_cast<double*>(context.scratch.carries);
  for (BoundParam& param : params) {
    if (!wanted(param)) continue;
    param.carry = next;
    next += param.sweep.tiling.count();
  }
  run_phase(
      context, params, Order::backward,
      [&](const BoundParam& param) { return wanted(param) ? sweep_cost(param) : TaskCost(); },
      [](const BoundParam& param, std::int64_t task, const BlockLoader& loader) {
        static_cast<double*>(param.carry)[task] =
            sum_squares(kernels::memory_kernels(loader.isa()), param.sweep, task);
      });
  for (BoundParam& param : params) {
    if (!wanted(param)) continue;
    const auto* partials = static_cast<const double*>(param.carry);
    param.squared_norm = std::accumulate(partials, partials + param.sweep.tiling.count(), 0.0);
  }
}

Sums judge_gradients(std::span<const BoundParam> params, double grad_scale) {
  Sums result;
  double largest = 0;
  for (const BoundParam& param : params) {
    if (param.is_idle()) continue;
    result.gradient += param.squared_norm;
    if (param.id < result.bad_param && is_harmful(param, grad_scale)) result.bad_param = param.id;
    largest = std::max(largest, param.squared_norm);
  }
  if (largest > 0 && std::isfinite(result.gradient))
    result.gradient = total_squares(params, largest);
  return result;
}

void zero_gradients(const StepContext& context, std::span<BoundParam> params) {
  run_phase(context, params, Order::backward, sweep_cost,
            [](const BoundParam& param, std::int64_t task, const BlockLoader&) {
              const std::int64_t bytes = size_of(param.gradient.dtype);
              if (param.sweep.grid.strides[2] == 1) {
                param.sweep.for_each_line(task, [&](std::byte* start, std::int64_t length) {
                  std::memset(start, 0, length * bytes);
                });
              } else {
                param.sweep.for_each_element(
                    task, [&](std::byte* address) { std::memset(address, 0, bytes); });
              }
            });
}

}  // namespace spanstep::internal
