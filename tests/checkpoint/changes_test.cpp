// Loads into an optimizer that is not like the one that saved: other types, options or rules.
#include <cmath>

#include "support/catch.h"
#include "support/checkpoints.h"

namespace test {
namespace {

using namespace spanstep;

constexpr LoadOptions kWhole = {.weights = true};
constexpr LoadOptions kKeeping = {.keep_options = true, .weights = true};
constexpr LoadOptions kFineTuning = {.partial = true, .keep_options = true, .weights = true};

/// Weights that are all `value`, with gradients of 1.
struct Uniform : Rig {
  explicit Uniform(const Rule& rule, DType dtype = DType::f32, float value = 0,
                   Layout layout = Layout::row_major)
      : Rig({.rule = rule, .shape = {6, 11}, .weight_type = dtype, .weight_layout = layout}) {
    write(weights.view, Values(66, value));
    write(gradient.view, Values(66, 1));
  }

  void steps(int count) {
    while (count-- > 0) optimizer.step();
  }
  [[nodiscard]] Bytes file() const { return saved(optimizer, {.weights = true}); }
  [[nodiscard]] Values average() const {
    const Tensor out(trial.shape);
    optimizer.average(param, out.view);
    return out.values();
  }
};

bool all_near(const Values& values, double expected, double tolerance = 1e-6) {
  return std::ranges::all_of(values, [&](float x) { return std::abs(x - expected) <= tolerance; });
}

/// Another writer's file: each tensor has 6 by 11 equal values, or one if it is a step count.
Bytes foreign_file(const std::vector<std::pair<std::string, float>>& tensors) {
  std::string header;
  Values data;
  for (const auto& [name, value] : tensors) {
    const bool is_count = name.ends_with(".step");
    header += (header.empty() ? "{\"" : ",\"") + name + R"(": {"dtype": "F32", "shape": )" +
              (is_count ? "[]" : "[6, 11]") + R"(, "data_offsets": [)" +
              std::to_string(4 * data.size());
    data.insert(data.end(), is_count ? 1 : 66, value);
    header += ", " + std::to_string(4 * data.size()) + "]}";
  }
  return safetensors_file(header + '}', std::as_bytes(std::span(data)));
}

TEST_CASE("the digits of a master copy pass through any chain of types") {
  const Sgd rule = {.lr = 0.001};
  for (const DType first : kDTypes) {
    Uniform source(rule, first, 1);
    source.steps(1);
    for (const DType second : {DType::f32, DType::bf16, DType::f16, DType::f64}) {
      CAPTURE(first, second);
      Uniform middle(rule, second, 0, Layout::column_major);
      middle.optimizer.load(source.file(), kWhole);
      middle.steps(1);
      Uniform last(rule);
      last.optimizer.load(middle.file(), kWhole);
      CHECK(all_near(last.weights.values(), 0.998));
    }
  }
}

TEST_CASE("weights that the host has overwritten win over their master copy") {
  Uniform source(Sgd{.lr = 0.001}, DType::bf16, 1);
  source.steps(1);
  write(source.weights.view, Values(66, 3));
  Uniform target(Sgd{});
  target.optimizer.load(source.file(), kWhole);
  CHECK(all_near(target.weights.values(), 3, 0));
}

TEST_CASE("float32 weights that have never stepped keep their digits in bf16, and no more state") {
  Uniform half(AdamW{}, DType::bf16);
  half.optimizer.load(foreign_file({{"w", 0.999F}}), kWhole);
  const Bytes file = half.file();
  CHECK(
      std::string_view(reinterpret_cast<const char*>(file.data()), file.size()).find("w.exp_avg") ==
      std::string_view::npos);
  Uniform again(AdamW{}, DType::bf16);
  again.optimizer.load(file, kWhole);
  Uniform full(AdamW{});
  full.optimizer.load(again.file(), kWhole);
  CHECK(all_near(full.weights.values(), 0.999F, 0));
}

TEST_CASE("an average starts or ends on a resume, and the momentum goes on") {
  const Sgd plain = {.lr = 1, .momentum = 0.5};
  const Sgd averaged = {.lr = 1, .momentum = 0.5, .average_decay = 0.9};
  Uniform source(plain);
  source.steps(2);
  Uniform with(averaged);
  CHECK(with.optimizer.load(source.file(), kKeeping).left_out.empty());
  CHECK(all_near(with.average(), -2.5));
  Uniform later(averaged);  // It is saved again before it has started.
  later.optimizer.load(with.file(), kWhole);
  later.steps(1);
  CHECK(all_near(later.weights.values(), -4.25));
  CHECK(all_near(later.average(), -2.675));

  Uniform without(plain);
  without.optimizer.load(later.file(), kKeeping);
  without.steps(1);
  CHECK(all_near(without.weights.values(), -6.125));

  // Without keep_options, the group takes the saved options, and the state that goes with them.
  CHECK(without.optimizer.load(later.file(), kWhole).changed.at(0).option == "average_decay");
  CHECK(all_near(without.average(), -2.675));
  without.optimizer.load(source.file(), kWhole);
  check_error([&] { static_cast<void>(without.average()); }, {"average_decay is off"});
}

TEST_CASE("under another rule a partial load takes the weights, and names the state") {
  Uniform source(AdamW{.lr = 0.001}, DType::bf16, 1);
  source.steps(1);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    Uniform target(Muon{.lr = 0, .average_decay = 0.5}, dtype);
    target.steps(3);
    const LoadReport report = target.optimizer.load(source.file(), kFineTuning);
    REQUIRE(report.left_out.size() == 1);
    CHECK(report.left_out[0].name == "w");
    CHECK(report.left_out[0].reason ==
          "was saved under adamw, but its rule is muon; its weights were loaded, and its state "
          "starts anew");
    CHECK(all_near(target.average(), 0.999));
    CHECK(all_near(read(target.optimizer.state(target.param)["momentum_buffer"]), 0, 0));
    CHECK(target.optimizer.step_count(target.param) == 0);
    check_error([&] { target.optimizer.load(source.file(), kKeeping); }, {"saved under adamw"},
                ErrorCode::mismatch);
  }
}

TEST_CASE("a file of weights alone reports the state that it resets") {
  const Bytes file = foreign_file({{"w", 2}});
  Uniform target(AdamW{});
  CHECK(target.optimizer.load(file, kWhole).left_out.empty());
  target.steps(9);
  check_error([&] { target.optimizer.load(file, {.weights = false}); },
              {"\"w\" has only weights", "option weights"}, ErrorCode::mismatch);
  const LoadReport report = target.optimizer.load(file, kWhole);
  REQUIRE(report.left_out.size() == 1);
  CHECK(report.left_out[0].reason.ends_with("its 9 steps was reset"));
  CHECK(all_near(target.weights.values(), 2, 0));
}

TEST_CASE("PyTorch's state loads from beside its weights, with them or without") {
  std::vector<std::pair<std::string, float>> tensors = {{"fc.weight", 5},
                                                        {"fc.weight.exp_avg", 2},
                                                        {"fc.weight.exp_avg_sq", 3},
                                                        {"fc.weight.step", 4},
                                                        {"frozen.weight", 6}};
  Network network;
  const GroupId group = network.optimizer.add_group(AdamW{.average_decay = 0.5});
  for (const char* name : {"fc.weight", "frozen.weight"}) network.add(group, name, {6, 11});
  const Values before = network.tensors[0].values();
  CHECK(network.optimizer.load(foreign_file(tensors), {.weights = false}).loaded == 2);
  CHECK(network.tensors[0].values() == before);
  CHECK(all_near(read(network.optimizer.state(ParamId(0))["exp_avg_sq"]), 3, 0));
  network.optimizer.load(foreign_file(tensors));
  CHECK(all_near(network.tensors[0].values(), 5, 0));
  tensors.emplace_back("norm.running_mean", 0);
  check_error([&] { network.optimizer.load(foreign_file(tensors)); }, {"\"norm.running_mean\""},
              ErrorCode::mismatch);
}

TEST_CASE("AdEMAMix's state loads as its authors name it") {
  std::vector<std::pair<std::string, float>> tensors = {
      {"w.exp_avg_slow", 1}, {"w.exp_avg_sq", 2}, {"w.step", 3}};
  Uniform target(AdEMAMix{});
  check_error([&] { target.optimizer.load(foreign_file(tensors)); }, {"lacks the tensor exp_avg"},
              ErrorCode::mismatch);
  CHECK(Uniform(AdEMAMix{.beta1 = 0}).optimizer.load(foreign_file(tensors)).loaded == 1);
  tensors.emplace_back("w.exp_avg_fast", 4);
  target.optimizer.load(foreign_file(tensors));
  CHECK(all_near(read(target.optimizer.state(target.param)["exp_avg"]), 4, 0));
  tensors[1].second = 0;
  check_error([&] { target.optimizer.load(foreign_file(tensors)); }, {"underflowed"},
              ErrorCode::mismatch);
  tensors.emplace_back("w.exp_avg", 5);
  check_error([&] { target.optimizer.load(foreign_file(tensors)); }, {"\"exp_avg_fast\""},
              ErrorCode::mismatch);
}

TEST_CASE("schedule-free training goes on from an average in the weights, across a checkpoint") {
  const ScheduleFreeAdamW rule = {.lr = 1, .beta1 = 0.5};
  const std::array types = {DType::f32, DType::bf16, DType::f16, DType::f64};
  for (const DType from : types) {
    Uniform source(rule, from);
    source.steps(2);
    source.optimizer.average(source.param, source.weights.view);
    for (const DType to : types) {
      for (const bool with_weights : {false, true}) {
        CAPTURE(from, to, with_weights);
        Uniform target(rule, to, 0, Layout::spaced);
        if (!with_weights) {  // The host has carried them over by other means.
          Optimizer carrier;
          carrier.add(carrier.add_group(Sgd{}), "w", target.weights.view);
          carrier.load(source.file(), kFineTuning);
        }
        target.optimizer.load(saved(source.optimizer, {with_weights}), {.weights = with_weights});
        CHECK(all_near(target.average(), -1.5, 1e-5));
        target.steps(1);
        CHECK(all_near(target.average(), -2, 1e-5));
      }
    }
    source.steps(1);
    CHECK(all_near(source.average(), -2, 1e-5));
  }
}

TEST_CASE("a clipped float64 run resumes with its bits, in any order of parameters") {
  constexpr int kCount = 40;
  const auto run = [](int stride, const Bytes& from) {
    Network network;
    network.optimizer.set_options({.max_grad_norm = 0.1, .threads = 1});
    const GroupId group = network.optimizer.add_group(Sgd{.lr = 1, .momentum = 0.9});
    for (int i = 0; i < kCount; ++i) {
      const int number = i * stride % kCount;
      const View weights = network.tensors.emplace_back(Shape{9}, Values(), DType::f64).view;
      const View gradient =
          network.tensors
              .emplace_back(Shape{9},
                            gaussian(9, number, std::pow(1.3F, static_cast<float>(number))))
              .view;
      network.optimizer.add(group, std::to_string(number), weights, gradient);
    }
    if (!from.empty()) network.optimizer.load(from, kWhole);
    network.optimizer.step();
    return saved(network.optimizer, {.weights = true});
  };
  const Bytes first = run(1, {});
  for (const int stride : {3, 7, 11, 13, 17, 39}) CHECK(bool(run(stride, first) == run(1, first)));
}

}  // namespace
}  // namespace test
