// spanstep._core: the C interface, call for call. What a call writes through a pointer is returned,
// and its status becomes an exception. The package's classes see to locks and lifetimes.
//
// An exception such as KeyboardInterrupt can fall between any two lines of Python, but not within a
// call. So every call takes two keywords, for what must happen together with it:
//
//   lent=[...]                    Arrays that an optimizer has for this call alone: see `Loan`.
//   record=(mapping, key, value)  On success, mapping[key] becomes (value, *results).

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <chrono>
#include <memory>
#include <optional>
#include <thread>
#include <tuple>

#include "buffer.h"
#include "loan.h"
#include "tables.h"
#include "xla_step.h"

namespace spanstep::internal::python {
namespace {

template <class T>
constexpr void (*kDestroy)(T*) = nullptr;
template <>
constexpr auto kDestroy<spanstep_optimizer> = spanstep_optimizer_destroy;
template <>
constexpr auto kDestroy<spanstep_lut> = spanstep_lut_destroy;
template <>
constexpr auto kDestroy<spanstep_page> = spanstep_page_destroy;
template <>
constexpr auto kDestroy<spanstep_kv> = spanstep_kv_destroy;

template <class T>
concept Opaque = kDestroy<std::remove_const_t<T>>
!= nullptr;

template <class T>
struct Handle {
  std::shared_ptr<T> owner;
};

/// The Python arguments that are still to be converted.
struct Given {
  nb::handle next() {
    if (used == all.size()) throw nb::type_error("too few arguments");
    return all[used++];
  }

  const nb::args& all;
  std::size_t used = 0;
};

/// Converts one argument of a C function: `get` is called with the GIL released.
template <class T>
struct Argument {
  explicit Argument(Given& given) {
    if (!nb::try_cast(given.next(), value))
      throw nb::type_error(std::is_integral_v<T> ? "a whole number is needed"
                                                 : "a number is needed");
  }
  [[nodiscard]] T get() const { return value; }

  T value = {};
};

/// Raw memory, whose type and size the package has checked.
template <class T>
struct Argument<T*> {
  explicit Argument(Given& given)
      : data(static_cast<T*>(nb::cast<const Buffer&>(given.next()).data())) {}
  [[nodiscard]] T* get() const { return data; }

  T* data;
};

template <Opaque T>
struct Argument<T*> {
  explicit Argument(Given& given)
      : object(nb::cast<Handle<std::remove_const_t<T>>&>(given.next()).owner.get()) {}
  [[nodiscard]] T* get() const { return object; }

  T* object;
};

/// From bytes.
template <>
struct Argument<const char*> {
  explicit Argument(Given& given) : bytes(nb::cast<nb::bytes>(given.next())), value(bytes.c_str()) {
    if (std::string_view(value).size() != bytes.size())
      throw nb::value_error("a name or path holds NUL");
  }
  [[nodiscard]] const char* get() const { return value; }

  nb::bytes bytes;
  const char* value;
};

/// From a buffer, or None.
template <class T, T (Buffer::*kConvert)() const>
struct Described {
  explicit Described(Given& given) {
    if (const nb::handle object = given.next(); !object.is_none())
      value = (nb::cast<const Buffer&>(object).*kConvert)();
  }
  [[nodiscard]] const T* get() const { return value ? &*value : nullptr; }

  std::optional<T> value;
};
template <>
struct Argument<const spanstep_view*> : Described<spanstep_view, &Buffer::as_view> {
  using Described::Described;
};
template <>
struct Argument<const spanstep_array*> : Described<spanstep_array, &Buffer::as_array> {
  using Described::Described;
};

template <>
struct Argument<const spanstep_step_options*> {
  explicit Argument(Given& given)
      : options{Argument<double>(given).value, Argument<double>(given).value,
                Argument<std::int32_t>(given).value} {}
  [[nodiscard]] const spanstep_step_options* get() const { return &options; }

  spanstep_step_options options;
};

nb::object to_python(std::int64_t number) { return nb::int_(number); }
nb::object to_python(double number) { return nb::float_(number); }
nb::object to_python(const char* text) {
  return text == nullptr ? nb::none() : nb::object(nb::str(text));
}
nb::object to_python(const spanstep_step_report& report) {
  return nb::make_tuple(report.applied != 0, report.grad_norm, to_python(report.bad_param_name));
}
nb::object to_python(const spanstep_param_stats& stats) {
  return nb::make_tuple(stats.grad_norm, stats.update_rms, stats.update_ratio);
}
nb::object to_python(const spanstep_page_info& info) {
  return nb::make_tuple(nb::bytes(info.stored, info.bytes), info.tokens, info.dim);
}
template <Opaque T>
nb::object to_python(T* object) {
  return nb::cast(Handle<T>{{object, kDestroy<T>}});
}

template <class T>
concept Result = !std::is_const_v<T> &&
                 (std::is_pointer_v<T> || std::is_same_v<T, std::int64_t> ||
                  std::is_same_v<T, double> || std::is_same_v<T, spanstep_step_report> ||
                  std::is_same_v<T, spanstep_param_stats> || std::is_same_v<T, spanstep_page_info>);

template <Result T>
struct Argument<T*> {
  explicit Argument(Given& /*given*/) {}
  T* get() { return &result; }

