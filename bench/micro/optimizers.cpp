#include <deque>

#include "harness.h"
#include "linalg/matrix_kernels.h"

namespace micro {
namespace {

using namespace spanstep;
using namespace spanstep::internal;
using Sides = std::array<std::int64_t, 2>;

struct Model {
  std::string name;
  std::vector<Sides> matrices;
  bool exceeds_caches = true;
  bool column_major = false;
  DType gradient_type = DType::f32;
  Precision precision = {};
};

std::vector<Sides> gpt2_blocks(int count) {
  std::vector<Sides> sides;
  for (int i = 0; i < count; ++i)
    sides.insert(sides.end(), {{2304, 768}, {768, 768}, {3072, 768}, {768, 3072}});
  return sides;
}

struct Bound {
  Bound(const Rule& rule, const Model& model, const OptimizerOptions& options)
      : optimizer(options) {
    const GroupId group = optimizer.add_group(rule, model.precision);
    for (const auto& [rows, columns] : model.matrices) {
      const auto view = [&, r = rows, c = columns](DType dtype) {
        Array& array = arrays.emplace_back(r * c, dtype);
        return model.column_major ? array.matrix(c, r).transposed() : array.matrix(r, c);
      };
      const View weights = view(DType::f32);
      optimizer.add(group, std::to_string(arrays.size()), weights, view(model.gradient_type));
      values += static_cast<double>(weights.size());
    }
  }

  std::deque<Array> arrays;
  Optimizer optimizer;
  double values = 0;
};

/// Five steps at their least cost: one triangle of each symmetric product, and the Gram iteration
/// where it is cheaper.
double muon_flops(const Model& model) {
  double flops = 0;
  for (const Sides& sides : model.matrices) {
    const auto n = static_cast<double>(std::min(sides[0], sides[1]));
    const double aspect = static_cast<double>(std::max(sides[0], sides[1])) / n;
    flops += n * n * n * std::min(15 * aspect + 5, 6 * aspect + 14);
  }
  return flops;
}

Work work_of(const Rule& rule, const Model& model, const Bound& bound) {
  if (std::holds_alternative<Muon>(rule))
    return {bound.values, muon_flops(model), Limit::multiplying};
  // Five steps of a product and three quarters of another, with depth 32.
  if (std::holds_alternative<TiledMuon>(rule))
    return {bound.values, 560 * bound.values, Limit::multiplying};
  // Weights and moments are read and written. A buffer is only read, bar one slot, and its
  // priorities take a second read of the gradient.
  const bool has_buffer = std::visit(
      [](const auto& r) {
        return requires { r.buffer_capacity; };
      },
      rule);
  double read =
      static_cast<double>(4 + size_of(model.gradient_type) * (has_buffer ? 2 : 1)) * bound.values;
  double written = 4 * bound.values;
  for (std::int64_t id = 0; id < bound.optimizer.param_count(); ++id) {
    for (const auto& [name, view] : bound.optimizer.state(ParamId(id)).tensors()) {
      const auto bytes = static_cast<double>(view.size() * size_of(view.dtype));
      read += bytes;
      written += name.starts_with("buffer") ? 0 : bytes;
    }
  }
  return {bound.values, read + written, model.exceeds_caches ? Limit::streaming : Limit::none,
          read};
}

void add_step(const Rule& rule, const Model& model, bool every_isa = false) {
  add(name_of(rule) + ('/' + model.name), every_isa,
      [=](benchmark::State& state, const Setup& setup) {
        Bound bound(rule, model,
                    {.check_finite = false, .threads = setup.threads, .isa = setup.isa});
        const std::int64_t warmup = std::visit(
            [](const auto& r) -> std::int64_t {
              if constexpr (requires { r.buffer_capacity; }) return r.buffer_capacity;
              return 0;
            },
            rule);
        for (std::int64_t step = 0; step < warmup; ++step) bound.optimizer.step();
        measure(state, setup, work_of(rule, model, bound), [&] { bound.optimizer.step(); });
      });
}

void add_guard(const Model& model) {
  add("guard/" + model.name, true, [=](benchmark::State& state, const Setup& setup) {
    Bound bound(Rmnp{}, model, {.threads = setup.threads, .isa = setup.isa});
    const Work work = {bound.values, 4 * bound.values,
                       model.exceeds_caches ? Limit::reading : Limit::none};
    measure(state, setup, work, [&] { bound.optimizer.check_gradients(); });
  });
}

/// One product of squares by itself, for choosing between its two implementations.
void add_product(const char* name, decltype(&kernels::MatrixKernels::multiply) entry) {
  add(std::string("product/") + name, true, [=](benchmark::State& state, const Setup& setup) {
    constexpr std::int64_t kSide = 768;
    constexpr std::int64_t kStride = kSide + 16;
    Array in(kSide * kStride);
    Array out(kSide * kStride);
    const kernels::Product product = {
        {out.floats(), kStride}, {in.floats(), kStride}, {in.floats(), kStride}, kSide};
    measure(state, setup, {kSide * kSide, 2.0 * kSide * kSide * kSide, Limit::multiplying}, [&] {
#pragma omp parallel for schedule(dynamic) num_threads(setup.threads)
      for (std::int64_t task = 0; task < 36; ++task) {
        const std::int64_t row = task / 6 * 128;
        const std::int64_t column = task % 6 * 128;
        (kernels::matrix_kernels(setup.isa).*entry)(product,
                                                    {row, row + 128, column, column + 128});
      }
    });
  });
}

}  // namespace

void add_optimizers() {
  const Model small = {"1000x256", std::vector<Sides>(1000, {4, 64}), false};
  const Model large = {"gpt2_4_blocks", gpt2_blocks(4)};
  for (const Rule& rule : std::vector<Rule>{AdamW{}, Rmnp{}, RowBlendAdamW{}, AdamCM{}}) {
    add_step(rule, large, true);
    add_step(rule, {"gpt2_40_blocks", gpt2_blocks(40)});
    add_step(rule, {.name = "column_major", .matrices = large.matrices, .column_major = true});
    add_step(rule, {.name = "bf16",
                    .matrices = large.matrices,
                    .gradient_type = DType::bf16,
                    .precision = {DType::bf16}});
    add_step(rule, {"one_long_row", {{1, 28 << 20}}});
    add_step(rule, small);
  }
  for (const Rule& rule : std::vector<Rule>{Muon{}, TiledMuon{}}) {
    add_step(rule, {"gpt2_1_block", gpt2_blocks(1)}, true);
    add_step(rule, {"gpt2_10_blocks", gpt2_blocks(10)});
    add_step(rule, {.name = "column_major", .matrices = gpt2_blocks(1), .column_major = true});
    add_step(rule, {"one_1024x1024", {{1024, 1024}}});
    add_step(rule, {"96_heads", std::vector<Sides>(96, {64, 768})});
  }
  add_guard({"gpt2_12_blocks", gpt2_blocks(12)});
  add_guard(small);
  add_product("highway", &kernels::MatrixKernels::multiply_highway);
  add_product("eigen", &kernels::MatrixKernels::multiply_eigen);
}

}  // namespace micro
