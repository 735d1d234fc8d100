#include "engine/sparse_rows.h"

#include <algorithm>

#include "exec/float_mode.h"
#include "exec/views.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {
namespace {

DType sum_type(const Binding& binding) {
  return binding.weights.dtype == DType::f64 ? DType::f64 : DType::f32;
}

/// Adds to a row the one that follows it.
template <class Real>
void add_next_row(std::byte* row, std::int64_t columns) {
  auto* sums = reinterpret_cast<Real*>(row);
  std::transform(sums, sums + columns, sums + columns, sums, std::plus());
}

}  // namespace

void SparseRows::check_rule(const Rule& rule, std::string_view name) {
  const RuleNeeds needs = definition_of(rule).needs(rule);
  const Subject subject = {"gradient", name};
  if (needs.whole != RuleNeeds::Whole::element || needs.every_element) {
    fail_as(ErrorCode::unsupported, subject, ": ", name_of(rule),
            " cannot step some rows alone; give it a dense gradient");
  }
  if (group_options(rule).average_decay) {
    fail_as(
        ErrorCode::unsupported, subject,
        ": under average_decay every row's average moves in every step; give it a dense gradient");
  }
}

void SparseRows::prepare(const Rule& rule, const Binding& binding, std::string_view name) {
  check_rule(rule, name);
  const Subject subject = {"gradient", name};
  const std::int64_t count = binding.gradient.shape[0];
  if (count > 0 && binding.rows == nullptr) fail(subject, ": rows is a null pointer");
  make_room(sorted_, count);
  make_room(distinct_, count);
  sums_.reserve((count + 1) * binding.weights.shape[1] * size_of(sum_type(binding)), subject,
                Buffer::Fill::none);
}

void SparseRows::merge(const Binding& binding, Isa isa, std::string_view name, BoundParam& param) {
  sorted_.clear();
  for (std::int64_t place = 0; place < binding.gradient.shape[0]; ++place) {
    const std::int64_t row = binding.rows[place];
    if (row < 0 || row >= binding.weights.shape[0]) {
      fail(Subject{"gradient", name}, ": entry ", place, " of its rows is ", row,
           ", but the weights have ", binding.weights.shape[0], " rows");
    }
    sorted_.emplace_back(row, place);
  }
  std::ranges::sort(sorted_);

  const FloatMode mode;
  const DType dtype = sum_type(binding);
  const std::int64_t columns = binding.weights.shape[1];
  const std::int64_t row_bytes = columns * size_of(dtype);
  const Grid values = grid_of(binding.gradient);
  distinct_.clear();
  for (const auto& [row, place] : sorted_) {
    std::byte* next = sums_.span().data() + std::ssize(distinct_) * row_bytes;
    if (columns > 0)
      kernels::memory_kernels(isa).copy(lines_at(values, {0, place, 0}), {next, dtype}, 1, columns);
    if (distinct_.empty() || distinct_.back() != row) {
      distinct_.push_back(row);
    } else {
      (dtype == DType::f64 ? add_next_row<double> : add_next_row<float>)(next - row_bytes, columns);
    }
  }
  param.list_rows(distinct_.data(),
                  {sums_.span().data(), dtype, 2, {std::ssize(distinct_), columns}, {columns, 1}});
}

}  // namespace spanstep::internal
