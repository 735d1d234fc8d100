#include <spanstep/eigen.h>
#include <sys/mman.h>

#include "support/catch.h"
#include "support/trial.h"

namespace test {
namespace {

using namespace spanstep;

TEST_CASE("any strides of weights and gradients give the bits of the row-major copy") {
  for (const auto& [name, rule] : all_rules()) {
    for (const Shape& shape : shapes_for(rule)) {
      const bool large = count_of(shape) > 30000;
      Trial trial = {.rule = rule,
                     .shape = shape,
                     .options = {.max_grad_norm = 1.0, .threads = 2},
                     .steps = 3};
      const Values expected = trial.run();
      for (const Layout weights : std::span(kLayouts).first(large ? 2 : kLayouts.size())) {
        for (const Layout gradient : std::span(kLayouts).first(large ? 4 : kLayouts.size())) {
          INFO(name << ", " << count_of(shape) << " values, layouts " << int(weights) << " and "
                    << int(gradient));
          trial.weight_layout = weights;
          trial.gradient_layout = gradient;
          CHECK(same_bits(trial.run(), expected));
        }
      }
    }
  }
}

TEST_CASE("a gradient may repeat one row") {
  for (const auto& [name, rule] : all_rules()) {
    const Values row = gaussian(9, 4);
    Rig dense({rule, {4, 9}});
    Rig repeated(dense.trial);
    const ConstView broadcast = strided(row.data(), 2, {4, 9}, {0, 1});
    dense.step(read(broadcast));
    repeated.optimizer.set_grad(repeated.param, broadcast);
    repeated.optimizer.step();
    CHECK(same_bits(repeated.snapshot(), dense.snapshot()));
  }
}

TEST_CASE("weights and gradients can move to new memory and layouts at every step") {
  for (const auto& [name, rule] : all_rules()) {
    INFO(name);
    Rig rig({rule, {2, 18, 37}});
    Values weights = rig.trial.start();
    for (int step = 0; step < rig.trial.steps; ++step) {
      const Tensor moved(rig.trial.shape, weights, DType::f32, kLayouts[step + 1]);
      const Tensor gradient(rig.trial.shape, rig.trial.gradient(step), DType::f32, kLayouts[step]);
      rig.optimizer.set_weights(rig.param, moved.view);
      rig.optimizer.set_grad(rig.param, gradient.view);
      rig.optimizer.step();
      weights = moved.values();
    }
    CHECK(same_bits(weights, rig.trial.run()));
  }
}

TEST_CASE("slices of one buffer may interleave, but not meet") {
  Values qkv(96);
  const View all = stack(qkv.data(), 2, 12, 4);
  Optimizer optimizer;
  const GroupId group = optimizer.add_group(Muon{});
  const ParamId queries = optimizer.add(group, "q", all.slice(1, 0, 4));
  const ParamId keys = optimizer.add(group, "k", all.slice(1, 4, 4));
  check_error([&] { optimizer.add(group, "v", all.slice(1, 7, 4)); }, {"\"v\"", "\"k\""});
  optimizer.add(group, "v", all.slice(1, 8, 4));

  optimizer.set_weights(queries, all.slice(1, 4, 4));
  check_error([&] { optimizer.step(); }, {"\"q\"", "\"k\"", "share memory"});
  optimizer.set_weights(keys, all.slice(1, 0, 4));
  CHECK(optimizer.step().applied);
}

TEST_CASE("offsets past 2^31 elements work") {
  constexpr std::int64_t kFar = (std::int64_t{1} << 31) + 16;
  constexpr std::size_t kBytes = (kFar + 4096) * sizeof(float);
  // Address space only: the few pages that are touched get memory.
  void* space = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(space != MAP_FAILED);
  auto* floats = static_cast<float*>(space);
  for (const auto& [name, rule] : all_rules()) {
    for (const Extents& strides : {Extents{kFar, 1}, Extents{1, kFar / 16}}) {
      INFO(name);
      Rig near({rule, {2, 17}});
      const View weights = strided(floats, 2, {2, 17}, strides);
      const View gradient = strided(floats + 1024, 2, {2, 17}, strides);
      write(weights, near.trial.start());
      write(gradient, near.trial.gradient(0));
      Optimizer optimizer;
      optimizer.add(optimizer.add_group(rule), "w", weights, gradient);
      optimizer.step();
      near.advance(0, 1);
      CHECK(same_bits(read(weights), near.weights.values()));
    }
  }
  munmap(space, kBytes);
}

TEST_CASE("Eigen objects give views of their own elements") {
  Eigen::MatrixXf by_columns(2, 3);
  by_columns << 1, 2, 3, 4, 5, 6;
  const Eigen::Matrix<float, 2, 3, Eigen::RowMajor> by_rows = by_columns;
  Eigen::ArrayXf list = Eigen::ArrayXf::LinSpaced(3, 0, 2);
  Eigen::Matrix<Eigen::bfloat16, 2, 3> halves = by_columns.cast<Eigen::bfloat16>();
  CHECK(read(view(by_columns)) == Values{1, 2, 3, 4, 5, 6});
  CHECK(read(view(by_rows)) == Values{1, 2, 3, 4, 5, 6});
  CHECK(read(view(halves)) == Values{1, 2, 3, 4, 5, 6});
  CHECK(read(view(by_columns.transpose())) == Values{1, 4, 2, 5, 3, 6});
  CHECK(read(view(by_columns.block(0, 1, 2, 2))) == Values{2, 3, 5, 6});
  CHECK(read(view(by_columns.row(1))) == Values{4, 5, 6});
  CHECK(read(view(by_rows.col(2))) == Values{3, 6});
  CHECK(read(view(Eigen::Map<const Eigen::MatrixXf>(list.data(), 1, 3))) == Values{0, 1, 2});
  CHECK(view(list).rank == 1);
  static_assert(std::is_same_v<decltype(view(by_columns.row(1))), View>);
  static_assert(std::is_same_v<decltype(view(by_rows)), ConstView>);
}

}  // namespace
}  // namespace test
