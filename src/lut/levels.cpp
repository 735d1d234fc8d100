#include "lut/levels.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "lut/lut_kernels.h"

namespace spanstep::internal {
namespace {

/// The least squared error of the first values in k cells, from that in k - 1. The start of the
/// last cell never moves back as values are added, so halving the range bounds each search.
class Partitioner {
 public:
  Partitioner(std::span<const float> sorted, const OptimalScratch& scratch)
      : sorted_(sorted), s_(scratch) {
    // Outward from the value nearest zero, so that neither an offset nor an outlier swallows
    // digits.
    const std::size_t middle =
        std::ranges::min_element(sorted, {}, [](float x) { return std::abs(x); }) - sorted.begin();
    const double center = sorted[middle];
    s_.sums[middle] = s_.squares[middle] = 0;
    for (std::size_t i = middle; i < sorted.size(); ++i) link(i, i + 1, sorted[i] - center, 1);
    for (std::size_t i = middle; i > 0; --i) link(i, i - 1, sorted[i - 1] - center, -1);
  }

  [[nodiscard]] double cost(std::size_t begin, std::size_t end) const {
    if (sorted_[begin] == sorted_[end - 1]) return 0;
    const double sum = s_.sums[end] - s_.sums[begin];
    return s_.squares[end] - s_.squares[begin] - sum * sum / static_cast<double>(end - begin);
  }

  /// For ends in [first, last], whose last cells start in [earliest, latest].
  void extend(std::size_t cells, std::size_t first, std::size_t last, std::size_t earliest,
              std::size_t latest) const {
    if (first > last) return;
    const std::size_t end = (first + last) / 2;
    const double* before = s_.costs[cells % 2];
    double least = std::numeric_limits<double>::infinity();
    std::size_t best = earliest;
    for (std::size_t begin = earliest; begin <= std::min(latest, end - 1); ++begin) {
      const double total = before[begin] + cost(begin, end);
      if (total < least) {
        least = total;
        best = begin;
      }
    }
    s_.costs[(cells + 1) % 2][end] = least;
    start(cells, end) = static_cast<std::uint32_t>(best);
    extend(cells, first, end - 1, earliest, best);
    extend(cells, end + 1, last, best, latest);
  }

  [[nodiscard]] std::uint32_t& start(std::size_t cells, std::size_t end) const {
    return s_.starts[(cells - 1) * (sorted_.size() + 1) + end];
  }

 private:
  void link(std::size_t from, std::size_t to, double x, double sign) const {
    s_.sums[to] = s_.sums[from] + sign * x;
    s_.squares[to] = s_.squares[from] + sign * x * x;
  }