  T result = {};
};

PyObject* exception_for(spanstep_status status) {
  switch (status) {
    case SPANSTEP_OUT_OF_MEMORY:
      return PyExc_MemoryError;
    case SPANSTEP_UNSUPPORTED:
      return PyExc_NotImplementedError;
    case SPANSTEP_INTERNAL_ERROR:
      return PyExc_RuntimeError;
    case SPANSTEP_IO_ERROR:
      return PyExc_OSError;
    default:
      return PyExc_ValueError;
  }
}

/// Runs `work`, which must not throw, while other threads have the interpreter.
///
/// Before 3.14, an interpreter that is exiting ends a daemon thread when that asks for the GIL, by
/// unwinding its stack. Destructors would then use Python without the GIL, or abort. So such a
/// thread sleeps until the process ends, as it does in later versions.
template <class Work>
spanstep_status without_gil(Work work) {
  struct Sleeper {
    ~Sleeper() {
      while (is_unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
    }
    bool is_unwinding = true;
  } sleeper;
  PyThreadState* const thread = PyEval_SaveThread();
  const spanstep_status status = work();
  // Through a pointer, so that no declaration can tell the compiler that it never unwinds.
  void (*const volatile restore)(PyThreadState*) = PyEval_RestoreThread;
  restore(thread);
  sleeper.is_unwinding = false;
  return status;
}

/// One call, so that a step's report is recorded whole.
spanstep_status step_and_count(spanstep_optimizer* optimizer, const spanstep_step_options* options,
                               spanstep_step_report* report, std::int64_t* stepped) {
  const spanstep_status status = spanstep_optimizer_step(optimizer, options, report);
  return status > SPANSTEP_SKIPPED ? status : spanstep_optimizer_stepped(optimizer, stepped);
}

/// The flags of a capsule of DLPack 1. Older ones have none.
std::uint64_t dlpack_flags(nb::handle capsule) {
  struct Head {
    std::uint32_t major, minor;
    void* context;
    void (*deleter)(void*);
    std::uint64_t flags;
  };
  const char* const name = "dltensor_versioned";
  if (PyCapsule_IsValid(capsule.ptr(), name) == 0) return 0;
  return static_cast<const Head*>(PyCapsule_GetPointer(capsule.ptr(), name))->flags;
}

template <class... Parameters>
void define(nb::module_& module, const char* name, spanstep_status (*function)(Parameters...)) {
  module.def(name, [function](const nb::args& all, const nb::kwargs& keywords) {
    Given given = {all};
    Loan loan;
    if (keywords.contains("lent")) {
      Given first = {all};
      loan = Loan(Argument<spanstep_optimizer*>(first).get(), keywords["lent"]);
    }
    const auto call = [&](Argument<Parameters>... arguments) {
      const spanstep_status status = without_gil([&] {
        spanstep_status outcome = loan.bind();
        if (outcome == SPANSTEP_OK) outcome = function(arguments.get()...);
        loan.unbind();
        return outcome;
      });
      if (status > SPANSTEP_SKIPPED) {
        // A path in the message need not be UTF-8.
        PyErr_SetObject(exception_for(status),
                        nb::steal(PyUnicode_DecodeFSDefault(spanstep_last_error())).ptr());
        throw nb::python_error();
      }
      nb::list results;
      const auto collect = [&](const auto& argument) {
        if constexpr (requires { argument.result; }) results.append(to_python(argument.result));
      };
      (collect(arguments), ...);
      if (keywords.contains("record")) {
        const nb::tuple record = nb::cast<nb::tuple>(keywords["record"]);
        nb::list entry;
        entry.append(record[2]);
        entry.extend(results);
        nb::cast<nb::dict>(record[0])[nb::object(record[1])] = nb::tuple(entry);
      }
      return results;
    };
    // Braces convert from left to right.
    return std::apply(call, std::tuple<Argument<Parameters>...>{Argument<Parameters>(given)...});
  });
}

}  // namespace
}  // namespace spanstep::internal::python

#define SPANSTEP_DEFINE(name) define(module, #name, spanstep_##name)

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace spanstep::internal::python;
  nb::set_leak_warnings(false);  // What a daemon thread holds at the exit is never freed.
  nb::class_<Buffer>(module, "Buffer")
      .def(nb::init<nb::handle, bool>(), nb::arg().none(), nb::arg())
      .def_rw("is_bound", &Buffer::is_bound)
      .def_prop_ro(
          "address",
          [](const Buffer& own) { return reinterpret_cast<std::uintptr_t>(own.array.data()); })
      .def_prop_ro("dtype", &Buffer::dtype)
      .def_prop_ro("shape",
                   [](const Buffer& own) {
                     return std::vector(own.array.shape_ptr(),
                                        own.array.shape_ptr() + own.array.ndim());
                   })
      .def_prop_ro("strides", [](const Buffer& own) {
        return std::vector(own.array.stride_ptr(), own.array.stride_ptr() + own.array.ndim());
      });
  const nb::class_<Handle<spanstep_optimizer>> optimizer(module, "OptimizerHandle");
  const nb::class_<Handle<spanstep_lut>> lut(module, "LutHandle");
  const nb::class_<Handle<spanstep_page>> page(module, "PageHandle");
  const nb::class_<Handle<spanstep_kv>> kv(module, "KvHandle");
  module.def("version", spanstep_version);
  module.def("option_tables", option_tables);
  module.def("dlpack_flags", dlpack_flags);
  module.def("leaf_layout", leaf_layout);
  module.def("xla_handler", [] { return nb::capsule(xla_handler()); });
  define(module, "optimizer_step", step_and_count);
  SPANSTEP_DEFINE(schedule);
  SPANSTEP_DEFINE(optimizer_create);
  SPANSTEP_DEFINE(optimizer_set_options);
  SPANSTEP_DEFINE(optimizer_add_group);
  SPANSTEP_DEFINE(optimizer_add_recipe);
  SPANSTEP_DEFINE(optimizer_set_rule);
  SPANSTEP_DEFINE(optimizer_describe);
  SPANSTEP_DEFINE(optimizer_add_array);
  SPANSTEP_DEFINE(optimizer_set_grad_array);
  SPANSTEP_DEFINE(optimizer_set_weights_array);
  SPANSTEP_DEFINE(optimizer_set_grad_rows);
  SPANSTEP_DEFINE(optimizer_average_array);
  SPANSTEP_DEFINE(optimizer_get_stats);
  SPANSTEP_DEFINE(optimizer_zero_grad);
  SPANSTEP_DEFINE(optimizer_save_with);
  SPANSTEP_DEFINE(optimizer_checkpoint_bytes_with);
  SPANSTEP_DEFINE(optimizer_save_memory_with);
  SPANSTEP_DEFINE(optimizer_load_with);
  SPANSTEP_DEFINE(optimizer_load_memory);
  SPANSTEP_DEFINE(optimizer_load_report);
  SPANSTEP_DEFINE(lut_create);
  SPANSTEP_DEFINE(lut_sizes);
  SPANSTEP_DEFINE(lut_quantize);
  SPANSTEP_DEFINE(lut_dequantize);
  SPANSTEP_DEFINE(lut_pack);
  SPANSTEP_DEFINE(lut_unpack);
  SPANSTEP_DEFINE(lut_scores);
  SPANSTEP_DEFINE(lut_mix);
  SPANSTEP_DEFINE(page_create);
  SPANSTEP_DEFINE(page_describe);
  SPANSTEP_DEFINE(kv_create);
  SPANSTEP_DEFINE(kv_fork);
  SPANSTEP_DEFINE(kv_extend);
  SPANSTEP_DEFINE(kv_append);
  SPANSTEP_DEFINE(kv_read);
  SPANSTEP_DEFINE(kv_observe);
  SPANSTEP_DEFINE(kv_attend);
  SPANSTEP_DEFINE(kv_attend_part);
  SPANSTEP_DEFINE(kv_truncate);
  SPANSTEP_DEFINE(kv_tokens);
  SPANSTEP_DEFINE(kv_bytes);
  SPANSTEP_DEFINE(kv_allocated_bytes);
  SPANSTEP_DEFINE(kv_save);
  SPANSTEP_DEFINE(kv_load);
  SPANSTEP_DEFINE(kv_saved_bytes);
  SPANSTEP_DEFINE(kv_save_memory);
  SPANSTEP_DEFINE(kv_load_memory);
}
