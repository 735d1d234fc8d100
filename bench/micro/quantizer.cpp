#include "harness.h"

namespace micro {
namespace {

using namespace spanstep;

constexpr std::int64_t kDim = 128;

/// Pages that have been quantized once.
struct Pages {
  Pages(LutOptions options, const Setup& setup, std::int64_t count, std::int64_t tokens)
      : array(count * tokens * kDim), view(stack(array.floats(), count, tokens, kDim)) {
    options.threads = setup.threads;
    options.isa = setup.isa;
    lut = Lut(options);
    codes.resize(lut.layout(view).code_count());
    codebooks.resize(lut.layout(view).level_count());
    lut.quantize(view, codes, codebooks);
  }

  const PackedPage& packed() {
    if (!page) page = lut.pack(array.matrix(view.shape[1], kDim));
    return *page;
  }

  std::optional<PackedPage> page;
  Array out{4 * 8192};
  Array array;
  View view;
  Lut lut;
  std::vector<std::uint8_t> codes;
  std::vector<float> codebooks;
};

/// `action` handles `share` of the values, reading or writing a float and a code for each.
void add_operation(const std::string& name, const LutOptions& options, std::int64_t pages,
                   std::int64_t tokens, double share, const std::function<void(Pages&)>& action) {
  const std::string shape = std::to_string(pages) + 'x' + std::to_string(tokens) + "x128";
  const std::string label = "lut/" + name + '/' + std::to_string(options.bits) + "_bits/" + shape;
  add(label, options.bits == 4 && pages == 128, [=](benchmark::State& state, const Setup& setup) {
    Pages data(options, setup, pages, tokens);
    const double values = share * static_cast<double>(data.view.size());
    measure(state, setup, {values, 5 * values, Limit::streaming}, [&] { action(data); });
  });
}

}  // namespace

void add_quantizer() {
  const auto quantize = [](Pages& p) { p.lut.quantize(p.view, p.codes, p.codebooks); };
  for (const std::int64_t bits : {2, 4, 8}) {
    add_operation("quantize", {.bits = bits}, 128, 64, 1, quantize);
    add_operation("dequantize", {.bits = bits}, 128, 64, 1,
                  [](Pages& p) { p.lut.dequantize(p.codes, p.codebooks, p.view); });
  }
  add_operation("quantize", {}, 1280, 64, 1, quantize);
  add_operation("quantize", {}, 1, 8192, 1, quantize);
  add_operation("quantize_tanh", {.preconditioner = Preconditioner::tanh}, 128, 64, 1, quantize);
  add_operation("quantize_quantile", {.fit = Fit::quantile}, 128, 64, 1, quantize);
  add_operation("quantize_optimal", {.fit = Fit::optimal}, 16, 64, 1, quantize);
  add_operation("fit", {}, 128, 64, 1, [](Pages& p) { p.lut.fit(p.view, p.codebooks); });
  add_operation("encode", {}, 128, 64, 1,
                [](Pages& p) { p.lut.encode(p.view, p.codebooks, p.codes); });
  add_operation("measure", {}, 128, 64, 1,
                [](Pages& p) { p.lut.measure(p.view, p.codes, p.codebooks); });
  add_operation("pack", {}, 1, 8192, 1, [](Pages& p) { p.lut.pack(p.array.matrix(8192, kDim)); });
  add_operation("unpack", {}, 1, 8192, 1,
                [](Pages& p) { p.lut.unpack(p.packed(), 0, p.array.matrix(8192, kDim)); });
  add_operation("scores", {}, 1, 8192, 1, [](Pages& p) {
    p.lut.scores(p.packed(), p.array.matrix(4, kDim), p.out.matrix(4, 8192));
  });
  add_operation("mix", {}, 1, 8192, 1, [](Pages& p) {
    p.lut.mix(p.packed(), p.array.matrix(4, 8192), p.out.matrix(4, kDim));
  });
  add_operation("dequantize_range", {}, 128, 64, 0.5, [](Pages& p) {
    p.lut.dequantize_range(p.codes, p.codebooks, 64, 5, p.view.slice(1, 0, 32));
  });
  add_operation("decode_group", {}, 128, 64, 1, [](Pages& p) {
    p.lut.decode_group(p.codes, std::span(p.codebooks).first(16),
                       flat(p.array.floats(), p.view.size()));
  });
}

}  // namespace micro
