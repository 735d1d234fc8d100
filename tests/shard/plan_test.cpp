#include <numeric>

#include "support/catch.h"
#include "support/trial.h"

namespace test {
namespace {

using namespace spanstep;

ConstView shaped(const Shape& shape) {
  ConstView view(nullptr, DType::f32, static_cast<int>(shape.size()), {}, {});
  std::ranges::copy(shape, view.shape.begin());
  return view;
}

/// With a stack for each kind of matrix, as in llm.c, or with every layer by itself.
std::vector<ParamSpec> gpt2_small(const Rule& matrices, const Rule& rest, bool stacked) {
  std::vector<ParamSpec> params = {{rest, shaped({50257, 768})}, {rest, shaped({1024, 768})}};
  for (int layer = 0; layer < (stacked ? 1 : 12); ++layer) {
    const std::int64_t count = stacked ? 12 : 1;
    for (const auto& [rows, columns] :
         {std::pair{2304, 768}, {768, 768}, {3072, 768}, {768, 3072}}) {
      params.push_back({matrices, shaped({count, rows, columns})});
      params.push_back({rest, shaped({count * rows})});
    }
    for (int norm = 0; norm < 4; ++norm) params.push_back({rest, shaped({count * 768})});
  }
  for (int norm = 0; norm < 2; ++norm) params.push_back({rest, shaped({768})});
  return params;
}

/// The largest rank's part of the total, times the number of ranks.
template <class Measure>
double imbalance(const std::vector<ParamSpec>& params, int ranks, Measure measure) {
  std::vector<double> loads(ranks);
  for (const Shard& shard : plan_shards(params, ranks)) {
    const ParamSpec& param = params[shard.param];
    loads[shard.rank] += static_cast<double>(measure(param.rule, shard.of(param.weights)));
  }
  return std::ranges::max(loads) * ranks / std::accumulate(loads.begin(), loads.end(), 0.0);
}

std::size_t state_bytes(const Rule& rule, const ConstView& part) {
  return State(rule, part).bytes();
}

TEST_CASE("no rank of four holds more than 1.15 quarters of GPT-2 small's state") {
  for (const auto& [name, rule] : all_rules()) {
    for (const bool stacked : {false, true}) {
      const bool uncut =
          std::holds_alternative<AdamCM>(rule) || std::holds_alternative<CriticalMomenta>(rule);
      if (stacked && uncut) continue;
      INFO(name << (stacked ? ", stacked" : ""));
      CHECK(imbalance(gpt2_small(rule, AdamW{}, stacked), 4, state_bytes) <= 1.15);
    }
  }
}

TEST_CASE("Muon's matrices are spread evenly as well") {
  const auto muon_values = [](const Rule& rule, const ConstView& part) {
    return std::holds_alternative<Muon>(rule) ? part.size() : 0;
  };
  for (const int ranks : {2, 4, 8}) {
    CHECK(imbalance(gpt2_small(Muon{}, AdamW{}, false), ranks, muon_values) <= 1.1);
  }
  CHECK(imbalance(gpt2_small(AdamW{}, AdamW{}, true), 256, state_bytes) <= 1.05);
}

TEST_CASE("a parameter under AdamCM stays whole, however large") {
  const std::vector<ParamSpec> params = gpt2_small(AdamCM{}, AdamCM{}, false);
  const std::vector<Shard> shards = plan_shards(params, 4);
  REQUIRE(shards.size() == params.size());
  // The embedding is 31% of the model, and its rank gets nothing else.
  CHECK(std::ranges::count(shards, shards[0].rank, &Shard::rank) == 1);
}

TEST_CASE("the stateless call on each shard in turn gives the bits of the whole") {
  for (const auto& [name, rule] : all_rules()) {
    for (const Shape& shape : shapes_for(rule)) {
      INFO(name << ", " << count_of(shape) << " values");
      const Trial trial = {.rule = rule, .shape = shape, .steps = 2};
      const Tensor weights(shape, trial.start());
      const std::vector<ParamSpec> params = {{rule, weights.view}};
      std::int64_t next = 0;
      for (const Shard& shard : plan_shards(params, 7)) {
        CHECK((shard.first[0] * shard.whole[1] + shard.first[1]) * shard.whole[2] +
                  shard.first[2] ==
              next);
        const View part = shard.of(weights.view);
        next += part.size();
        State state(rule, part);
        std::vector<std::byte> memory(state.bytes());
        state.place(memory);
        const UpdateOptions options = {.threads = 1, .shard = &shard};
        std::vector<std::byte> scratch(scratch_bytes(rule, part, options));
        for (int step = 0; step < trial.steps; ++step) {
          const Tensor gradient(shape, trial.gradient(step));
          CHECK(update(rule, part, shard.of(gradient.view), state, scratch, step + 1, options));
        }
      }
      CHECK(next == count_of(shape));
      CHECK(same_bits(weights.values(), trial.run()));
    }
  }
}

TEST_CASE("a shard that cuts what its rule needs whole is refused") {
  const auto refused = [](const Rule& rule, Shard shard, const std::string& cause) {
    const ConstView part = shaped({shard.size[1], shard.size[2]});
    check_error([&] { scratch_bytes(rule, part, {.shard = &shard}); }, {cause});
  };
  const Shard rows = {.whole = {1, 64, 8}, .first = {0, 16, 0}, .size = {1, 16, 8}};
  refused(Muon{.head_splits = 2}, rows, "parts of [1, 32, 8] that muon needs whole");
  refused(TiledMuon{}, rows, "tiled_muon needs whole");
  refused(AdamCM{}, rows, "adam_cm needs whole");
  refused(Rmnp{}, {.whole = {1, 4, 8}, .size = {1, 1, 4}}, "rmnp needs whole");
  refused(AdamW{}, {.whole = {1, 4, 8}, .first = {0, 4, 0}, .size = {1, 1, 8}}, "slice");
  check_error(
      [&] {
        scratch_bytes(AdamW{}, shaped({64, 8}), {.shard = &rows});
      },
      {"its size is [1, 16, 8]"});
  check_error([&] { static_cast<void>(rows.of(shaped({65, 8}))); }, {"a part of [1, 64, 8]"});
  check_error([] { plan_shards({}, 0); }, {"ranks is 0"});
  check_error(
      [] {
        plan_shards(std::vector<ParamSpec>{{Muon{}, shaped({5})}}, 2);
      },
      {"needs a matrix"});
}

}  // namespace
}  // namespace test
