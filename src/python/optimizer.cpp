// spanstep._core.Optimizer. An exception such as KeyboardInterrupt can fall between any two lines
// of Python, but not within a call. So a call that changes what the library points to also writes
// the Python objects that keep that memory alive: the `Parameter`s of _parameters.py.
#include "spanstep/optimizer.h"

#include <nanobind/stl/map.h>

#include <bit>
#include <cmath>
#include <deque>

#include "core.h"
#include "engine/options.h"
#include "engine/rule_json.h"
#include "exec/folding.h"
#include "optimizer/recipe_json.h"

namespace spanstep::internal::python {
namespace {

/// None stands for no array.
Array array_from(nb::handle buffer) {
  return buffer.is_none() ? Array() : nb::cast<const Buffer&>(buffer).array();
}

ParamId id_of(nb::handle param) { return ParamId(nb::cast<std::int64_t>(param.attr("id"))); }

void unbind(Optimizer& optimizer, ParamId id) {
  optimizer.set_grad_array(id, {});
  optimizer.set_output_array(id, {});
  optimizer.set_weights_array(id, {});
}

/// Arrays that an optimizer has for the length of one call, so that it is left with no pointer to
/// them however the call ends. Their parameters have nothing bound before or after.
class Loan {
 public:
  /// Each of `entries` is (id, weights, gradient, output, rows, count), and may end early. An array
  /// is a `Buffer`, a DLPack capsule or None. With `rows`, the gradient is sparse. `count` is the
  /// address of a float in which the host keeps the step count.
  Loan(Optimizer& optimizer, const nb::iterable& entries) : optimizer_(optimizer) {
    for (const nb::handle given : entries) {
      const auto parts = nb::cast<nb::tuple>(given);
      Entry& entry = entries_.emplace_back(Entry{ParamId(nb::cast<std::int64_t>(parts[0]))});
      for (std::size_t i = 1; i < std::min<std::size_t>(parts.size(), 5); ++i) {
        const nb::handle object = parts[i];
        if (object.is_none()) continue;
        entry.buffers.at(i - 1) =
            PyCapsule_CheckExact(object.ptr()) ? Buffer(object, false) : nb::cast<Buffer>(object);
      }
      if (parts.size() > 5) entry.count = std::bit_cast<float*>(nb::cast<std::uintptr_t>(parts[5]));
    }
  }

  /// Runs `work` with the arrays bound, and without the GIL. If the loan `lasts`, they stay bound,
  /// and the caller must renew or `unbind` them before any other call uses their parameters.
  void run(const std::function<void()>& work, bool lasts = false) const {
    const auto end = [lasts](const Loan* loan) { loan->finish(lasts); };
    without_gil([&] {
      const std::unique_ptr<const Loan, decltype(end)> bound(this, end);
      bind();
      work();
    });
  }

 private:
  struct Entry {
    ParamId id;
    std::array<std::optional<Buffer>, 4> buffers = {};
    float* count = nullptr;
  };

  [[nodiscard]] float count_of(ParamId id) const {
    return static_cast<float>(optimizer_.step_count(id));
  }

  void bind() const {
    for (const auto& [id, buffers, count] : entries_) {
      const auto& [weights, gradient, output, rows] = buffers;
      if (weights) optimizer_.set_weights_array(id, weights->array());
      if (output) optimizer_.set_output_array(id, output->array());
      if (gradient && rows)
        optimizer_.set_grad_rows(id, rows->span<std::int64_t>(), gradient->view());
      if (gradient && !rows) optimizer_.set_grad_array(id, gradient->array());
      if (count != nullptr && *count != count_of(id))
        optimizer_.set_step_count(id, std::llrint(*count));
    }
    is_counted_ = true;
  }

  void finish(bool lasts) const {
    for (const auto& [id, buffers, count] : entries_) {
      if (!lasts) unbind(optimizer_, id);
      if (count != nullptr && is_counted_) *count = count_of(id);
    }
  }

