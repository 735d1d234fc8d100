// Parameters are cut into grains, and each grain, the heaviest first, goes to the rank where it
// adds least to the sum of the squared shares of time and of state.
#include "shard/plan.h"

#include <numeric>

#include "engine/definition.h"
#include "exec/float_mode.h"
#include "exec/views.h"

namespace spanstep::internal {
namespace {

/// A rank's share is about this many grains, which bounds the imbalance where rules allow cuts.
constexpr double kGrainsPerRank = 32;
constexpr std::int64_t kLeastGrainValues = 1024;

struct Burden {
  double time = 0;
  double state = 0;

  void add(const Burden& other, double times) {
    time += other.time * times;
    state += other.state * times;
  }
};

/// The smallest parts that the rule can step alone, given that each is one row-major run.
Extents atom_of(const Rule& rule, const Extents& whole) {
  constexpr std::int64_t kLongRow = 16384;
  const RuleDefinition& definition = definition_of(rule);
  switch (definition.needs(rule).whole) {
    case RuleNeeds::Whole::element:
      return {1, 1, whole[2] > kLongRow ? kLeastGrainValues : whole[2]};
    case RuleNeeds::Whole::part_of_matrix:
      return {1, definition.unit_rows(rule, whole), whole[2]};
    case RuleNeeds::Whole::parameter:
      break;
  }
  return whole;
}

struct Item {
  explicit Item(const ParamSpec& spec) : whole(extent_of(spec.weights)) {
    const State state(spec.rule, spec.weights, spec.precision);
    check_fit(spec.rule, spec.weights, {});
    if (volume(whole) == 0) return;
    atoms = Tiling(whole, atom_of(spec.rule, whole));
    for (const auto& [name, view] : state.tensors()) {
      per_value.state += static_cast<double>(view.size() * size_of(view.dtype));
    }
    per_value.state /= static_cast<double>(volume(whole));
    per_value.time = definition_of(spec.rule).cost(spec.rule, whole);
  }

  /// Also turns `per_value` into shares of the total.
  void choose_grain(const Burden& total, int ranks) {
    if (volume(whole) == 0) return;
    per_value = {per_value.time / total.time, total.state > 0 ? per_value.state / total.state : 0};
    const double wanted = 1 / (kGrainsPerRank * ranks * std::max(per_value.time, per_value.state));
    const auto values = static_cast<std::int64_t>(std::min(wanted, 0x1p62));
    grain_atoms = std::clamp<std::int64_t>(
        std::max(values, kLeastGrainValues) / (volume(whole) / atoms.count()), 1, atoms.count());
    grain.add(per_value, static_cast<double>(start_of(1)));
  }

  [[nodiscard]] std::int64_t grains() const { return divide_up(atoms.count(), grain_atoms); }

  /// The row-major index at which a grain starts.
  [[nodiscard]] std::int64_t start_of(std::int64_t number) const {
    if (number >= grains()) return volume(whole);
    return row_major_index(whole, atoms.box(number * grain_atoms).first);
  }

  Extents whole;
  Tiling atoms;
  Burden per_value;
  std::int64_t grain_atoms = 1;
  Burden grain;
};

/// How many of the item's grains each rank takes.
std::vector<std::int64_t> deal(const Item& item, std::vector<Burden> loads) {
  std::vector<std::int64_t> counts(loads.size());
  for (std::int64_t number = 0; number < item.grains(); ++number) {
    const auto lightest = std::ranges::min_element(loads, {}, [&](const Burden& load) {
      return load.time * item.grain.time + load.state * item.grain.state;
    });
    lightest->add(item.grain, 1);
    ++counts[lightest - loads.begin()];
  }
  return counts;
}

}  // namespace

std::vector<Shard> plan_more_shards(std::span<const ParamSpec> params, int ranks,
                                    std::span<const Shard> earlier) {
  check("plan_shards", {{"ranks", &ranks, between(1, kMaxRanks)}});
  const FloatMode mode;
  std::vector<Item> items(params.begin(), params.end());
  Burden total;
  for (const Item& item : items) total.add(item.per_value, static_cast<double>(volume(item.whole)));
  for (Item& item : items) item.choose_grain(total, ranks);

  std::vector<Burden> loads(ranks);
  const auto charge = [&](const Shard& shard) {
    loads[shard.rank].add(items[shard.param].per_value, static_cast<double>(volume(shard.size)));
  };
  std::ranges::for_each(earlier, charge);

  const std::int64_t first_new = earlier.empty() ? 0 : earlier.back().param + 1;
  std::vector<std::int64_t> order(items.size() - first_new);
  std::iota(order.begin(), order.end(), first_new);
  std::ranges::sort(order, {}, [&](std::int64_t param) {
    return std::pair(-items[param].grain.time - items[param].grain.state, param);
  });

  std::vector<Shard> shards;
  for (const std::int64_t param : order) {
    const Item& item = items[param];
    // Even an empty parameter may have state.
    if (item.grains() == 0) shards.push_back({param, 0, item.whole, {}, item.whole});
    const std::vector<std::int64_t> counts = deal(item, loads);
    std::int64_t next = 0;
    for (int rank = 0; rank < ranks; next += counts[rank++]) {
      for_each_run(item.whole, item.start_of(next), item.start_of(next + counts[rank]),
                   [&](const Box& box) {
                     shards.push_back({param, rank, item.whole, box.first, box.size});
                     charge(shards.back());
                   });
    }
  }
  std::ranges::sort(shards, {},
                    [](const Shard& shard) { return std::pair(shard.param, shard.first); });
  return shards;
}

void check_shard(const Rule& rule, const ConstView& weights, const Shard& shard,
                 std::string_view name) {
  const Subject subject = {"shard", name};
  const ConstView whole(nullptr, weights.dtype, 3, shard.whole, {});
  check_shape(whole, subject, Float64::taken);
  static_cast<void>(shard.of(whole));
  if (extent_of(weights) != shard.size) {
    fail(subject, ": its size is ", shape_text(shard.size), ", but the weights' shape is ",
         shape_text(weights));
  }
  check_rank(rule, weights, name);
  check_fit(rule, whole, name);
  if (volume(shard.size) == 0) return;
  if (definition_of(rule).needs(rule).whole == RuleNeeds::Whole::element) return;
  const Extents atom = atom_of(rule, shard.whole);
  for (int axis = 0; axis < 3; ++axis) {
    const std::int64_t end = shard.first[axis] + shard.size[axis];
    if (shard.first[axis] % atom[axis] != 0 || (end % atom[axis] != 0 && end < shard.whole[axis])) {
      fail(subject, ": ", shape_text(shard.size), " from ", shape_text(shard.first),
           " cuts the parts of ", shape_text(atom), " that ", name_of(rule), " needs whole");
    }
  }
}

}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

std::vector<Shard> plan_shards(std::span<const ParamSpec> params, int ranks) {
  return plan_more_shards(params, ranks, {});
}

void detail::check_whole(const ConstView& view, const Extents& whole) {
  check_shape(view, {"shard"}, Float64::taken);
  if (extent_of(view) != whole) {
    fail("shard: it is a part of ", shape_text(whole), ", but the view's shape is ",
         shape_text(view));
  }
}

}  // namespace spanstep
