#include <numeric>

#include "support/catch.h"
#include "support/exact.h"

namespace test {
namespace {

using namespace spanstep;

TEST_CASE("every length and type follows the formulas and touches no other byte") {
  std::vector<std::int64_t> lengths(131);
  std::iota(lengths.begin(), lengths.end(), 0);
  lengths.insert(lengths.end(), {1023, 1024, 1025});
  for (const auto& [name, rule] : all_rules()) {
    if (imitates_bf16(rule)) continue;
    for (const std::int64_t length : lengths) {
      Trial trial = {.rule = rule, .shape = {2, length}, .steps = 2, .is_coarse = true};
      const Values exact = exact_training(trial);
      for (const Isa isa : available_isas()) {
        INFO(name << " on " << name_of(isa) << ", length " << length);
        trial = {.rule = rule,
                 .shape = {2, length},
                 .options = {.isa = isa},
                 .weight_layout = Layout::padded,
                 .steps = 2,
                 .is_coarse = true};
        const Values full = trial.run();
        CHECK(relative_error(full, exact, trial.start()) < tolerance_of(rule));
        for (const DType dtype : {DType::bf16, DType::f16}) {
          trial.weight_type = trial.gradient_type = dtype;
          CHECK(same_bits(trial.run(), Tensor(trial.shape, full, dtype).values()));
        }
      }
    }
  }
}

}  // namespace
}  // namespace test
