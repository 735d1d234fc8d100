#include <cmath>
#include <set>

#include "engine/definition.h"
#include "engine/options.h"
#include "optimizer/recipe_json.h"
#include "support/catch.h"
#include "support/trial.h"

namespace test {
namespace {

using namespace spanstep;
using namespace spanstep::internal;

/// Sets each number of a copy of `good` to each bad value in turn.
template <class Options, class Use>
void check_every_number(const Options& good, Use use) {
  Options options = good;
  for (const Field& field : fields_of(options)) {
    const std::string name = std::string(field.name) + " is ";
    if (double* const* real = std::get_if<double*>(&field.target)) {
      for (const double bad : {field.range.low - 1, double{NAN}, double{INFINITY}, 1e39}) {
        const double before = std::exchange(**real, bad);
        check_error([&] { use(options); }, {name, "must be"});
        **real = before;
      }
    } else if (std::int64_t* const* whole = std::get_if<std::int64_t*>(&field.target)) {
      const std::int64_t before = std::exchange(**whole, -1);
      check_error([&] { use(options); }, {name + "-1"});
      **whole = before;
    }
  }
}

TEST_CASE("every numeric option of every rule and recipe is checked, and nothing changes") {
  for (const NamedRule& named : all_rules()) {
    Rig rig({named.rule, {6, 5}});
    check_every_number(named.rule, [&](const Rule& rule) { rig.optimizer.add_group(rule); });
    check_every_number(named.rule,
                       [&](const Rule& rule) { rig.optimizer.set_rule(rig.group, rule); });
    check_every_number(StepOptions(),
                       [&](const StepOptions& options) { rig.optimizer.step(options); });
    CHECK(rig.optimizer.group_count() == 1);
    rig.advance(0, 4);
    CHECK(same_bits(rig.weights.values(), rig.trial.run()));
  }
  Optimizer optimizer;
  for (const Recipe& recipe : std::vector<Recipe>{
           recipes::HybridMuonAdamW{}, recipes::RMNPGrouped{}, recipes::AdaptiveRowTAdamW{},
           recipes::OfficialMuonWithAuxAdam{}, recipes::AdamCM{}}) {
    check_every_number(recipe, [&](const Recipe& options) { optimizer.add_recipe(options); });
  }
  CHECK(optimizer.group_count() == 0);
}

TEST_CASE("a message gives the option, its value and its range") {
  check_error([] { validate(AdamW{.beta2 = 1}); }, {"adamw: beta2 is 1, but must be in [0, 1)"});
  check_error([] { validate(RowBlendAdamW{.row_blend = 1.0000001}); }, {"row_blend is 1.0000001"});
  check_error([] { validate(TiledMuon{.tile_size = 0}); },
              {"tile_size is 0, but must be at least 1"});
  check_error([] { validate(AdamCM{.buffer_capacity = 0}); }, {"buffer_capacity is 0"});
  check_error([] { validate(AdamW{.eps_mode = EpsMode(7)}); }, {"eps_mode is 7", "corrected, raw"});
  check_error([] { rules_of(recipes::AdamCM{.betas = {0.9, 2}}); }, {"AdamCM: betas is 2"});
  check_error([] { Optimizer({.max_grad_norm = 0.0}); }, {"max_grad_norm is 0", "above 0"});
  check_error([] { Optimizer({.threads = -1}); }, {"threads is -1"});
  check_error([] { Optimizer().add_group(AdamW{}, {DType::f16}); }, {"state_dtype", "f32, bf16"});
  const Isa foreign = available_isas().back() == Isa::neon ? Isa::avx2 : Isa::neon;
  check_error([&] { Optimizer({.isa = foreign}); }, {name_of(foreign), "baseline"},
              ErrorCode::unsupported);
}

TEST_CASE("a bad parameter is refused by name, and is not registered") {
  Values w(24);
  Values g(24);
  Values other(24);
  Optimizer optimizer;
  const GroupId muon = optimizer.add_group(Muon{.head_splits = 4});
  const GroupId adamw = optimizer.add_group(AdamW{});
  optimizer.add(adamw, "taken", other);
  const auto refuses = [&](GroupId group, std::string_view name, const View& weights,
                           const Gradient& gradient, std::initializer_list<std::string> parts) {
    check_error([&] { optimizer.add(group, name, weights, gradient); }, parts);
    CHECK(optimizer.param_count() == 1);
  };
  float* null = nullptr;
  refuses(muon, "w", w, g, {"\"w\"", "muon needs a matrix", "[24]"});
  refuses(muon, "w", matrix(w.data(), 6, 4), {}, {"\"w\"", "head_splits is 4", "6 rows"});
  refuses(adamw, "w", matrix(w.data(), 6, 4), matrix(g.data(), 4, 6),
          {"gradient of \"w\"", "[4, 6]", "[6, 4]"});
  refuses(adamw, "w", matrix(w.data(), 6, 4), g, {"[24]", "[6, 4]"});
  refuses(adamw, "w", flat(null, 3), {}, {"weights of \"w\"", "null pointer"});
  refuses(adamw, "w", w, flat(null, 24), {"gradient of \"w\"", "null pointer"});
  refuses(adamw, "w", w, w, {"gradient of \"w\"", "shares memory"});
  refuses(adamw, "w", flat(w.data(), -2), {}, {"negative"});
  refuses(adamw, "w", View(), {}, {"rank is 0"});
  refuses(adamw, "w", View(w.data(), DType(9), 1, {2}, {1}), {}, {"dtype is 9"});
  refuses(adamw, "w", View(reinterpret_cast<char*>(w.data()) + 1, DType::f32, 1, {2}, {1}), {},
          {"not aligned"});
  refuses(adamw, "w", stack(w.data(), 1LL << 31, 1LL << 31, 1LL << 33), {}, {"more than 2^44"});
  refuses(adamw, "w", strided(w.data(), 1, {3}, {1LL << 62}), {}, {"spans more than 2^44"});
  refuses(adamw, "w", strided(w.data(), 2, {3, 4}, {3, 1}), {}, {"\"w\"", "overlaps itself"});
  refuses(adamw, "w", flat(other.data() + 23, 1), {}, {"\"w\"", "\"taken\"", "share memory"});
  refuses(adamw, "taken", w, g, {"\"taken\"", "already registered"});
  refuses(adamw, "", w, g, {"name has 0 bytes"});
  for (const std::string_view name :
       {std::string_view("a\xFF"), std::string_view("a\0b", 3), std::string_view("a\xC0\x80"),
        std::string_view("a\xED\xA0\x80"), std::string_view("a\xE2\x82")}) {
    refuses(adamw, name, w, g, {"UTF-8", "byte 1"});
  }
  refuses(GroupId(2), "w", w, g, {"group id is 2", "2 groups"});
  check_error([&] { optimizer.set_grad(ParamId(-1), g); }, {"parameter id is -1"});
  CHECK(optimizer.add(adamw, "w\xE2\x82\xAC\xF0\x9F\x98\x80", w, g) == ParamId(1));
}

TEST_CASE("a change that does not suit the registered parameters is refused") {
  Rig muon({Muon{}, {6, 5}});
  const Tensor wrong({5, 6});
  check_error([&] { muon.optimizer.set_rule(muon.group, AdamW{}); },
              {"muon", "cannot become adamw"});
  check_error([&] { muon.optimizer.set_rule(muon.group, Muon{.head_splits = 4}); },
              {"\"w\"", "head_splits"});
  check_error([&] { muon.optimizer.set_grad(muon.param, wrong.view); }, {"[5, 6]"});
  check_error([&] { muon.optimizer.set_weights(muon.param, wrong.view); },
              {"shape is [5, 6]", "[6, 5]"});
  check_error([&] { muon.optimizer.set_output(muon.param, muon.weights.view); },
              {"output", "shares memory"});
  check_error([&] { muon.optimizer.set_options({.threads = -2}); }, {"threads"});
  muon.advance(0, 4);
  CHECK(same_bits(muon.weights.values(), muon.trial.run()));

  Rig buffered({AdamCM{}, {4}});
  check_error([&] { buffered.optimizer.set_rule(buffered.group, AdamCM{.buffer_capacity = 3}); },
              {"buffer_capacity"});
  check_error([&] { static_cast<void>(buffered.optimizer.state(buffered.param)["m"]); },
              {"\"m\"", "exp_avg"});
}

TEST_CASE("state that cannot be allocated is an error") {
  Values w(1);
  Optimizer optimizer;
  const GroupId group = optimizer.add_group(AdamW{});
  check_error([&] { optimizer.add(group, "vast", flat(w.data(), 1LL << 42)); },
              {"state of \"vast\""}, ErrorCode::out_of_memory);
  CHECK(optimizer.param_count() == 0);
}

TEST_CASE("the suites that run over all rules leave none out") {
  std::set<std::size_t> kinds;
  for (const NamedRule& named : all_rules()) kinds.insert(named.rule.index());
  CHECK(kinds.size() == std::variant_size_v<Rule>);
}

}  // namespace
}  // namespace test