  Optimizer& optimizer_;
  std::deque<Entry> entries_;
  mutable bool is_counted_ = false;
};

/// `state` has the addresses of the host's own tensors, in the order and the layout of `layout`.
void add(Optimizer& self, const nb::dict& params, nb::handle param, const Buffer& like,
         const std::vector<int>& fan_out, const std::vector<int>& stack,
         const std::optional<std::vector<std::uintptr_t>>& state) {
  const auto name = nb::cast<std::string>(param.attr("name"));
  NewParam given = {GroupId(nb::cast<std::int64_t>(param.attr("group"))),
                    name,
                    like.array(),
                    {fan_out, stack},
                    array_from(param.attr("grad").attr("buffer"))};
  if (param.attr("weights").attr("buffer").is_none()) given.weights.data = nullptr;
  State tensors;
  if (state) {
    tensors = {self.rule(given.group), seen_as(given.weights, given.axes, name),
               self.precision(given.group)};
    for (std::size_t i = 0; i < tensors.tensors().size(); ++i)
      tensors.tensors()[i].view.data = std::bit_cast<void*>(state->at(i));
    given.state = &tensors;
  }
  const ParamId id = self.add_all({&given, 1})[0];
  if (state) self.set_step_count(id, 0);
  param.attr("id") = static_cast<std::int64_t>(id);
  params[param.attr("name")] = param;
}

void bind(Optimizer& self, nb::handle param, const std::string& role, nb::handle binding) {
  const nb::object buffer = binding.attr("buffer");
  if (role == "weights") {
    self.set_weights_array(id_of(param), array_from(buffer));
  } else if (const nb::object rows = binding.attr("rows"); rows.is_none()) {
    self.set_grad_array(id_of(param), array_from(buffer));
  } else {
    self.set_grad_rows(id_of(param), nb::cast<const Buffer&>(rows).span<std::int64_t>(),
                       nb::cast<const Buffer&>(buffer).view());
  }
  param.attr(role.c_str()) = binding;
}

/// Steps all, or `only` that id, and then appends the report's fields to `last`.
void step(Optimizer& self, const nb::iterable& lent, std::optional<std::int64_t> only,
          double lr_scale, double grad_scale, bool collect_stats, bool loan_lasts, nb::list last) {
  const StepOptions options = {lr_scale, grad_scale, collect_stats};
  StepReport report;
  Loan(self, lent)
      .run([&] { report = only ? self.step_param(ParamId(*only), options) : self.step(options); },
           loan_lasts);
  const auto culprit =
      report.bad_param ? std::optional<std::string>(report.bad_param_name) : std::nullopt;
  last.append(nb::make_tuple(report.applied, report.grad_norm, culprit, report.stepped));
}

/// To a path, or with None to the bytes that it returns.
nb::object save(Optimizer& self, const nb::iterable& lent, const std::optional<nb::bytes>& path,
                bool weights, const Metadata& metadata) {
  const SaveOptions options = {weights, metadata};
  const Loan loan(self, lent);
  if (path) {
    loan.run([&, target = path_from(*path)] { self.save(target, options); });
    return nb::none();
  }
  std::size_t size = 0;
  loan.run([&] { size = self.checkpoint_bytes(options); });
  nb::bytes stored(nullptr, size);  // Nothing else has seen it yet, so it can be filled in place.
  const std::span memory(static_cast<std::byte*>(const_cast<void*>(stored.data())), size);
  loan.run([&] { self.save(memory, options); });
  return std::move(stored);
}

/// From a path, or from a `Buffer`. Returns the report's JSON.
std::string load(Optimizer& self, const nb::iterable& lent, nb::handle source,
                 const nb::bytes& json) {
  LoadOptions options;
  JsonOptions("load", json.c_str()).read("load", fields_of(options));
  LoadReport report;
  if (nb::isinstance<nb::bytes>(source)) {
    Loan(self, lent).run([&, path = path_from(nb::cast<nb::bytes>(source))] {
      report = self.load(path, options);
    });
  } else {
    Loan(self, lent).run([&, memory = nb::cast<const Buffer&>(source).span<const std::byte>()] {
      report = self.load(memory, options);
    });
  }
  return report_json(report).dump();
}

}  // namespace

void define_optimizer(nb::module_& module) {
  nb::class_<Optimizer>(module, "Optimizer")
      .def(nb::init())
      .def("set_options",
           [](Optimizer& self, const nb::bytes& json) {
             OptimizerOptions options = self.options();
             JsonOptions("optimizer", json.c_str()).read("optimizer", fields_of(options));
             self.set_options(options);
           })
      .def(
          "add_groups",
          [](Optimizer& self, const nb::bytes& rule, const std::optional<nb::bytes>& partner) {
            Precision precision;
            const Rule first = parse_rule({"group", rule.c_str()}, precision);
            if (!partner) return static_cast<std::int64_t>(self.add_group(first, precision));
            const Rule second = parse_rule({"partner", partner->c_str()}, precision);
            return static_cast<std::int64_t>(self.add_groups(first, second, precision).matrix);
          },
          nb::arg(), nb::arg().none())
      .def("add_recipe",
           [](Optimizer& self, const nb::bytes& json) {
             Precision precision;
             const Recipe recipe = parse_recipe(json.c_str(), precision);
             return static_cast<std::int64_t>(self.add_recipe(recipe, precision).matrix);
           })
      .def("set_rule",
           [](Optimizer& self, std::int64_t group, const nb::bytes& json) {
             const auto id = GroupId(group);
             self.set_rule(id, amend_rule(self.rule(id), self.precision(id), json.c_str()));
           })
      .def("add", add, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("remove",
           [](Optimizer& self, const nb::dict& params, nb::handle param) {
             self.remove(id_of(param));
             nb::del(params[param.attr("name")]);
           })
      .def("reset",
           [](Optimizer& self, nb::handle param) {
             without_gil([&, id = id_of(param)] { self.reset(id); });
           })
      .def("bind", bind)
      .def("unbind",
           [](Optimizer& self, const std::vector<std::int64_t>& ids) {
             for (const std::int64_t id : ids) unbind(self, ParamId(id));
           })
      .def("step", step, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg())
      .def("stats",
           [](const Optimizer& self, nb::handle param) {
             const std::optional<ParamStats> stats = self.stats(id_of(param));
             if (!stats)
               fail("no step with collect_stats has moved \"", self.name(id_of(param)), '"');
             return nb::make_tuple(stats->grad_norm, stats->update_rms, stats->update_ratio);
           })
      .def("average",
           [](Optimizer& self, const nb::iterable& lent, nb::handle param, const Buffer& out) {
             Loan(self, lent).run([&, id = id_of(param)] { self.average_array(id, out.array()); });
           })
      .def("zero_grad", [](Optimizer& self) { without_gil([&] { self.zero_grad(); }); })
      .def("save", save, nb::arg(), nb::arg().none(), nb::arg(), nb::arg())
      .def("load", load)
      .def("describe", &Optimizer::describe);
}

}  // namespace spanstep::internal::python
