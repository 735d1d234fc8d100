#include "core.h"

#include <chrono>
#include <thread>

#include "spanstep/c_api.h"
#include "spanstep/error.h"
#include "xla_step.h"

namespace spanstep::internal::python {
namespace {

void raise_in_python(const Error& error) {
  // A path in the message need not be UTF-8.
  nb::object arguments = nb::steal(PyUnicode_DecodeFSDefault(error.what()));
  PyObject* kind = PyExc_ValueError;
  if (error.code() == ErrorCode::out_of_memory) kind = PyExc_MemoryError;
  if (error.code() == ErrorCode::unsupported) kind = PyExc_NotImplementedError;
  if (error.code() == ErrorCode::io) kind = PyExc_OSError;
  if (error.cause()) arguments = nb::make_tuple(error.cause().value(), arguments);
  PyErr_SetObject(kind, arguments.ptr());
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

}  // namespace

Buffer::Buffer(nb::handle object, bool is_bf16) : as_bf16(is_bf16) {
  if (nb::try_cast(object, memory, false)) return;
  throw nb::type_error(
      "it is not an array on the CPU, with DLPack or the buffer protocol and strides of whole "
      "elements");
}

DType Buffer::dtype() const {
  const nb::dlpack::dtype type = memory.dtype();
  const auto code = static_cast<nb::dlpack::dtype_code>(type.code);
  if (as_bf16 || (code == nb::dlpack::dtype_code::Bfloat && type.bits == 16)) return DType::bf16;
  if (type == nb::dtype<float>()) return DType::f32;
  if (type == nb::dtype<double>()) return DType::f64;
  if (code == nb::dlpack::dtype_code::Float && type.bits == 16) return DType::f16;
  throw nb::type_error("an array's dtype must be float32, float64, float16 or bfloat16");
}

Array Buffer::array() const {
  return {const_cast<void*>(memory.data()), dtype(),
          Array::Sides(memory.shape_ptr(), memory.ndim()),
          Array::Sides(memory.stride_ptr(), memory.ndim())};
}

View Buffer::view() const {
  const Array all = array();
  return {all.data,
          all.dtype,
          all.rank,
          {all.shape[0], all.shape[1], all.shape[2]},
          {all.strides[0], all.strides[1], all.strides[2]}};
}

// Before 3.14, an interpreter that is exiting ends a daemon thread when that asks for the GIL, by
// unwinding its stack. Destructors would then use Python without the GIL, or abort. So such a
// thread sleeps until the process ends, as it does in later versions.
void without_gil(const std::function<void()>& work) {
  struct Sleeper {
    ~Sleeper() {
      while (is_unwinding) std::this_thread::sleep_for(std::chrono::hours(1));
    }
    bool is_unwinding = true;
  } sleeper;
  PyThreadState* const thread = PyEval_SaveThread();
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  // Through a pointer, so that no declaration can tell the compiler that it never unwinds.
  void (*const volatile restore)(PyThreadState*) = PyEval_RestoreThread;
  restore(thread);
  sleeper.is_unwinding = false;
  if (failure) std::rethrow_exception(failure);
}

std::filesystem::path path_from(const nb::bytes& path) {
  if (std::string_view(path.c_str()).size() != path.size())
    throw nb::value_error("a path holds NUL");
  return reinterpret_cast<const char8_t*>(path.c_str());
}

}  // namespace spanstep::internal::python

NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace spanstep::internal::python;
  nb::set_leak_warnings(false);  // What a daemon thread holds at the exit is never freed.
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*unused*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const spanstep::Error& error) {
      raise_in_python(error);
    }
  });
  nb::class_<Buffer>(module, "Buffer")
      .def(nb::init<nb::handle, bool>(), nb::arg().none(), nb::arg())
      .def_prop_ro("address", [](const Buffer& own) { return std::uintptr_t(own.memory.data()); })
      .def_prop_ro("dtype", [](const Buffer& own) { return static_cast<int>(own.dtype()); })
      .def_prop_ro("shape",
                   [](const Buffer& own) {
                     return std::vector(own.memory.shape_ptr(),
                                        own.memory.shape_ptr() + own.memory.ndim());
                   })
      .def_prop_ro("strides", [](const Buffer& own) {
        return std::vector(own.memory.stride_ptr(), own.memory.stride_ptr() + own.memory.ndim());
      });
  module.def("version", spanstep_version);
  module.def("dlpack_flags", dlpack_flags);
  module.def("xla_handler", [] { return nb::capsule(xla_handler()); });
  module.def("schedule", [](const nb::bytes& settings, std::int64_t step) {
    double scale = 0;
    if (spanstep_schedule(settings.c_str(), step, &scale) == SPANSTEP_OK) return scale;
    throw nb::value_error(spanstep_last_error());
  });
  define_tables(module);
  define_optimizer(module);
  define_quantizer(module);
}
