#include "tables.h"

#include <cxxabi.h>

#include <cstdlib>
#include <memory>

#include "base/variants.h"
#include "engine/definition.h"
#include "engine/rule_json.h"
#include "exec/folding.h"
#include "optimizer/recipe_json.h"

namespace spanstep::internal::python {
namespace {

struct TypeName {
  std::string operator()(bool* /*target*/) const { return "bool"; }
  std::string operator()(double* /*target*/) const { return "float"; }
  std::string operator()(std::optional<double>* /*target*/) const { return "float | None"; }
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
    classes.push_back({Json::Object{{"class", {struct_name(type)}},
                                    {"name", {std::string(spanstep::name_of(object))}},
                                    {"options", {options}}}});
  }
  return {classes};
}

}  // namespace

std::string option_tables() {
  return Json{Json::Object{{"rule", describe_all<Rule>()}, {"recipe", describe_all<Recipe>()}}}
      .dump();
}

std::string leaf_layout(const std::string& group, const std::string& name,
                        const std::vector<std::int64_t>& shape, int dtype,
                        const std::vector<int>& fan_out, const std::vector<int>& stack) try {
  Precision precision;
  const Rule rule = parse_rule({"group", group.c_str()}, precision);
  const Subject subject = {"weights", name};
  const Array array(nullptr, static_cast<DType>(dtype), shape);
  const std::optional<View> folded = Folding(array, {fan_out, stack}, subject).fold(array, subject);
  if (!folded) fail(subject, ": its axes of each kind (stack, fan-out, fan-in) must be neighbors");
  const View& view = *folded;
  check_fit(rule, view, name);
  Json::Array sides;
  Json::Array strides;
  for (int axis = 0; axis < view.rank; ++axis) {
    sides.push_back({view.shape[axis]});
    strides.push_back({view.strides[axis]});
  }
  const State state(rule, view, precision);
  Json::Array tensors;
  for (const auto& [label, tensor] : state.tensors()) {
    tensors.push_back({Json::Array{
        {std::string(label)}, {static_cast<std::int64_t>(tensor.dtype)}, {tensor.size()}}});
  }
  return Json{Json::Object{{"shape", {sides}}, {"strides", {strides}}, {"state", {tensors}}}}
      .dump();
} catch (const Error& error) {
  throw std::invalid_argument(error.what());
}

}  // namespace spanstep::internal::python
