#pragma once

#include "simd/simd.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {

/// The table sizes for which a look-up differs: one register, two, or memory.
enum class TableSize { one, two, many };

SPANSTEP_INLINE TableSize table_size(std::int64_t entries) {
  if (kLanes < 4 || entries > 2 * kLanes) return TableSize::many;
  return entries > kLanes ? TableSize::two : TableSize::one;
}

/// table[index] in every lane. The table can be read for two whole vectors.
template <TableSize kSize>
SPANSTEP_INLINE V look_up(const float* table, VI index) {
  if constexpr (kSize == TableSize::many) {
    return hn::GatherIndex(kF, table, index);
  } else if constexpr (kSize == TableSize::one) {
    return hn::TableLookupLanes(load(table), hn::IndicesFromVec(kF, index));
  } else {
    const auto lane = hn::IndicesFromVec(kF, hn::And(index, hn::Set(kI, kLanes - 1)));
    const auto upper = hn::RebindMask(kF, hn::Gt(index, hn::Set(kI, kLanes - 1)));
    return hn::IfThenElse(upper, hn::TableLookupLanes(load(table + kLanes), lane),
                          hn::TableLookupLanes(load(table), lane));
  }
}

SPANSTEP_INLINE V look_up(TableSize size, const float* table, VI index) {
  if (size == TableSize::one) return look_up<TableSize::one>(table, index);
  if (size == TableSize::two) return look_up<TableSize::two>(table, index);
  return look_up<TableSize::many>(table, index);
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
