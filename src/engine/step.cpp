#include "engine/step.h"

namespace spanstep::internal {
namespace {

using Unit = Method::Unit;
using kernels::RowPass;
using kernels::RowSums;

Unit unit_of(const Job& job) { return job.plan->method.unit; }

bool has_long_rows(const Job& job) { return unit_of(job) == Unit::row && job.extent[2] > kRowPart; }

/// Tasks that depend on each other go to the same caller.
bool owns(const Share& share, const Job& job, std::int64_t task) {
  if (share.parts == 1) return true;
  if (job.priorities != nullptr) return share.part == 0;
  if (has_long_rows(job)) task /= job.tiling.counts()[2];
  return task % share.parts == share.part;
}

/// Finds the slot for this step's moments, if they get one, and ages the priorities.
void offer_to_buffer(Job& job, double grad_scale) {
  const Memory& memory = job.plan->method.memory;
  const std::span<float> priorities(job.priorities, std::min(job.step, memory.capacity));
  const auto priority = static_cast<float>(std::sqrt(job.squared_norm) * grad_scale);
  job.slots.filled = std::ssize(priorities);
  job.slots.filled_before = std::min(job.step - 1, memory.capacity);
  job.slots.written = job.step - 1;
  if (job.step > memory.capacity) {
    const auto least = std::ranges::min_element(priorities);
    job.slots.written = priority > *least ? least - priorities.begin() : -1;
  }
  if (job.slots.written >= 0) priorities[job.slots.written] = priority;
  for (float& entry : priorities) entry *= static_cast<float>(memory.decay);
}

/// A piece is one task unless it would then keep the other workers waiting.
void divide_pieces(std::span<Job> jobs, int workers) {
  const auto fits = [](const Job& job) {
    return unit_of(job) != Unit::piece || volume(job.tiling.tile()) <= kMostValuesAlone;
  };
  double total = 0;
  for (const Job& job : jobs) {
    if (job.plan == nullptr || !fits(job)) continue;
    total += static_cast<double>(job.tiling.count()) * static_cast<double>(job.box_cost);
  }
  const double most = std::max(total / 2 / workers, 4.0 * kBoxValues);
  for (Job& job : jobs) {
    if (job.plan == nullptr || unit_of(job) != Unit::piece) continue;
    job.alone = fits(job) && (workers == 1 || static_cast<double>(job.box_cost) <= most);
  }
}

void update_elements(const Job& job, std::int64_t task, Worker& worker) {
  kernels::ElementKernel* kernel = worker.kernels().rules.*job.plan->method.element_kernel;
  worker.for_each_block(job, job.tiling.box(task), Touch::all,
                        [&](const kernels::Block& block, std::int64_t /*matrix*/) {
                          kernel(block, worker.coefficients(job));
                        });
}

void update_rows(const Job& job, std::int64_t task, RowPass pass, std::byte* work, Worker& worker) {
  kernels::RowKernel* kernel = worker.kernels().rules.*job.plan->method.row_kernel;
  const Box box = job.tiling.box(task);
  const std::int64_t parts = job.tiling.counts()[2];
  kernels::Rows rows = {pass, job.by_columns, job.whole_rows, job.extent[2], nullptr, parts};
  const Touch touch = pass == RowPass::measure ? Touch::gradient : Touch::all;
  worker.for_each_block(job, {job.oriented(box.first), job.oriented(box.size)}, touch,
                        [&](kernels::Block& block, std::int64_t matrix) {
                          if (pass == RowPass::both) {
                            block.work = {work, DType::f32, job.by_columns ? block.length : 0};
                          } else {
                            const std::int64_t row = matrix * job.extent[1] + box.first[1];
                            const std::int64_t part = pass == RowPass::measure ? task % parts : 0;
                            rows.sums = static_cast<RowSums*>(job.partials) + row * parts + part;
                          }
                          kernel(block, worker.coefficients(job), rows);
                        });
}

/// Leaves each row's totals in the place of its first part.
void add_row_parts(const Job& job) {
  const std::int64_t parts = job.tiling.counts()[2];
  auto* row = static_cast<RowSums*>(job.partials);
  for (const RowSums* end = row + row_sum_count(job.extent); row < end; row += parts) {
    for (std::int64_t part = 1; part < parts; ++part) {
      for (int k = 0; k < RowSums::kCount; ++k) row->values[k] += row[part].values[k];
    }
  }
}

/// Which of the less common phases a step needs.
struct Outlook {
  bool long_rows = false;
  bool pieces = false;
};

Outlook prepare(const Crew& crew, std::span<Job> jobs, const Share& share) {
  Outlook outlook;
  auto* sums = reinterpret_cast<RowSums*>(crew.scratch.partials);
  for (Job& job : jobs) {
    if (job.plan == nullptr) continue;
    ++job.step;
    if (job.priorities != nullptr && share.part == 0)
      offer_to_buffer(job, crew.settings.grad_scale);
    if (has_long_rows(job)) {
      job.partials = sums;
      sums += row_sum_count(job.extent);
      outlook.long_rows = true;
    }
    outlook.pieces |= unit_of(job) == Unit::piece;
  }
  if (outlook.pieces) divide_pieces(jobs, crew.team.workers());
  return outlook;
}

Load load_if(bool takes_part, const Job& job) {
  return takes_part ? Load{job.tiling.count(), job.box_cost} : Load();
}

}  // namespace

void take_step(const Crew& crew, std::span<Job> jobs, const Share& share) {
  const Outlook outlook = prepare(crew, jobs, share);
  run_phase(
      crew, jobs, [](const Job& job) { return load_if(job.alone, job); },
      [&](const Job& job, std::int64_t task, Worker& worker, int index) {
        if (!owns(share, job, task)) return;
        if (unit_of(job) == Unit::element) {
          update_elements(job, task, worker);
        } else if (unit_of(job) == Unit::row) {
          update_rows(job, task, has_long_rows(job) ? RowPass::measure : RowPass::both,
                      crew.scratch.workers.work(index), worker);
        } else {
          update_piece_alone(job, task, crew.scratch.workers.work(index), worker);
        }
      });

  if (outlook.long_rows) {
    for (const Job& job : jobs) {
      if (job.plan != nullptr && has_long_rows(job)) add_row_parts(job);
    }
    run_phase(
        crew, jobs, [](const Job& job) { return load_if(has_long_rows(job), job); },
        [&](const Job& job, std::int64_t task, Worker& worker, int) {
          if (owns(share, job, task)) update_rows(job, task, RowPass::apply, nullptr, worker);
        });
  }

  if (!outlook.pieces) return;
  for (const Job& job : jobs) {
    for (std::int64_t piece = 0; !job.alone && piece < job.tiling.count(); ++piece) {
      if (!owns(share, job, piece)) continue;
      update_piece_together(job, piece, crew.scratch.shared_piece, crew.team, crew.settings,
                            crew.scratch.workers);
    }
  }
}

}  // namespace spanstep::internal
