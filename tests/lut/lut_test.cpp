#include <cmath>

#include "support/catch.h"
#include "support/executors.h"
#include "support/quantized.h"

namespace test {
namespace {

using namespace spanstep;

TEST_CASE("every value decodes to the nearest level of its own codebook") {
  const Tensor values({3, 22, 45}, gaussian(2970, 1));
  const Values original = values.values();
  for (const Isa isa : available_isas()) {
    for (int bits = 1; bits <= 8; ++bits) {
      CAPTURE(name_of(isa), bits);
      Quantized q({.bits = bits, .group_size = 19, .segment_count = 4, .isa = isa}, values.view);
      const Values decoded = q.decoded();
      int wrong = 0;
      for (std::size_t i = 0; i < original.size(); ++i) {
        const std::size_t token = i / 45 % 22;
        const std::size_t segment = token < 12 ? token / 6 : 2 + (token - 12) / 5;
        const auto book =
            std::span(q.codebooks)
                .subspan(((i / 990 * 3 + i % 45 / 19) * 4 + segment) << bits, 1 << bits);
        const auto gap = [&](float level) { return std::abs(level - original[i]); };
        const bool right = decoded[i] == book[q.codes[i / 45 * 57 + i % 45]] &&
                           std::ranges::is_sorted(book) &&
                           gap(decoded[i]) <= gap(std::ranges::min(book, {}, gap)) + 1e-6;
        wrong += right ? 0 : 1;
      }
      CHECK(wrong == 0);
    }
  }
}

TEST_CASE("threads, layouts and input types do not change a code") {
  const Shape shape = {5, 64, 80};
  const Values values = coarse(gaussian(count_of(shape), 2));
  for (const Preconditioner preconditioner : {Preconditioner::none, Preconditioner::tanh}) {
    LutOptions options = {.segment_count = 3, .preconditioner = preconditioner, .threads = 1};
    Quantized expected(options, Tensor(shape, values).view);
    for (const int threads : {2, 3, 7}) {
      options.threads = threads;
      CHECK(bool(Quantized(options, Tensor(shape, values).view) == expected));
    }
    ShuffledExecutor shuffled;
    ThreadExecutor threaded;
    for (const Layout layout : kLayouts) {
      for (const DType dtype : kDTypes) {
        options.executor = dtype == DType::f32 ? static_cast<Executor*>(&threaded) : &shuffled;
        const Tensor tensor(shape, values, dtype, layout);
        Quantized q(options, tensor.view);
        CHECK(bool(q == expected));
        q.lut.dequantize(q.codes, q.codebooks, tensor.view);
        CHECK(same_bits(tensor.values(), Tensor(shape, expected.decoded(), dtype).values()));
        CHECK(tensor.fences_intact());
      }
    }
  }
}

TEST_CASE("a range of tokens is that slice of the full decode") {
  const Tensor values({2, 50, 20}, gaussian(2000, 3));
  Quantized q({.group_size = 8, .segment_count = 4}, values.view);
  write(values.view, q.decoded());
  const Tensor part({2, 32, 20});
  q.lut.dequantize_range(q.codes, q.codebooks, 50, 5, part.view);
  CHECK(part.values() == read(values.view.slice(1, 5, 32)));
  check_error([&] { q.lut.dequantize_range(q.codes, q.codebooks, 50, 19, part.view); },
              {"32 tokens from token 19", "50"});
}

TEST_CASE("decoding uses the encoder's segments") {
  const Values column = {0, 10, 20, 30, 40, 50};
  Quantized q({.bits = 1, .group_size = 1, .segment_count = 4}, matrix(column.data(), 6, 1));
  CHECK(q.decoded() == column);
  Values out(6);
  q.lut.decode_group(q.codes, q.codebooks, matrix(out.data(), 6, 1));
  CHECK(out == column);
}

TEST_CASE("a group decodes by one codebook, one per segment or one per element") {
  Lut lut({.bits = 1});
  const std::vector<std::uint8_t> codes = {0, 1, 1, 0};
  const Values books = {1, 2, 3, 4, 5, 6, 7, 8};
  Values out(4);
  const auto decode = [&](std::size_t count, const View& view) {
    lut.decode_group(codes, std::span(books).first(2 * count), view);
    return out;
  };
  CHECK(decode(1, out) == Values{1, 2, 2, 1});
  CHECK(decode(1, matrix(out.data(), 2, 2)) == Values{1, 2, 2, 1});
  CHECK(decode(2, matrix(out.data(), 2, 2)) == Values{1, 2, 4, 3});
  CHECK(decode(4, out) == Values{1, 4, 6, 7});
  check_error([&] { decode(3, out); }, {"there are 3", "1 or 4"});
  check_error([&] { decode(3, matrix(out.data(), 2, 2)); }, {"there are 3", "1 to 2"});
}

TEST_CASE("extreme values give finite, sorted levels and do not disturb small ones") {
  for (const Isa isa : available_isas()) {
    for (const Preconditioner preconditioner : {Preconditioner::none, Preconditioner::tanh}) {
      for (const Values& values :
           {Values{-3e38F, 3e38F}, Values{3e38F, 3.3e38F, 3.4e38F, -3e38F}}) {
        const Quantized q({.bits = 2,
                           .group_size = std::ssize(values),
                           .preconditioner = preconditioner,
                           .isa = isa},
                          matrix(values.data(), 1, std::ssize(values)));
        CHECK(all_finite(q.codebooks));
        CHECK(std::ranges::is_sorted(q.codebooks));
      }
    }
    const Values mixed = {-3e38F, 1, 2, 3e38F};
    CHECK(
        Quantized({.bits = 2, .group_size = 4, .isa = isa}, matrix(mixed.data(), 1, 4)).decoded() ==
        mixed);
  }
}

TEST_CASE("segments are clamped to the tokens, and no tokens give an empty result") {
  const Tensor three({3, 8});
  CHECK(Lut({.segment_count = 9}).layout(three.view).segments == 3);
  CHECK(Lut({.segment_count = 0}).layout(three.view).segments == 1);
  Quantized none({}, Tensor({0, 8}).view);
  CHECK((none.codes.empty() && none.codebooks.empty() && none.decoded().empty()));
}

TEST_CASE("bad quantizer input is named, and nothing is written") {
  check_error([] { Lut({.bits = 0}); }, {"bits is 0", "[1, 8]"});
  check_error([] { Lut({.bits = 9}); }, {"bits is 9"});
  check_error([] { Lut({.group_size = 0}); }, {"group_size is 0"});
  check_error([] { Lut({.precondition_strength = NAN}); }, {"precondition_strength is nan"});

  Values values = gaussian(120, 4);
  const View pages = stack(values.data(), 2, 6, 10);
  Quantized q({.bits = 3, .group_size = 4}, pages);
  const Quantized before({.bits = 3, .group_size = 4}, pages);
  values[0] = 9;
  values[113] = -INFINITY;
  check_error([&] { q.lut.quantize(pages, q.codes, q.codebooks); }, {"element [1, 5, 3] is -inf"});
  check_error([&] { q.lut.quantize(values, q.codes, q.codebooks); }, {"[120]", "[tokens, dim]"});
  check_error([&] { q.lut.quantize(pages, std::span(q.codes).subspan(1), q.codebooks); },
              {"codes", "143", "144"});
  check_error([&] { q.lut.dequantize(q.codes, {}, pages); }, {"codebooks", "48"});
  CHECK(bool(q == before));
  const std::span inside(reinterpret_cast<std::uint8_t*>(values.data()), q.codes.size());
  check_error([&] { q.lut.quantize(pages, inside, q.codebooks); }, {"share memory"});
  check_error([&] { q.lut.dequantize(inside, q.codebooks, pages); }, {"share memory"});
  check_error([&] { q.lut.dequantize(q.codes, Values(48, NAN), pages); },
              {"codebooks: element [0] is nan"});
  q.codes[140] = 8;
  check_error([&] { q.lut.dequantize(q.codes, q.codebooks, pages); },
              {"entry 140 is 8", "8 levels"});
  CHECK(values[0] == 9);
}

}  // namespace
}  // namespace test