  std::span<const float> sorted_;
  const OptimalScratch& s_;
};

}  // namespace

void quantile_levels(std::span<const float> sorted, std::span<float> levels) {
  const std::size_t last = sorted.size() - 1;
  for (std::size_t i = 0; i < levels.size(); ++i) {
    const float share = static_cast<float>(i) / static_cast<float>(levels.size() - 1);
    const float position = static_cast<float>(last) * share;
    const std::size_t below = std::min(static_cast<std::size_t>(position), last);
    const float fraction = position - std::floor(position);
    const float low = sorted[below];
    const float high = sorted[std::min(below + 1, last)];
    const float gap = high - low;
    if (gap > std::numeric_limits<float>::max()) {
      levels[i] = low * (1 - fraction) + high * fraction;
    } else {
      levels[i] = fraction >= 0.5F ? high - gap * (1 - fraction) : low + gap * fraction;
    }
  }
}

bool distinct_levels(std::span<const float> sorted, std::span<float> levels) {
  auto next = sorted.begin();
  for (float& level : levels) {
    level = next == sorted.end() ? sorted.back() : *next;
    next = std::upper_bound(next, sorted.end(), level);
  }
  return next == sorted.end();
}

/// To 1e-14, by two of Halley's steps. `std::cbrt` would take a tenth of the whole fit.
static double cube_root(double x) {
  if (x == 0) return 0;
  auto root = std::bit_cast<double>(std::bit_cast<std::uint64_t>(x) / 3 + 0x2A9F789300000000);
  for (int step = 0; step < 2; ++step) {
    const double cube = root * root * root;
    root *= (cube + 2 * x) / (2 * cube + x);
  }
  return root;
}

void density_levels(std::span<const float> sorted, std::span<float> levels) {
  // Bins are narrowest in the tails, where the density changes fastest. One of n values and width w
  // deserves levels in proportion to (n / w)^(1/3) w.
  constexpr std::size_t kMostBins = kernels::kMaxLevels + 32;
  const std::size_t bins = levels.size() + 32;
  std::array<std::size_t, kMostBins + 1> edges = {};
  std::array<double, kMostBins> shares = {};
  for (std::size_t i = 0; i < bins; ++i) {
    const double x = static_cast<double>(i + 1) / static_cast<double>(bins);
    const double rank = x * x * x * (10 + x * (6 * x - 15));
    edges[i + 1] = std::min(static_cast<std::size_t>(rank * static_cast<double>(sorted.size())),
                            sorted.size() - 1);
    const double width = double{sorted[edges[i + 1]]} - sorted[edges[i]];
    shares[i] = cube_root(static_cast<double>(edges[i + 1] - edges[i]) * width * width);
  }
  // A gap before an outlier is wide but empty: no bin gets more levels than it has values.
  double per_level = 0;
  for (int round = 0; round < 4; ++round) {
    for (std::size_t i = 0; round > 0 && i < bins; ++i) {
      shares[i] = std::min(shares[i], per_level * static_cast<double>(edges[i + 1] - edges[i]));
    }
    per_level = std::accumulate(shares.begin(), shares.begin() + bins, 0.0) /
                static_cast<double>(levels.size());
  }
  std::size_t bin = 0;
  double into = per_level / 2;
  for (float& level : levels) {
    while (bin + 1 < bins && into >= shares[bin]) into -= shares[bin++];
    const double part = shares[bin] > into ? into / shares[bin] : 1;
    const auto offset =
        static_cast<std::size_t>(part * static_cast<double>(edges[bin + 1] - edges[bin]));
    // Counted from the outer side, so that the most extreme values can be levels.
    level = sorted[std::min(edges[bin] + offset + (2 * bin >= bins ? 1 : 0), edges[bin + 1])];
    into += per_level;
  }
}

OptimalScratch::OptimalScratch(Arena& arena, std::int64_t count, std::int64_t levels)
    : sums(arena.take<double>(count + 1)),
      squares(arena.take<double>(count + 1)),
      costs{arena.take<double>(count + 1), arena.take<double>(count + 1)},
      starts(arena.take<std::uint32_t>(levels * (count + 1))) {}

void optimal_levels(std::span<const float> sorted, std::span<float> levels,
                    const OptimalScratch& scratch) {
  const Partitioner partitioner(sorted, scratch);
  const std::size_t count = sorted.size();
  for (std::size_t end = 1; end <= count; ++end) scratch.costs[0][end] = partitioner.cost(0, end);
  for (std::size_t cells = 2; cells <= levels.size(); ++cells) {
    partitioner.extend(cells, cells == levels.size() ? count : cells, count, cells - 1, count - 1);
  }
  for (std::size_t cells = levels.size(), end = count; cells > 0; --cells) {
    const std::size_t begin = cells == 1 ? 0 : partitioner.start(cells, end);
    const std::span<const float> cell = sorted.subspan(begin, end - begin);
    levels[cells - 1] = static_cast<float>(std::accumulate(cell.begin(), cell.end(), 0.0) /
                                           static_cast<double>(cell.size()));
    end = begin;
  }
}

}  // namespace spanstep::internal
