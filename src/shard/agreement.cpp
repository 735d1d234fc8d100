#include "shard/agreement.h"

#include <bit>

#include "base/names.h"
#include "engine/definition.h"
#include "engine/options.h"
#include "exec/views.h"

namespace spanstep::internal {
namespace {

/// Takes statements, and keeps only their hash.
struct Digest {
  template <class... Parts>
  void state(const Parts&... parts) {
    (add(parts), ...);
  }

  template <class Part>
  void add(const Part& part) {
    if constexpr (std::is_same_v<Part, double>) {
      add(std::bit_cast<std::uint64_t>(part));
    } else if constexpr (std::is_same_v<Part, View>) {
      state(name_of(part.dtype), part.rank);
      for (const std::int64_t side : extent_of(part)) add(side);
    } else if constexpr (std::is_integral_v<Part>) {
      value = (value ^ static_cast<std::uint64_t>(part)) * 0x9E3779B97F4A7C15;
      value ^= value >> 29;
    } else {
      add(hash_name(part));
    }
  }

  std::uint64_t value = 0;
};

/// Takes statements, and writes them out, each ended by NUL.
struct Transcript {
  template <class... Parts>
  void state(const Parts&... parts) {
    value += text(shown(parts)..., '\0');
  }

  static std::string shown(double part) { return number_text(part); }
  static std::string shown(const View& part) { return name_of(part.dtype) + shape_text(part); }
  template <class Part>
  static const Part& shown(const Part& part) {
    return part;
  }

  std::string value;
};

template <class Sink, class... Owner>
void describe_fields(Sink& sink, const Fields& fields, const Owner&... owner) {
  for (const Field& field : fields) {
    const auto is = [&](const auto&... value) {
      sink.state(owner..., field.name, " is ", value...);
    };
    const auto describe = [&]<class Target>(const Target& target) {
      if constexpr (std::is_same_v<Target, Choice>) {
        is(target.names[target.get()]);
      } else if constexpr (std::is_same_v<Target, bool*>) {
        is(*target ? "true" : "false");
      } else if constexpr (std::is_same_v<Target, std::optional<bool>*>) {
        is(!*target ? "not set" : **target ? "true" : "false");
      } else if constexpr (requires { target->has_value(); }) {
        *target ? is(**target) : is("off");
      } else if constexpr (std::is_same_v<Target, std::array<double, 2>*>) {
        is((*target)[0], ", ", (*target)[1]);
      } else if constexpr (std::is_same_v<Target, PresetOrList>) {
        if (*target.list) {
          for (const auto& [a, b, c] : **target.list) is("a list with ", a, ", ", b, ", ", c);
        } else {
          is(target.preset.names[target.preset.get()]);
        }
      } else {
        is(*target);
      }
    };
    std::visit(describe, field.target);
  }
}

template <class Sink>
void describe_group(Sink& sink, const Group& group, std::size_t id) {
  sink.state("group ", id, " is ", name_of(group.rule));
  describe_fields(sink,
                  fields_of(bindable(group.rule)).append_all(fields_of(bindable(group.precision))),
                  "group ", id, "'s ");
}

template <class Sink>
void describe_param(Sink& sink, const Parameter& param) {
  const std::size_t id = param.slot;
  sink.state("parameter ", id, " is \"", param.name, "\", ", param.weights(), " in group ",
             param.group, ", after step ", param.state.steps());
  if (param.state.is_blank()) sink.state("parameter ", id, " has no state yet");
  for (const Folding::Axis& axis : param.places.folding().axes()) {
    sink.state("parameter ", id, " has an axis of ", axis.side, " that is folded into axis ",
               axis.into, " with the step ", axis.step);
  }
  for (const StateTensor& tensor : param.state.tensors().tensors())
    sink.state("parameter ", id, " has ", tensor.name,
               param.state.holds(tensor.name) ? "" : ", not yet started");
  if (const View output = param.places.step_views().output; output.rank > 0)
    sink.state("parameter ", id, " has an output, ", output);
}

/// Threads, instruction sets, layouts and gradients are each rank's own affair.
template <class Sink>
Sink describe_call(const Catalog& catalog, const Call& call, const Parameter* only) {
  Sink sink;
  sink.state("spanstep is ", version());
  sink.state("the call is ", call.name);
  describe_fields(sink, call.arguments);
  if (call.param) sink.state("the parameter is ", static_cast<std::int64_t>(*call.param));
  describe_fields(sink, shared_fields(bindable(catalog.options)));
  if (only != nullptr) {
    sink.state("there are ", catalog.params.size(), " parameters");
    describe_group(sink, catalog.group_of(*only), only->group);
    describe_param(sink, *only);
    return sink;
  }
  for (std::size_t id = 0; id < catalog.groups.size(); ++id)
    describe_group(sink, catalog.groups[id], id);
  sink.state("there are no more groups");
  for (const auto& param : catalog.params) describe_param(sink, *param);
  sink.state("there are no more parameters");
  return sink;
}

/// The statement that holds position `at`.
const char* statement_at(const std::string& transcript, std::size_t at) {
  return transcript.c_str() + (at == 0 ? 0 : transcript.rfind('\0', at - 1) + 1);
}

}  // namespace

void check_agreement(Collective& collective, const Catalog& catalog, const Call& call,
                     const Parameter* only) {
  std::uint64_t first = 0;
  int dissenter = 0;
  collective.gather(
      1, [&](std::size_t) { return describe_call<Digest>(catalog, call, only).value; },
      [&](int from, std::size_t, std::uint64_t digest) {
        if (from == 0) first = digest;
        if (dissenter == 0 && digest != first) dissenter = from;
      });
  if (dissenter == 0) return;
  std::string message;
  collective.run([&] {
    const std::string own = describe_call<Transcript>(catalog, call, only).value;
    const std::string a = collective.text_of(0, own);
    const std::string b = collective.text_of(dissenter, own);
    const std::size_t at = std::ranges::mismatch(a, b).in1 - a.begin();
    message = text("the ranks disagree: on rank 0, ", statement_at(a, at), "; but on rank ",
                   dissenter, ", ", statement_at(b, at));
  });
  fail_as(ErrorCode::mismatch, message);
}

}  // namespace spanstep::internal
