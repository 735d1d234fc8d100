// The two looks of a row rule, along rows or across them. The rule is a struct that has:
//
//   Scalars                         the type of its one member
//   kMoments                        how many state tensors it has
//   Sums                            a row's sums so far, lane by lane
//   measure(cursor, sums)           updates the state, adds to the sums and returns a direction
//   direction(cursor)               the same direction again, from the stored state
//   factors(totals, rows)           turns a row's totals into two factors
//   apply(cursor, direction, a, b)  moves the weights
//
// When one call takes both looks, `work` carries the directions from the first to the second.
#pragma once

#include "simd/cursor.h"
#include "simd/rows.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// The length below which a row counts as zero and is not scaled up any further.
constexpr double kLeastRowNorm = 1e-12;

struct RowFactors {
  float a = 0;
  float b = 0;
};

/// A sum of squares in float32, for the cost of one. The squares are scaled down so that no row
/// part can overflow it; what underflows instead is far below the least norm that the rules heed.
struct Squares {
  static constexpr float kScale = 0x1p-15F;

  SPANSTEP_INLINE void add(V x) { sum = hn::MulAdd(hn::Mul(x, splat(kScale)), x, sum); }
  [[nodiscard]] SPANSTEP_INLINE Wide lanes() const { return Wide(sum); }

  /// The norm, from a total of lanes.
  SPANSTEP_INLINE static double root(double total) { return __builtin_sqrt(total / kScale); }

  V sum = hn::Zero(kF);
};

template <class Rule>
SPANSTEP_INLINE RowSums totals_of(const typename Rule::Sums& sums) {
  RowSums totals = {};
  sums.visit([&](int k, const Wide& lanes) SPANSTEP_LAMBDA { totals.values[k] = lanes.total(); });
  return totals;
}

template <class Rule, class At>
SPANSTEP_INLINE void measure(const Rule& rule, const At& at, bool keeps,
                             typename Rule::Sums& sums) {
  const V direction = rule.measure(at, sums);
  if (keeps) at.set_work(direction);
}

template <class Rule, class At>
SPANSTEP_INLINE void move(const Rule& rule, const At& at, bool kept, V a, V b) {
  rule.apply(at, kept ? at.work() : rule.direction(at), a, b);
}

/// Lines are rows. One loop measures a row and moves the one before it, which is still in the
/// cache, so that every operand streams without a pause.
template <class Rule>
void along_rows(const Block& block, const Rule rule, const Rows& rows) {
  const Types types = types_of(block);
  const std::int64_t length = block.length;
  const std::int64_t lag = rows.pass == RowPass::both ? 1 : 0;
  Line ahead(block, 0);
  Line behind(block, -lag);
  RowSums totals = {};
  for (std::int64_t row = 0; row < block.lines + lag; ++row, ahead.advance(1), behind.advance(1)) {
    const bool measures = rows.pass != RowPass::apply && row < block.lines;
    const bool applies = rows.pass != RowPass::measure && row >= lag;
    if (rows.pass == RowPass::apply) totals = rows.sums[row * rows.sums_stride];
    const RowFactors factors = applies ? rule.factors(totals, rows) : RowFactors();
    typename Rule::Sums sums;
    walk(types, ahead, 0, length, [&](const auto& at) SPANSTEP_LAMBDA {
      at.prefetch_ahead(Rule::kMoments);
      if (applies) move(rule, at.in(behind), lag > 0, splat(factors.a), splat(factors.b));
      if (measures) measure(rule, at, lag > 0, sums);
    });
    totals = totals_of<Rule>(sums);
    if (rows.pass == RowPass::measure) rows.sums[row * rows.sums_stride] = totals;
  }
}

/// Adds the terms of each row in the order of `along_rows`, whose lane k sees columns k,
/// k + kLanes and so on.
template <class Rule>
void measure_across(const Block& block, const Rule rule, bool keeps, RowSums* totals,
                    std::int64_t stride) {
  const Types types = types_of(block);
  const std::int64_t length = block.length;
  for (std::int64_t row = 0; row < length; ++row) totals[row * stride] = {};
  for (std::int64_t lane = 0; lane < least(kLanes, block.lines); ++lane) {
    typename Rule::Sums sums[kMaxCrossRows / kLanes];
    Line line(block, lane);
    for (std::int64_t column = lane; column < block.lines; column += kLanes, line.advance(kLanes)) {
      walk(types, line, 0, length, [&](const auto& at) SPANSTEP_LAMBDA {
        at.prefetch_inputs(4 * kLanes, Rule::kMoments);
        measure(rule, at, keeps, sums[at.index / kLanes]);
      });
    }
    for (std::int64_t first = 0; first < length; first += kLanes) {
      sums[first / kLanes].visit([&](int k, const Wide& lanes) SPANSTEP_LAMBDA {
        double terms[kLanes];
        lanes.store_to(terms);
        for (std::int64_t i = 0; i < least(kLanes, length - first); ++i) {
          totals[(first + i) * stride].values[k] += terms[i];
        }
      });
    }
  }
}

/// Lines are columns, so each lane belongs to another row.
template <class Rule>
void across_rows(const Block& block, const Rule rule, const Rows& rows) {
  const bool keeps = rows.pass == RowPass::both;
  RowSums own[kMaxCrossRows];
  RowSums* totals = keeps ? own : rows.sums;
  const std::int64_t stride = keeps ? 1 : rows.sums_stride;
  if (rows.pass != RowPass::apply) measure_across<Rule>(block, rule, keeps, totals, stride);
  if (rows.pass == RowPass::measure) return;
  alignas(64) float a[kMaxCrossRows] = {};
  alignas(64) float b[kMaxCrossRows] = {};
  for (std::int64_t row = 0; row < block.length; ++row) {
    const RowFactors factors = rule.factors(totals[row * stride], rows);
    a[row] = factors.a;
    b[row] = factors.b;
  }
  walk(block, [&](const auto& at) SPANSTEP_LAMBDA {
    at.prefetch_weights(12, Rule::kMoments - 1);
    move(rule, at, keeps, load(a + at.index), load(b + at.index));
  });
}

template <class Rule>
void walk_rows(const Block& block, const Rows& rows) {
  SPANSTEP_ASSERT(!rows.across || block.length <= kMaxCrossRows);
  SPANSTEP_ASSERT(rows.pass == RowPass::both ? block.work.data != nullptr : rows.sums != nullptr);
  const Rule rule = {block.scalars->own<typename Rule::Scalars>()};
  rows.across ? across_rows<Rule>(block, rule, rows) : along_rows<Rule>(block, rule, rows);
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
