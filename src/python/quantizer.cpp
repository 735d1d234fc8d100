// spanstep._core's Lut, PackedPage and KvCache.
#include <nanobind/stl/array.h>

#include "base/json_options.h"
#include "core.h"
#include "kv/layer.h"
#include "lut/options.h"
#include "spanstep/lut.h"

namespace spanstep::internal::python {
namespace {

template <class Object, class Options>
void construct(Object* self, const nb::bytes& json) {
  const char* const owner = std::is_same_v<Object, Lut> ? "lut" : "kv";
  Options options;
  JsonOptions(owner, json.c_str()).read(owner, fields_of(options));
  new (self) Object(options);
}

/// How Python passes an argument of this type, and the argument from that.
template <class T>
struct Passed {
  using Type = T;
  static T get(T given) { return given; }
};
template <class Void>
struct Passed<const BasicView<Void>&> {
  using Type = const Buffer&;
  static View get(const Buffer& given) { return given.view(); }
};
template <class T>
struct Passed<std::span<T>> {
  using Type = const Buffer&;
  static std::span<T> get(const Buffer& given) { return given.span<T>(); }
};

/// A method that takes its views and spans as `Buffer`s, and runs without the GIL.
template <class Object, class... Arguments>
auto released(void (Object::*method)(Arguments...)) {
  return [method](Object& self, typename Passed<Arguments>::Type... given) {
    without_gil([&] { (self.*method)(Passed<Arguments>::get(given)...); });
  };
}

void attend(KvCache& self, const Buffer& queries, double scale, const Buffer& out,
            const Buffer& log_sum_exp, const std::vector<const Buffer*>& new_tokens,
            std::optional<std::array<std::int64_t, 2>> range, const Buffer* ranges,
            bool is_causal) {
  KvRequest request = {.queries = queries.view(),
                       .scale = scale,
                       .out = out.view(),
                       .is_causal = is_causal,
                       .log_sum_exp = log_sum_exp.view()};
  if (!new_tokens.empty()) {
    request.keys = new_tokens.at(0)->view();
    request.values = new_tokens.at(1)->view();
  }
  if (range) request.range = {(*range)[0], (*range)[1]};
  if (ranges != nullptr) request.ranges = ranges->span<const KvRange>();
  without_gil([&] { self.attend(request); });
}

}  // namespace

void define_quantizer(nb::module_& module) {
  nb::class_<PackedPage>(module, "PackedPage")
      .def("__init__",
           [](PackedPage* self, const Buffer& stored) {
             new (self) PackedPage(stored.span<std::byte>());
           })
      .def("describe", [](const PackedPage& self) {
        return nb::make_tuple(nb::bytes(self.bytes().data(), self.bytes().size()), self.tokens(),
                              self.dim());
      });
  nb::class_<Lut>(module, "Lut")
      .def("__init__", construct<Lut, LutOptions>)
      .def("sizes",
           [](const Lut& self, const Buffer& values) {
             const LutLayout layout = self.layout(values.view());
             return nb::make_tuple(layout.code_count(), layout.level_count());
           })
      .def("quantize", released(&Lut::quantize))
      .def("dequantize", released(&Lut::dequantize))
      .def("pack",
           [](Lut& self, const Buffer& values) {
             std::optional<PackedPage> page;
             without_gil([&] { page = self.pack(values.view()); });
             return page;
           })
      .def("unpack", released(&Lut::unpack))
      .def("scores", released(&Lut::scores))
      .def("mix", released(&Lut::mix));
  nb::class_<KvCache>(module, "KvCache")
      .def("__init__", construct<KvCache, KvOptions>)
      .def("fork", &KvCache::fork)
      .def("append", released(&KvCache::append))
      .def("observe", released(&KvCache::observe))
      .def("attend", attend, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg().none(), nb::arg().none(), nb::arg())
      .def("read", released(&KvCache::read))
      .def("truncate", released(&KvCache::truncate))
      .def("erase",
           [](KvCache& self, std::int64_t first, std::int64_t end) {
             without_gil([&] { self.erase({first, end}); });
           })
      .def("save",
           [](const KvCache& self, const nb::bytes& path) {
             without_gil([&, target = path_from(path)] { self.save(target); });
           })
      .def("load",
           [](KvCache& self, const nb::bytes& path) {
             without_gil([&, source = path_from(path)] { self.load(source); });
           })
      .def("saved_bytes", &KvCache::saved_bytes)
      .def("save_bytes",
           [](const KvCache& self, const Buffer& memory) {
             without_gil([&] { self.save(memory.span<std::byte>()); });
           })
      .def("load_bytes", released<KvCache, std::span<const std::byte>>(&KvCache::load))
      .def("tokens", &KvCache::tokens)
      .def("bytes", &KvCache::bytes)
      .def("allocated_bytes", &KvCache::allocated_bytes);
}

}  // namespace spanstep::internal::python
