// A distribution sort. Values go into as many buckets as there are values, by their place between
// the least and the greatest; crowded buckets are distributed again. Every value is then near its
// final place, and counting the inversions among its neighbors gives that place without a branch.
#include "lut/sort_kernels.h"

#include "simd/simd.h"

namespace spanstep::internal::kernels::SPANSTEP_ISA {
namespace {

/// The most values in a bucket that is left to the final pass.
constexpr std::uint32_t kCrowded = 24;
static_assert(kCrowded + kLanes <= kLutMargin);

struct Bounds {
  float low;
  float high;
};

Bounds bounds_of(const float* values, std::int64_t count) {
  const std::int64_t whole = count - count % kLanes;
  V low = splat(values[0]);
  V high = low;
  for (std::int64_t i = 0; i < whole; i += kLanes) {
    low = hn::Min(low, load(values + i));
    high = hn::Max(high, load(values + i));
  }
  Bounds bounds = {hn::GetLane(hn::MinOfLanes(kF, low)), hn::GetLane(hn::MaxOfLanes(kF, high))};
  for (std::int64_t i = whole; i < count; ++i) {
    bounds = {least(bounds.low, values[i]), most(bounds.high, values[i])};
  }
  return bounds;
}

/// keys[i] in [0, count), ascending with values[i]. The least and greatest values get different
/// keys.
void find_buckets(const float* values, std::int64_t count, Bounds bounds, std::uint32_t* keys) {
  // An exact scaling first, so that the range neither overflows nor is flushed to zero.
  const float largest = most(-bounds.low, bounds.high);
  const float unit = largest > 0x1p60F ? 0x1p-64F : (largest < 0x1p-60F ? 0x1p80F : 1);
  const float low = bounds.low * unit;
  const V density = splat(static_cast<float>(count) / (bounds.high * unit - low));
  const VI last = hn::Set(kI, static_cast<std::int32_t>(count - 1));
  for (std::int64_t i = 0; i < count; i += kLanes) {
    const V place = hn::Mul(hn::Sub(hn::Mul(load(values + i), splat(unit)), splat(low)), density);
    hn::StoreU(hn::BitCast(kU, hn::Min(hn::ConvertTo(kI, place), last)), kU, keys + i);
  }
}

class Sorter {
 public:
  explicit Sorter(const SortScratch& scratch) : scratch_(scratch) {}

  /// Leaves the values in scratch, each less than `reach()` from its final place.
  void distribute_all(const float* values, std::int64_t count, float* spare) {
    if (!distribute(values, count, 0)) std::memcpy(scratch_.values, values, count * sizeof(float));
    while (pending_ > 0) {
      const std::uint32_t size = scratch_.pending[--pending_];
      const std::uint32_t start = scratch_.pending[--pending_];
      std::memcpy(spare, scratch_.values + start, size * sizeof(float));
      distribute(spare, size, start);
    }
  }

  [[nodiscard]] std::int64_t reach() const { return reach_; }

 private:
  /// Into scratch from `start` on. Does nothing, and says so, if all values are equal.
  bool distribute(const float* values, std::int64_t count, std::uint32_t start) {
    const Bounds bounds = bounds_of(values, count);
    if (!(bounds.low < bounds.high)) return false;
    std::uint32_t* keys = scratch_.keys;
    std::uint32_t* counts = scratch_.counts;
    find_buckets(values, count, bounds, keys);
    std::memset(counts, 0, count * sizeof(std::uint32_t));
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < count; ++i) ++counts[keys[i]];
    std::uint32_t reach = reach_;
#pragma GCC unroll 4
    for (std::int64_t bucket = 0; bucket < count; ++bucket) {
      const std::uint32_t size = counts[bucket];
      if (size > reach) [[unlikely]] {
        if (size <= kCrowded) {
          reach = size;
        } else {
          scratch_.pending[pending_++] = start;
          scratch_.pending[pending_++] = size;
        }
      }
      counts[bucket] = start;
      start += size;
    }
    reach_ = reach;
    float* placed = scratch_.values;
#pragma GCC unroll 4
    for (std::int64_t i = 0; i < count; ++i) placed[counts[keys[i]]++] = values[i];
    return true;
  }

  SortScratch scratch_;
  std::int64_t pending_ = 0;
  std::uint32_t reach_ = 1;
};

}  // namespace

void sort(const float* values, std::int64_t count, float* sorted, const SortScratch& scratch) {
  Sorter sorter(scratch);
  sorter.distribute_all(values, count, sorted);
  float* near = scratch.values;
  const std::int64_t reach = sorter.reach();
  for (std::int64_t i = 0; i < reach + kLanes; ++i) {
    near[-1 - i] = -__builtin_inff();
    near[count + i] = __builtin_inff();
  }
  // A true comparison is -1 as an integer.
  const auto when = [](auto mask)
                        SPANSTEP_LAMBDA { return hn::BitCast(kI, hn::VecFromMask(kF, mask)); };
  std::uint32_t* places = scratch.keys;
  for (std::int64_t i = 0; i < count; i += kLanes) {
    const V x = load(near + i);
    VI place = hn::Iota(kI, static_cast<std::int32_t>(i));
    for (std::int64_t distance = 1; distance < reach; ++distance) {
      place = hn::Add(place, hn::Sub(when(hn::Lt(x, load(near + i - distance))),
                                     when(hn::Lt(load(near + i + distance), x))));
    }
    hn::StoreU(hn::BitCast(kU, place), kU, places + i);
  }
#pragma GCC unroll 4
  for (std::int64_t i = 0; i < count; ++i) sorted[places[i]] = near[i];
}

}  // namespace spanstep::internal::kernels::SPANSTEP_ISA
