#include "linalg/matrix_kernels.h"
#include "model.h"

namespace micro {
namespace {

using namespace spanstep;
using namespace spanstep::internal;

/// Five steps at their least cost: one triangle of each symmetric product, and the Gram iteration
/// where it is cheaper. The direct method has two products, and an inverse for each pole.
double muon_flops(const Muon& rule, const Model& model) {
  double flops = 0;
  for (const Sides& sides : model.matrices) {
    const auto n = static_cast<double>(std::min(sides[0], sides[1]));
    const double aspect = static_cast<double>(std::max(sides[0], sides[1])) / n;
    flops +=
        n * n * n *
        (rule.method != MuonMethod::newton_schulz ? 3 * aspect + static_cast<double>(rule.poles)
                                                  : std::min(15 * aspect + 5, 6 * aspect + 14));
  }
  return flops;
}

Work work_of(const Rule& rule, const Model& model, const Bound& bound) {
  if (const auto* muon = std::get_if<Muon>(&rule))
    return {bound.values, muon_flops(*muon, model), Limit::multiplying};
  // Five steps of a product and three quarters of another, with depth 32.
  if (std::holds_alternative<TiledMuon>(rule))
    return {bound.values, 560 * bound.values, Limit::multiplying};
  // Weights and moments are read and written. A buffer is only read, bar one slot, and its
  // priorities take a second read of the gradient.
  const bool has_buffer = buffer_capacity(rule) > 0;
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
  for (const Rule& rule : every_rule()) {
    if (std::holds_alternative<Muon>(rule) || std::holds_alternative<TiledMuon>(rule)) continue;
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
  add_step(Muon{.arithmetic = Arithmetic::f32}, {"gpt2_1_block_in_f32", gpt2_blocks(1)}, true);
  add_step(Muon{.method = MuonMethod::newton_schulz}, {"gpt2_1_block_iterated", gpt2_blocks(1)},
           true);
  add_guard({"gpt2_12_blocks", gpt2_blocks(12)});
  add_guard(small);
  add_product("highway", &kernels::MatrixKernels::multiply_highway);
  add_product("eigen", &kernels::MatrixKernels::multiply_eigen);
}

}  // namespace micro
