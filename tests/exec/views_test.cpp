#include <random>
#include <set>

#include "exec/grid.h"
#include "exec/overlap.h"
#include "support/catch.h"

namespace test {
namespace {

using namespace spanstep;
using namespace spanstep::internal;

std::multiset<const std::byte*> bytes_of(const ConstView& view) {
  std::multiset<const std::byte*> bytes;
  const Tiling elements(extent_of(view), {1, 1, 1});
  for (std::int64_t i = 0; i < elements.count(); ++i) {
    const std::byte* start = grid_of(view).address(elements.box(i).first);
    for (int byte = 0; byte < size_of(view.dtype); ++byte) bytes.insert(start + byte);
  }
  return bytes;
}

TEST_CASE("overlap is decided exactly for random strides") {
  std::vector<float> memory(1000);
  std::mt19937 random(1);
  const auto any_view = [&] {
    View view(memory.data() + 490 + random() % 20, DType(random() % 2),
              1 + static_cast<int>(random() % 3), {}, {});
    for (int axis = 0; axis < view.rank; ++axis) {
      view.shape[axis] = 1 + static_cast<int>(random() % 4);
      view.strides[axis] = static_cast<int>(random() % 41) - 20;
    }
    return view;
  };
  for (int round = 0; round < 3000; ++round) {
    const View a = any_view();
    const View b = any_view();
    const auto first = bytes_of(a);
    const auto second = bytes_of(b);
    CHECK(overlaps_itself(a) == (std::ranges::adjacent_find(first) != first.end()));
    CHECK(overlaps(a, b) ==
          std::ranges::any_of(first, [&](auto* byte) { return second.contains(byte); }));
  }
}

TEST_CASE("large interleaved views are told apart") {
  float origin = 0;
  const View even = strided(&origin, 2, {1 << 20, 1 << 18}, {1 << 19, 2});
  View odd = even;
  odd.data = &origin + 1;
  CHECK(!overlaps(even, odd));
  CHECK(!overlaps_itself(even));
  CHECK(overlaps(even, even.transposed()));
}

TEST_CASE("boxes cover an extent once, within the bound on their count") {
  for (const Extents& extent : {Extents{1, 1, 1}, Extents{3, 5, 32769}, Extents{7, 3, 16385},
                                Extents{9000, 2, 3}, Extents{5, 129, 257}}) {
    const Tiling tiling = Tiling::of_volume(extent);
    std::int64_t covered = 0;
    for (std::int64_t i = 0; i < tiling.count(); ++i) covered += volume(tiling.box(i).size);
    CHECK(covered == volume(extent));
    CHECK(volume(tiling.tile()) <= kBoxValues);
    CHECK(tiling.count() <= Tiling::most_boxes(covered));
  }
}

TEST_CASE("a slice must lie within its view") {
  std::array<float, 6> values = {};
  const View view = matrix(values.data(), 2, 3);
  CHECK(view.slice(1, 1, 2).data == &values[1]);
  CHECK(view.transposed().slice(1, 1, 1).data == &values[3]);
  check_error([&] { static_cast<void>(view.slice(2, 0, 1)); }, {"axis is 2"});
  check_error([&] { static_cast<void>(view.slice(1, 2, 2)); }, {"2 entries from 2", "side of 3"});
}

}  // namespace
}  // namespace test
