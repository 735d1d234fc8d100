// Precision and scratch at the extremes: one very long side, or many threads.
#include <cmath>

#include "support/catch.h"
#include "support/exact.h"
#include "support/gradients.h"

namespace test {
namespace {

using namespace spanstep;

/// The row rules add in float32 within parts of 16,384 values, and the parts in double. So their
/// error does not grow with the row, but a part's roundings can all lean one way.
double bound_of(const Rule& rule) {
  const bool sums_parts =
      std::holds_alternative<Rmnp>(rule) || std::holds_alternative<RowBlendAdamW>(rule);
  return sums_parts ? 16384 * 0x1p-24 / 4 : tolerance_of(rule);
}

/// One step from zero, on every instruction set. The second run has other threads.
void check_step(const Rule& rule, const Shape& shape, Kind kind,
                Layout layout = Layout::row_major) {
  const Values values = gradient_of(kind, shape);
  const Values exact = exact_training(rule, shape, Values(values.size()), {values});
  const Tensor gradient(shape, values, DType::f32, layout);
  for (const Isa isa : available_isas()) {
    CAPTURE(name_of(rule), shape, kind, layout, name_of(isa));
    const auto step = [&](int threads) {
      const Tensor weights(shape, {}, DType::f32, layout);
      Optimizer optimizer({.threads = threads, .isa = isa});
      optimizer.add(optimizer.add_group(rule), "w", weights.view, gradient.view);
      REQUIRE(optimizer.step().applied);
      return weights.values();
    };
    const Values alone = step(1);
    CHECK(relative_error(alone, exact, {}) < bound_of(rule));
    CHECK(same_bits(step(3), alone));
  }
}

const Muon kIterated = {.method = MuonMethod::newton_schulz};
const Muon kPolarExpress = {.coefficients = NsPreset::polar_express};

TEST_CASE("sums over a long side keep their precision") {
  check_step(kPolarExpress, {1, 1000000}, Kind::constant);
  check_step(kIterated, {8, 50257}, Kind::signs);
  check_step(kPolarExpress, {20011, 17}, Kind::signs, Layout::column_major);
  check_step(TiledMuon{.tile_size = 300000}, {1, 300000}, Kind::constant);
}

/// The other rules that sum along a row, a column or a whole parameter.
const std::vector<Rule> kSummingRules = {
    Rmnp{}, RowBlendAdamW{.row_blend = 1, .row_blend_warmup_steps = 1}, Adafactor{.eps2 = 1}};

TEST_CASE("every rule's sums over a long row keep their precision") {
  for (const Rule& rule : kSummingRules) {
    check_step(rule, {1, 400000}, Kind::signs);
    check_step(rule, {2, 70000}, Kind::constant, Layout::column_major);
  }
}

TEST_CASE("NorMuon's sums over a long row keep their precision") {
  constexpr std::int64_t kLength = 500000;
  for (const Isa isa : available_isas()) {
    Rig rig({Muon{.ns_steps = 0, .row_norm_beta = 0}, {1, kLength}, {.isa = isa}});
    rig.step(Values(kLength, 1));
    const Values means = read(rig.optimizer.state(rig.param)["row_second_moment"]);
    CHECK(std::abs(means[0] * kLength - 1) < 1e-6);
  }
}

TEST_CASE("thin matrices follow the formulas in every layout") {
  for (const Layout layout : kLayouts) {
    for (const Shape& shape : {Shape{3, 2101}, Shape{257, 8}, Shape{700, 1}}) {
      check_step(Muon{.ns_steps = 5, .row_norm_beta = 0.9}, shape, Kind::gaussian, layout);
    }
    // The last tiles are short enough to be padded.
    check_step(TiledMuon{.tile_size = 300}, {2, 556}, Kind::gaussian, layout);
    check_step(TiledMuon{.tile_size = 300}, {556, 2}, Kind::gaussian, layout);
  }
}

TEST_CASE("a thin matrix rounds to bf16 as it does with rows of zeros added") {
  const auto step = [](std::int64_t rows) {
    Rig rig({Muon{.weight_decay = 0, .arithmetic = Arithmetic::bf16}, {rows, 400}});
    Values gradient = gaussian(1200, 1);
    gradient.resize(rows * 400);
    rig.step(gradient);
    Values weights = rig.weights.values();
    weights.resize(1200);
    return weights;
  };
  CHECK(same_bits(step(3), step(9)));
}

TEST_CASE("the scratch of a thin matrix is a few copies of it") {
  constexpr std::int64_t kLength = 2400000;
  float unread = 0;
  for (std::int64_t side = 1; side <= 70; ++side) {
    for (const auto& [rows, columns] : {std::pair(side, kLength), std::pair(kLength, side)}) {
      CAPTURE(rows, columns);
      const std::size_t bytes =
          scratch_bytes(kIterated, matrix(&unread, rows, columns), {.threads = 2});
      CHECK(static_cast<double>(bytes) < 4.0 * sizeof(float) * static_cast<double>(side * kLength));
    }
  }
}

TEST_CASE("one matrix gets one workspace, however many threads share it") {
  float unread = 0;
  const auto bytes = [&](const Rule& rule, int threads) {
    return scratch_bytes(rule, matrix(&unread, 512, 512), {.threads = threads});
  };
  // A thread brings room to stage its operands, whatever the rule.
  const std::size_t staging = bytes(AdamW{}, 64);
  CHECK(bytes(kIterated, 64) < 2 * bytes(kIterated, 1) + staging);
  CHECK(bytes(TiledMuon{.tile_size = 512}, 64) < 2 * bytes(kIterated, 1) + staging);
}

// Takes minutes, and runs only when it is named.
TEST_CASE("sums over sides of millions keep their precision", "[.millions]") {
  for (const Shape& shape : {Shape{1, 3000000}, Shape{4000000, 1}, Shape{2, 4000000},
                             Shape{2000003, 3}, Shape{8, 1000000}, Shape{1048576, 17}}) {
    for (const Kind kind : {Kind::constant, Kind::signs, Kind::rank_one, Kind::gaussian}) {
      check_step(kIterated, shape, kind);
      check_step(kPolarExpress, shape, kind);
      for (const Rule& rule : kSummingRules) check_step(rule, shape, kind);
    }
  }
}

}  // namespace
}  // namespace test
