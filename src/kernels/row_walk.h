// The two looks of a row rule, along rows or across them. A rule supplies:
//
//   kSums                       how many sums it keeps for a row
//   measure(cursor, sums)       updates the state and adds to the sums
//   factors(totals, rows, c)    turns a row's totals into two factors
//   apply(cursor, a, b)         moves the weights
#pragma once

#include "kernels/cursor.h"

namespace spanstep::kernels::SPANSTEP_ISA {

struct RowFactors {
  float a = 0;
  float b = 0;
};

/// Lines are rows. With `RowPass::both` the second look finds the row in the cache.
template <class Rule>
void along_rows(const Block& block, const Coefficients& c, const Rows& rows) {
  for (std::int64_t row = 0; row < block.lines; ++row) {
    RowSums own = {};
    RowSums& totals = rows.pass == RowPass::both ? own : rows.sums[row * rows.sums_stride];
    if (rows.pass != RowPass::apply) {
      Wide sums[Rule::kSums];
      walk(block, c, row, 0, block.length,
           [&](const auto& at) SPANSTEP_LAMBDA { Rule::measure(at, sums); });
      for (int k = 0; k < Rule::kSums; ++k) totals.values[k] = sums[k].total();
    }
    if (rows.pass != RowPass::measure) {
      const RowFactors factors = Rule::factors(totals, rows, c);
      walk(block, c, row, 0, block.length, [&](const auto& at) SPANSTEP_LAMBDA {
        Rule::apply(at, splat(factors.a), splat(factors.b));
      });
    }
  }
}

/// Adds the terms of each row in the order of `along_rows`, whose lane k sees columns k,
/// k + kLanes and so on.
template <class Rule>
void measure_across(const Block& block, const Coefficients& c, RowSums* totals,
                    std::int64_t stride) {
  for (std::int64_t row = 0; row < block.length; ++row) totals[row * stride] = {};
  for (std::int64_t lane = 0; lane < least(kLanes, block.lines); ++lane) {
    alignas(64) double partial[Rule::kSums][kMaxCrossRows] = {};
    for (std::int64_t column = lane; column < block.lines; column += kLanes) {
      walk(block, c, column, 0, block.length, [&](const auto& at) SPANSTEP_LAMBDA {
        Wide sums[Rule::kSums];
        for (int k = 0; k < Rule::kSums; ++k) sums[k] = Wide(partial[k] + at.index);
        Rule::measure(at, sums);
        for (int k = 0; k < Rule::kSums; ++k) sums[k].store_to(partial[k] + at.index);
      });
    }
    for (std::int64_t row = 0; row < block.length; ++row) {
      for (int k = 0; k < Rule::kSums; ++k) totals[row * stride].values[k] += partial[k][row];
    }
  }
}

/// Lines are columns, so each lane belongs to another row.
template <class Rule>
void across_rows(const Block& block, const Coefficients& c, const Rows& rows) {
  RowSums own[kMaxCrossRows];
  RowSums* totals = rows.pass == RowPass::both ? own : rows.sums;
  const std::int64_t stride = rows.pass == RowPass::both ? 1 : rows.sums_stride;
  if (rows.pass != RowPass::apply) measure_across<Rule>(block, c, totals, stride);
  if (rows.pass == RowPass::measure) return;
  alignas(64) float a[kMaxCrossRows] = {};
  alignas(64) float b[kMaxCrossRows] = {};
  for (std::int64_t row = 0; row < block.length; ++row) {
    const RowFactors factors = Rule::factors(totals[row * stride], rows, c);
    a[row] = factors.a;
    b[row] = factors.b;
  }
  walk(block, c, [&](const auto& at) SPANSTEP_LAMBDA {
    Rule::apply(at, load(a + at.index), load(b + at.index));
  });
}

template <class Rule>
void walk_rows(const Block& block, const Coefficients& c, const Rows& rows) {
  rows.across ? across_rows<Rule>(block, c, rows) : along_rows<Rule>(block, c, rows);
}

}  // namespace spanstep::kernels::SPANSTEP_ISA
