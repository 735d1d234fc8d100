#include <cmath>
#include <fstream>

#include "engine/definition.h"
#include "support/allocations.h"
#include "support/c_api.h"
#include "support/checkpoints.h"
#include "support/scratch_folder.h"

namespace test {
namespace {

using namespace spanstep;

using Rows = std::vector<std::int64_t>;

bool takes_rows(const Rule& rule) {
  const internal::RuleNeeds needs = internal::definition_of(rule).needs(rule);
  return needs.whole == internal::RuleNeeds::Whole::element && !needs.every_element &&
         !internal::group_options(rule).average_decay;
}

TEST_CASE("listed rows get the bits of a dense step on their sums, and the others stand still") {
  constexpr std::int64_t kRows = 900;
  constexpr std::int64_t kColumns = 37;
  Rows rows;
  for (std::int64_t i = 0; i < 1000; ++i) rows.push_back(i * i % 449 * 2);
  for (const auto& [name, rule] : all_rules()) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::f64}) {
      INFO(name << ", dtype " << int(dtype));
      Trial trial = {.rule = rule,
                     .shape = {kRows, kColumns},
                     .options = {.max_grad_norm = 1.0, .threads = 3},
                     .weight_type = dtype};
      if (dtype == DType::bf16) trial.precision = {DType::bf16, HalfWeights::stochastic};
      trial.weight_layout = dtype == DType::f64 ? Layout::column_major : Layout::spaced;
      Rig sparse(trial);
      const Tensor values({1000, kColumns}, {}, dtype, Layout::column_major);
      if (!takes_rows(rule)) {
        check_error([&] { sparse.optimizer.set_grad_rows(sparse.param, rows, values.view); },
                    {"dense gradient"}, ErrorCode::unsupported);
        continue;
      }
      sparse.optimizer.set_grad_rows(sparse.param, rows, values.view);
      Rig dense(trial);
      for (int step = 0; step < 2; ++step) {
        // Sixteenths, whose sums and squares are exact.
        Values listed = gaussian(1000 * kColumns, step, 16);
        Values sums(kRows * kColumns);
        for (std::int64_t i = 0; i < std::ssize(listed); ++i) {
          sums[rows[i / kColumns] * kColumns + i % kColumns] += listed[i] =
              std::round(listed[i]) / 16;
        }
        write(values.view, listed);
        CHECK(sparse.optimizer.step().grad_norm == dense.step(sums).grad_norm);
      }
      Values expected = trial.start();
      const Values moved = dense.weights.values();
      for (const std::int64_t row : rows)
        std::copy_n(&moved[row * kColumns], kColumns, &expected[row * kColumns]);
      CHECK(same_bits(sparse.weights.values(), expected));
      CHECK(sparse.weights.fences_intact());
    }
  }
}

TEST_CASE("each step reads and checks the rows anew, and a bad one changes nothing") {
  Rig rig({AdamW{}, {5, 3}});
  Rows rows = {4, 0};
  Values values(6, 1);
  rig.optimizer.set_grad_rows(rig.param, rows, matrix(values.data(), 2, 3));
  rig.optimizer.step();
  const Values before = rig.snapshot();
  for (const std::int64_t row : {5, -1}) {
    rows[1] = row;
    check_error([&] { rig.optimizer.step(); },
                {"\"w\"", "entry 1 of its rows is " + std::to_string(row)});
  }
  rows[1] = 4;
  values[0] = values[3] = 1e19F;  // Only their sum is too large.
  CHECK(!rig.optimizer.step().applied);
  CHECK(same_bits(rig.snapshot(), before));
  rig.optimizer.zero_grad();
  CHECK(values == Values(6));
  CHECK(count_allocations([&] {
          rig.optimizer.set_grad_rows(rig.param, std::span(rows).first(1),
                                      matrix(values.data(), 1, 3));
          rig.optimizer.step();
          rig.optimizer.set_grad_rows(rig.param, {}, matrix(values.data(), 0, 3));
          rig.optimizer.step();
        }) == 0);
  CHECK(rig.optimizer.step_count(rig.param) == 3);

  check_error([&] { rig.optimizer.set_output(rig.param, rig.gradient.view); },
              {"output", "sparse"});
  check_error([&] { rig.optimizer.set_grad_rows(rig.param, rows, matrix(values.data(), 1, 3)); },
              {"must be [2, 3]"});
  const float untouched = rig.weights.values()[6];
  rig.optimizer.set_grad(rig.param, rig.gradient.view);
  rig.step(Values(15, 1));
  CHECK(rig.weights.values()[6] < untouched);
}

TEST_CASE("C takes sparse rows") {
  Values weights(6);
  Values values = {1, 2, 10, 20};
  const Rows rows = {2, 2};
  const spanstep_view table = spanstep_matrix(weights.data(), SPANSTEP_F32, 3, 2);
  const spanstep_view listed = spanstep_matrix(values.data(), SPANSTEP_F32, 2, 2);
  const auto optimizer = create_optimizer();
  ok(spanstep_optimizer_add_group(optimizer.get(), R"({"rule": "sgd", "lr": 1})", nullptr));
  ok(spanstep_optimizer_add_param(optimizer.get(), 0, "table", &table, nullptr));
  refused(spanstep_optimizer_set_grad_rows(optimizer.get(), 0, nullptr, &listed),
          "rows is a null pointer");
  ok(spanstep_optimizer_set_grad_rows(optimizer.get(), 0, rows.data(), &listed));
  ok(spanstep_optimizer_step(optimizer.get(), nullptr, nullptr));
  CHECK(weights == Values{0, 0, 0, 0, -11, -22});
}

// The sanitizers write memory of their own for each allocation.
#if defined(__linux__) && !defined(SPANSTEP_SANITIZED)
std::int64_t resident_kilobytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmRSS:") continue;
  std::int64_t kilobytes = 0;
  REQUIRE(status >> kilobytes);
  return kilobytes;
}

TEST_CASE("a table's state is resident only around the rows that have stepped, also after a load") {
  constexpr std::int64_t kRows = 100000;  // With 51 MB of state.
  const ScratchFolder folder;
  Values table(kRows * 64);
  Rows rows(100);
  for (std::int64_t i = 0; i < 100; ++i) rows[i] = 997 * i;
  const Values values(100 * 64, 1);
  for (const bool resumes : {false, true}) {
    const std::int64_t before = resident_kilobytes();
    Optimizer optimizer({.threads = 1});
    const ParamId param =
        optimizer.add(optimizer.add_group(AdamW{}), "table", matrix(table.data(), kRows, 64));
    if (resumes) optimizer.load(folder.path / "state");
    optimizer.set_grad_rows(param, rows, matrix(values.data(), 100, 64));
    optimizer.step();
    const Values moment = read(optimizer.state(param)["exp_avg"].slice(0, 997, 2));
    CHECK((std::abs(moment[63] - (resumes ? 0.19 : 0.1)) < 1e-6 && moment[64] == 0));
    if (!resumes) optimizer.save(folder.path / "state");
    CHECK(resident_kilobytes() - before < 6000);
  }
}
#endif

}  // namespace
}  // namespace test
