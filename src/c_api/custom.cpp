#include "c_api/optimizer.h"
#include "c_api/rule.h"
#include "engine/rule_json.h"

using namespace spanstep;
using namespace spanstep::internal;
using namespace spanstep::internal::c_api;

namespace {

CustomRule custom_from(const spanstep_custom_rule* rule) {
  const spanstep_custom_rule& given = required(rule, "rule");
  if (given.function == nullptr) fail("the rule's function is a null pointer");
  int count = given.state_count;
  check("custom rule", {{"state_count", &count, between(0, CustomBlock().state.size())}});
  std::vector<std::string> names(count);
  for (int k = 0; k < count; ++k) {
    names[k] = &required((&required(given.state_names, "state_names"))[k], "a state name");
  }
  const auto call = [function = given.function, host = given.host](const CustomBlock& block) {
    std::array<float*, std::tuple_size_v<decltype(block.state)>> state = {};
    for (std::size_t k = 0; k < state.size(); ++k) state[k] = block.state[k].data();
    const spanstep_block plain = {std::ssize(block.gradient), block.step,           block.lr,
                                  block.gradient.data(),      block.weights.data(), state.data(),
                                  block.direction.data()};
    function(host, &plain);
  };
  return {{&required(given.name, "the rule's name"), std::move(names), call}};
}

}  // namespace

spanstep_status spanstep_optimizer_add_custom_group(spanstep_optimizer* optimizer,
                                                    const spanstep_custom_rule* rule,
                                                    const char* options, int64_t* group) {
  return with(optimizer, [&](Optimizer& o) {
    Precision precision;
    const Rule parsed = read_rule(custom_from(rule), {"group", options}, precision);
    give(o.add_group(parsed, precision), group);
  });
}

spanstep_status spanstep_rule_create_custom(const spanstep_custom_rule* rule, const char* options,
                                            spanstep_rule** out) {
  return create_rule(out, [&](Precision& precision, const Fields& more) {
    return read_rule(custom_from(rule), {"rule", options}, precision, more);
  });
}
