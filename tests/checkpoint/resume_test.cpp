#include "common/files.h"
#include "support/catch.h"
#include "support/checkpoints.h"
#include "support/golden.h"
#include "support/samples.h"
#include "support/scratch_folder.h"

namespace test {
namespace {

using namespace spanstep;

TEST_CASE("a checkpoint is the same in a file and in memory, and for any layout") {
  const ScratchFolder folder;
  Rig rows({AdamCM{.buffer_capacity = 2}, {300, 250}});
  Rig columns(
      {.rule = rows.trial.rule, .shape = {300, 250}, .weight_layout = Layout::column_major});
  for (Rig* rig : {&rows, &columns}) rig->advance(0, 3);
  columns.optimizer.save(folder.path / "state");
  const std::string file = bench::read_file(folder.path / "state");
  CHECK(bool(std::ranges::equal(std::as_bytes(std::span(file)), saved(rows.optimizer))));
  Bytes small(10);
  check_error([&] { rows.optimizer.save(small); }, {"10 bytes"});
}

TEST_CASE("parameters and groups match by name, in any order") {
  Network first;
  first.add(first.optimizer.add_group(Muon{.lr = 0.5}), "a", {4, 3});
  first.add(first.optimizer.add_group(AdamW{.lr = 0.25}), "b\"\\\n\xC3\xA9.x", {3});
  first.optimizer.step();
  first.optimizer.step_param(ParamId(0));
  Network second;
  second.add(second.optimizer.add_group(AdamW{}), "b\"\\\n\xC3\xA9.x", {3});
  second.add(second.optimizer.add_group(Muon{}), "a", {4, 3});
  second.optimizer.load(saved(first.optimizer), {.keep_options = true});
  CHECK(std::get<Muon>(second.optimizer.rule(GroupId(1))).lr == 0.01);
  second.optimizer.load(saved(first.optimizer));
  CHECK(std::get<Muon>(second.optimizer.rule(GroupId(1))).lr == 0.5);
  CHECK(std::get<AdamW>(second.optimizer.rule(GroupId(0))).lr == 0.25);
  CHECK(second.optimizer.step_count(ParamId(1)) == 2);
  CHECK(read(second.optimizer.state(ParamId(0))["exp_avg"]) ==
        read(first.optimizer.state(ParamId(1))["exp_avg"]));
}

TEST_CASE("the stored checkpoint of version 1 loads whole") {
  // It was saved after these same steps.
  Network expected = version_1_network();
  expected.optimizer.set_options({.max_grad_norm = 2.0, .threads = 1, .seed = 9});
  expected.optimizer.set_rule(
      GroupId(2),
      Muon{.lr = 0.125, .head_splits = 2, .coefficients = std::vector<NsStep>{{1.5, -0.5, 0}}});
  for (int step = 0; step < 3; ++step) expected.optimizer.step();

  Network network = version_1_network();
  CHECK(network.optimizer.load(SPANSTEP_TEST_DATA "/checkpoint_v1.safetensors").loaded == 9);
  CHECK((network.optimizer.options().max_grad_norm == 2 && network.optimizer.options().seed == 9));
  const auto muon = std::get<Muon>(network.optimizer.rule(GroupId(2)));
  CHECK((muon.lr == 0.125 && muon.head_splits == 2 &&
         muon.coefficients == NsCoefficients(std::vector<NsStep>{{1.5, -0.5, 0}})));
  for (std::int64_t id = 0; id < 9; ++id) {
    CHECK(network.optimizer.step_count(ParamId(id)) == 3);
    for (const auto& [label, view] : network.optimizer.state(ParamId(id)).tensors()) {
      CAPTURE(id, std::string(label));
      const double error =
          relative_error(read(view), read(expected.optimizer.state(ParamId(id))[label]), {});
      CHECK(error < (view.dtype == DType::f32 ? 1e-4 : 1e-2));
    }
  }
}

TEST_CASE("state exported from torch.optim.AdamW and Muon loads and continues") {
  const std::vector<GoldenCase> cases = read_golden("torch_continued.safetensors");
  const std::array<std::pair<const char*, Rule>, 2> params = {
      {{"conv.weight", AdamW{.lr = 0.01, .weight_decay = 0.01}},
       {"fc.weight", Muon{.lr = 0.02, .ns_steps = 5}}}};
  Network network;
  for (std::size_t i = 0; i < 2; ++i) {
    const auto& start = cases[i].tensors.at("start");
    const View weights = network.tensors.emplace_back(start.shape, start.values).view;
    const View gradient =
        network.tensors.emplace_back(start.shape, cases[i].tensors.at("grads").values).view;
    const Shape shape = i == 0 ? Shape{4, 2, 3, 3} : start.shape;
    network.optimizer.add_all(
        std::array{NewParam{.group = network.optimizer.add_group(params[i].second),
                            .name = params[i].first,
                            .weights = {weights.data, DType::f32, shape},
                            .gradient = {gradient.data, DType::f32, shape}}});
  }
  network.optimizer.load(SPANSTEP_TEST_DATA "/torch_state.safetensors");
  network.optimizer.step();
  CHECK(network.optimizer.step_count(ParamId(0)) == 6);
  for (std::size_t i = 0; i < 2; ++i) {
    CHECK(relative_error(network.tensors[2 * i].values(), cases[i].tensors.at("end").values,
                         cases[i].tensors.at("start").values) < cases[i].numbers.at("tolerance"));
  }
}

TEST_CASE("files load as other writers make them") {
  // Out of order, padded, with an escaped name, bf16 state, a float step and foreign metadata.
  const std::array<std::uint16_t, 6> data = {0x3F80, 0x4000, 0, 0x40E0, 0xC040, 0x4080};
  for (const std::string metadata :
       {"", R"("__metadata__": {"format": "pt"},)", R"("__metadata__": null,)"}) {
    const Bytes file = safetensors_file(
        R"({"\u00e9.step": {"shape": [], "data_offsets": [4, 8], "dtype": "F32"},)" + metadata +
            "\"\xC3\xA9.exp_avg_sq\": "
            R"({"dtype": "BF16", "shape": [2], "data_offsets": [0, 4]},
        "\u00e9.exp_avg": {"dtype": "BF16", "shape": [1, 2], "data_offsets": [8, 12]}}     )",
        std::as_bytes(std::span(data)));
    Network network;
    network.add(network.optimizer.add_group(AdamW{}), "\xC3\xA9", {2}, DType::bf16);
    network.optimizer.step();
    network.optimizer.load(file);
    CHECK(state_of(network.optimizer) == Values{-3, 4, 1, 2, 0, 0, 7});
  }
}

