#include "engine/step.h"

namespace spanstep::internal {
namespace {

bool owns(const Part& part, const BoundParam& param, std::int64_t task) {
  return part.count == 1 || task / param.tasks.linked % part.count == part.index;
}

/// Whether the parameter has this stage, and the part has any of its tasks.
bool has_work(const Part& part, const BoundParam& param, int stage) {
  return stage < param.tasks.stages && part.index * param.tasks.linked < param.tasks.boxes.count();
}

/// A task runs on one worker unless it lacks the room there, or would keep the others waiting.
void choose_shared(const StepContext& context, std::span<BoundParam> params) {
  const auto fits = [&](const BoundParam& param) {
    return param.scratch.shareable <= context.scratch.workers.room_bytes;
  };
  double total = 0;
  for (const BoundParam& param : params) {
    if (param.is_idle() || !fits(param)) continue;
    total += static_cast<double>(param.tasks.boxes.count()) * static_cast<double>(param.tasks.cost);
  }
  const int workers = context.threads.workers();
  const double most = std::max(total / 2 / workers, 4.0 * kBoxValues);
  for (BoundParam& param : params) {
    const bool is_long = workers > 1 && static_cast<double>(param.tasks.cost) > most;
    param.is_shared = !param.is_idle() && param.scratch.shareable > 0 && (is_long || !fits(param));
  }
}

}  // namespace

void take_step(const StepContext& context, std::span<BoundParam> params, const Part& part) {
  int stages = 0;
  bool may_share = false;
  std::byte* carry = context.scratch.carries;
  for (BoundParam& param : params) {
    if (param.is_idle()) continue;
    ++param.step;
    if (has_work(part, param, 0)) param.find_starts();
    param.carry = carry;
    carry += round_up(param.scratch.carry, kCacheLine);
    stages = std::max(stages, param.tasks.stages);
    may_share |= param.scratch.shareable > 0;
    if (has_work(part, param, 0)) param.definition->begin(0, param, context);
  }
  if (may_share) choose_shared(context, params);

  for (int stage = 0; stage < stages; ++stage) {
    for (const BoundParam& param : stage > 0 ? params : std::span<BoundParam>()) {
      if (has_work(part, param, stage)) param.definition->begin(stage, param, context);
    }
    run_phase(
        context, params, stage % 2 == 0 ? Order::forward : Order::backward,
        [&](const BoundParam& param) {
          const bool takes_part = !param.is_shared && has_work(part, param, stage);
          return TaskCost{takes_part ? param.tasks.boxes.count() : 0, param.tasks.cost};
        },
        [&](const BoundParam& param, std::int64_t task, BlockLoader& loader) {
          if (owns(part, param, task)) param.definition->run(stage, param, task, loader);
        });
  }

  if (!may_share) return;
  for (const BoundParam& param : params) {
    for (std::int64_t task = 0; param.is_shared && task < param.tasks.boxes.count(); ++task) {
      if (owns(part, param, task)) param.definition->run_shared(param, task, context);
    }
  }
}

}  // namespace spanstep::internal
