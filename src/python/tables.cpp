// What Python learns of the rules: their options, and the state that they keep.
#include <cxxabi.h>

#include <cstdlib>
#include <memory>

#include "base/variants.h"
#include "checkpoint/state_stream.h"
#include "core.h"
#include "engine/rule_json.h"
#include "exec/folding.h"
#include "optimizer/recipe_json.h"

namespace spanstep::internal::python {
namespace {

struct TypeName {
  std::string operator()(bool* /*target*/) const { return "bool"; }
  std::string operator()(double* /*target*/) const { return "float"; }
  template <class Value>
  std::string operator()(std::optional<Value>* /*target*/) const {
    return (*this)(static_cast<Value*>(nullptr)) + " | None";
  }
  std::string operator()(std::array<double, 2>* /*target*/) const { return "Sequence[float]"; }
  std::string operator()(std::integral auto* /*target*/) const { return "int"; }
  std::string operator()(const Choice& choice) const {
    std::string names;
    for (const char* name : choice.names) {
      if (name != nullptr) names += text(names.empty() ? "" : ", ", '"', name, '"');
    }
    return text("Literal[", names, ']');
  }
  std::string operator()(const PresetOrList& either) const {
    return (*this)(either.preset) + " | Sequence[Sequence[float]]";
  }
};

std::string struct_name(const std::type_info& type) {
  const std::unique_ptr<char, decltype(&std::free)> full(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), std::free);
  if (!full) throw std::bad_alloc();
  const std::string_view name = full.get();
  return std::string(name.substr(name.rfind(':') + 1));
}

template <class Variant>
Json describe_all() {
  Json::Array classes;
  for (std::size_t index = 0; index < std::variant_size_v<Variant>; ++index) {
    auto object = alternative<Variant>(index);
    const std::type_info& type = *std::visit([](const auto& own) { return &typeid(own); }, object);
    if (type == typeid(CustomRule)) continue;
    const Fields fields = fields_of(object);
    const Json defaults = to_json(fields);
    Json::Array options;
    for (const Field& field : fields) {
      options.push_back({Json::Array{{std::string(field.name)},
                                     {std::visit(TypeName(), field.target)},
                                     *defaults.find(field.name)}});
    }
    bool needs_matrices = false;
    if constexpr (std::is_same_v<Variant, Rule>)
      needs_matrices =
          definition_of(object).needs(object).whole == RuleNeeds::Whole::part_of_matrix;
    classes.push_back({Json::Object{{"needs_matrices", {needs_matrices}},
                                    {"class", {struct_name(type)}},
                                    {"name", {std::string(spanstep::name_of(object))}},
                                    {"options", {options}}}});
  }
  return {classes};
}

/// What a group's rule makes of an array: the "shape" and "strides" of the view that it sees, which
/// are those of a copy unless it "is_in_place"; whether that "is_matrix"; and its "state". Each
/// tensor of that is (name, dtype, shape, strides), along the array's own axes.
nb::dict layout(const nb::bytes& group, const std::string& name, int dtype,
                const std::vector<std::int64_t>& shape, const std::vector<std::int64_t>& strides,
                const std::vector<int>& fan_out, const std::vector<int>& stack) {
  Precision precision;
  const Rule rule = parse_rule({"group", group.c_str()}, precision);
  const Array array(nullptr, static_cast<DType>(dtype), shape, strides);
  const Folding folding(array, {fan_out, stack}, {"weights", name});
  const View view = seen_as(array, {fan_out, stack}, name);
  check_fit(rule, view, name);
  const State state(rule, view, precision);
  nb::list tensors;
  StateLayout(rule, view, precision)
      .for_each(state, [&](std::size_t, const StateSpec& spec, const View& tensor) {
        const Folding axes = checkpoint::stored_axes(folding, spec, state);
        std::vector<std::int64_t> steps;
        for (const Folding::Axis& axis : axes.axes())
          steps.push_back(axis.step * tensor.strides[std::max(0, axis.into + tensor.rank - 3)]);
        tensors.append(nb::make_tuple(std::string(spec.name), static_cast<int>(tensor.dtype),
                                      axes.shape(), steps));
      });
  nb::dict result;
  result["shape"] = std::vector(view.shape.begin(), view.shape.begin() + view.rank);
  result["strides"] = std::vector(view.strides.begin(), view.strides.begin() + view.rank);
  result["is_in_place"] = folding.fold(array, {}).has_value();
  result["is_matrix"] = folding.is_matrix();
  result["state"] = tensors;
  return result;
}

}  // namespace

View seen_as(Array weights, const Axes& axes, std::string_view name) {
  weights.data = nullptr;
  return Places(name, weights, axes).weights();
}

void define_tables(nb::module_& module) {
  // {"rule": [...], "recipe": [...]}. Each entry has the "class", its "name" in options, and its
  // "options", each of which is [name, Python type, default].
  module.def("option_tables", [] {
    return Json{Json::Object{{"rule", describe_all<Rule>()}, {"recipe", describe_all<Recipe>()}}}
        .dump();
  });
  module.def("layout", layout);
}

}  // namespace spanstep::internal::python