TEST_CASE("stochastic rounding draws the bits that it drew for the stored checkpoint") {
  StochasticRun fresh;
  fresh.advance(0, 3);
  StochasticRun stored;
  stored.optimizer.load(SPANSTEP_TEST_DATA "/stochastic_v1.safetensors");
  CHECK(same_bits(state_of(stored.optimizer), state_of(fresh.optimizer)));
  CHECK(mean(fresh.weights.values()) == -0x1.c42f14ccccccdp-8);
}

TEST_CASE("moments load between any two precisions") {
  for (const DType from : kDTypes) {
    Rig source({.rule = AdamW{}, .shape = {6, 5}, .weight_type = from});
    source.advance(0, 3);
    for (const DType to : kDTypes) {
      for (const HalfWeights keeping : {HalfWeights::master_copy, HalfWeights::stochastic}) {
        Rig target({AdamW{}, {6, 5}, {}, {.half_weights = keeping}, to});
        CHECK(target.optimizer.load(saved(source.optimizer)).loaded == 1);
        CHECK(read(target.optimizer.state(target.param)["exp_avg_sq"]) ==
              read(source.optimizer.state(source.param)["exp_avg_sq"]));
      }
    }
  }
}

TEST_CASE("a load reports the options that it changes, and one that loads nothing changes none") {
  const Rig source({AdamW{.lr = 0.5}, {3}, {.max_grad_norm = 2.0}});
  Rig target({AdamW{.lr = 0.25}, {3}});
  std::vector<std::string> lines;
  for (const auto& [group, option, before, after] :
       target.optimizer.load(saved(source.optimizer)).changed) {
    lines.insert(lines.end(),
                 {group == target.group ? "group" : "optimizer", option, before, after});
  }
  CHECK(lines == std::vector<std::string>{"group", "lr", "0.25", "0.5", "optimizer",
                                          "max_grad_norm", "null", "2"});
  CHECK(target.optimizer.load(saved(source.optimizer)).changed.empty());

  Network stranger;
  stranger.add(stranger.optimizer.add_group(AdamW{}), "other", {3});
  CHECK(stranger.optimizer.load(saved(source.optimizer), {.partial = true}).loaded == 0);
  CHECK(!stranger.optimizer.options().max_grad_norm);
}

}  // namespace
}  // namespace test
