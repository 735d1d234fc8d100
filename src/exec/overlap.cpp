#include "exec/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>

#include "base/memory.h"

namespace spanstep::internal {
namespace {

/// Decides whether a sum of strides, each taken 0 to `most` times, can equal a target.
class StrideSums {
 public:
  void add(std::int64_t stride, std::int64_t most) {
    if (most <= 0 || stride == 0) return;
    stride = std::abs(stride);
    std::size_t place = 0;
    while (place < count_ && terms_[place].stride > stride) ++place;
    if (place < count_ && terms_[place].stride == stride) {
      terms_[place].most += most;
      return;
    }
    for (std::size_t i = count_++; i > place; --i) terms_[i] = terms_[i - 1];
    terms_[place] = {stride, most};
  }

  bool reach(std::int64_t target) { return reach(0, target); }

 private:
  struct Term {
    std::int64_t stride = 0;
    std::int64_t most = 0;
  };

  // Largest stride first: for nested layouts that leaves a candidate or two at each level.
  bool reach(std::size_t first, std::int64_t target) {
    if (first == count_ || target <= 0) return target == 0;
    const Term term = terms_[first];
    std::int64_t rest = 0;
    std::int64_t divisor = term.stride;
    for (std::size_t i = first + 1; i < count_; ++i) {
      rest += terms_[i].stride * terms_[i].most;
      divisor = std::gcd(divisor, terms_[i].stride);
    }
    if (target % divisor != 0) return false;
    const std::int64_t fewest = divide_up(std::max<std::int64_t>(target - rest, 0), term.stride);
    for (std::int64_t n = std::min(term.most, target / term.stride); n >= fewest; --n) {
      if (--budget_ < 0 || reach(first + 1, target - n * term.stride)) return true;
    }
    return false;
  }

  std::array<Term, 7> terms_ = {};
  std::size_t count_ = 0;
  std::int64_t budget_ = 1 << 24;
};

}  // namespace

AddressRange address_range(const ConstView& view) {
  if (view.data == nullptr || view.size() == 0) return {};
  const auto address = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(view.data));
  AddressRange range = {address, address + size_of(view.dtype)};
  for (int axis = 0; axis < view.rank; ++axis) {
    const std::int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * size_of(view.dtype);
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

bool overlaps(const ConstView& a, const ConstView& b) {
  const AddressRange first = address_range(a);
  const AddressRange second = address_range(b);
  if (!first.meets(second)) return false;
  // A byte of `a`, counted up from its first, is a byte of `b`, counted down from its last.
  StrideSums sums;
  for (const ConstView* view : {&a, &b}) {
    for (int axis = 0; axis < view->rank; ++axis) {
      if (view->shape[axis] == 1) continue;
      sums.add(view->strides[axis] * size_of(view->dtype), view->shape[axis] - 1);
    }
    sums.add(1, size_of(view->dtype) - 1);
  }
  return sums.reach(second.end - 1 - first.begin);
}

bool overlaps_itself(const ConstView& view) {
  if (view.size() == 0) return false;
  // Two elements first differ on some axis: there the index moves forward, on later axes either
  // way.
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) continue;
    StrideSums sums;
    sums.add(view.strides[axis], view.shape[axis] - 2);
    std::int64_t target = -std::abs(view.strides[axis]);
    for (int later = axis + 1; later < view.rank; ++later) {
      const std::int64_t most = view.shape[later] - 1;
      sums.add(view.strides[later], 2 * most);
      target += std::abs(view.strides[later] * most);
    }
    if (sums.reach(target)) return true;
  }
  return false;
}

}  // namespace spanstep::internal
