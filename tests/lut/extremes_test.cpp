// Numbers at the ends of their types, and hosts that trap floating-point exceptions.
#include <cfenv>
#include <cmath>
#include <cstring>

#include "base/crc32.h"
#include "lut/page_format.h"
#include "support/c_api.h"
#include "support/quantized.h"

namespace test {
namespace {

using namespace spanstep;

/// For its lifetime, any floating-point exception but an inexact result ends the program, on CPUs
/// that can trap.
struct Traps {
  Traps() {
    std::feclearexcept(FE_ALL_EXCEPT);
    feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW | FE_UNDERFLOW);
  }
  Traps(const Traps&) = delete;
  ~Traps() { fedisableexcept(FE_ALL_EXCEPT); }
};

/// Whether the call was refused.
bool trapped(const std::function<void()>& call) {
  const Traps traps;
  try {
    call();
  } catch (const Error&) {
    return true;
  }
  return false;
}

const std::array kNotFinite = {NAN, std::numeric_limits<float>::signaling_NaN(), INFINITY};
const std::array kExtremes = {0.0F, 1e-42F, 1e-30F, 1e17F, 3e38F};

Tensor scaled(const Shape& shape, float size) {
  Values numbers(count_of(shape));
  for (std::size_t i = 0; i < numbers.size(); ++i)
    numbers[i] = size * std::sin(static_cast<float>(i * i));
  return Tensor(shape, numbers);
}

Tensor with_first(const Shape& shape, float number) {
  Tensor tensor(shape);
  std::memcpy(tensor.view.data, &number, sizeof number);
  return tensor;
}

TEST_CASE("an f16 codebook that would underflow is refused, however large the others are") {
  Values values = gaussian(64 * 64, 1);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] *= i % 64 < 32 ? 1 : 1e-9F;
  const ConstView by_groups = matrix(values.data(), 64, 64);
  check_error([&] { Lut({}).pack(by_groups); }, {"group 1", "codebook_dtype"});
  check_error([&] { Lut({.segment_count = 2}).pack(by_groups.transposed()); },
              {"segment 1", "codebook_dtype"});
  Lut lut({.codebook_dtype = DType::f32});
  const Tensor out({64, 64});
  lut.unpack(lut.pack(by_groups), 0, out.view);
  CHECK(relative_error(read(out.view.slice(1, 32, 32)), read(by_groups.slice(1, 32, 32)), {}) <
        0.15);
}

TEST_CASE("the quantizer saturates what an output cannot hold, and refuses sums that overflow") {
  for (const auto& [dtype, size, top] :
       {std::tuple(DType::f16, 1e5F, 65504.0F), {DType::bf16, 3.4e38F, 0x1.FEp127F}}) {
    const Tensor values({2, 2}, {size, 0, 0, -size});
    const Tensor identity({2, 2}, {1, 0, 0, 1});
    Quantized q({.group_size = 2, .fit = Fit::density, .codebook_dtype = DType::f32}, values.view);
    const PackedPage page = q.lut.pack(values.view);
    for (const auto& call : std::vector<std::function<void(const View&)>>{
             [&](const View& out) { q.lut.dequantize(q.codes, q.codebooks, out); },
             [&](const View& out) { q.lut.decode_group(q.codes, q.codebooks, out); },
             [&](const View& out) { q.lut.unpack(page, 0, out); },
             [&](const View& out) { q.lut.scores(page, identity.view, out); },
             [&](const View& out) { q.lut.mix(page, identity.view, out); }}) {
      const Tensor out({2, 2}, {}, dtype);
      call(out.view);
      CHECK(out.values() == Values{top, 0, 0, -top});
    }
    const Tensor huge({2, 2}, Values(4, 1e36F));
    check_error([&] { q.lut.scores(page, huge.view, identity.view); }, {"scores", "overflow"});
    check_error([&] { q.lut.mix(page, huge.view, identity.view); }, {"mix", "overflow"});
    CHECK(identity.values() == Values{1, 0, 0, 1});
  }
}

TEST_CASE("no call of the quantizer traps") {
  const Shape shape = {40, 40};
  const Tensor out(shape, {}, DType::f16);
  const Tensor plain = scaled(shape, 1);
  for (const float number : kNotFinite) {
    const Tensor bad = with_first(shape, number);
    Quantized q({.codebook_dtype = DType::f32}, plain.view);
    const PackedPage page = q.lut.pack(plain.view);
    CHECK(trapped([&] { q.lut.quantize(bad.view, q.codes, q.codebooks); }));
    CHECK(trapped([&] { q.lut.pack(bad.view); }));
    CHECK(trapped([&] { q.lut.scores(page, bad.view, out.view); }));
    CHECK(trapped([&] { q.lut.mix(page, bad.view, out.view); }));
    q.codebooks[1] = number;
    CHECK(trapped([&] { q.lut.encode(plain.view, q.codebooks, q.codes); }));
    CHECK(trapped([&] { q.lut.measure(plain.view, q.codes, q.codebooks); }));
    CHECK(trapped([&] { q.lut.dequantize(q.codes, q.codebooks, out.view); }));
    const LutOptions options = {.precondition_strength = number};
    CHECK(trapped([&] { Lut{options}; }));

    std::vector<std::uint32_t> words(page.bytes().size() / 4);
    std::memcpy(words.data(), page.bytes().data(), page.bytes().size());
    std::memcpy(&words[internal::PageHeader::kWords], &number, sizeof number);
    words[internal::PageHeader::kWords - 1] = internal::PageHeader::checksum_of(words);
    CHECK(trapped([&] { PackedPage{std::as_bytes(std::span(words))}; }));
  }
  for (const float size : kExtremes) {
    const Tensor values = scaled(shape, size);
    for (const LutOptions& options :
         {LutOptions{.preconditioner = Preconditioner::tanh, .codebook_dtype = DType::f32},
          {.fit = Fit::density, .codebook_dtype = DType::f32}}) {
      CAPTURE(size);
      CHECK_FALSE(trapped([&] {
        Quantized q(options, values.view);
        q.lut.encode(values.view, q.codebooks, q.codes);
        q.lut.measure(values.view, q.codes, q.codebooks);
        q.lut.dequantize(q.codes, q.codebooks, out.view);
        q.lut.unpack(PackedPage(q.lut.pack(values.view).bytes()), 0, out.view);
      }));
    }
    CHECK(trapped([&] { Lut({}).pack(values.view); }) == (size > 1e-38F));
    Lut lut({.codebook_dtype = DType::f32});
    const PackedPage page = lut.pack(values.view);
    CHECK(trapped([&] { lut.scores(page, values.view, out.view); }) == (size > 1e20F));
    CHECK(trapped([&] { lut.mix(page, values.view, out.view); }) == (size > 1e20F));
  }
  spanstep_lut* lut = nullptr;
  const Traps traps;
  CHECK(spanstep_lut_create(R"({"precondition_strength": 1e999})", &lut) ==
        SPANSTEP_INVALID_ARGUMENT);
}

TEST_CASE("no call of the KV cache traps") {
  const Shape shape = {1, 60, 24};
  const Tensor out(shape, {}, DType::f16);
  const Tensor values(shape, {}, DType::bf16);
  const Tensor plain = scaled(shape, 1);
  for (const DType dtype : kDTypes) {
    const KvOptions options = {
        .kv_heads = 1, .head_dim = 24, .page_tokens = 16, .open_dtype = dtype, .soft_cap = 3};
    for (const float size : kExtremes) {
      const Tensor tokens = scaled(shape, size);
      KvCache cache(options);
      cache.append(plain.view, plain.view);
      CAPTURE(size);
      CHECK(trapped([&] { cache.observe(tokens.view); }) == (size > 1));
      CHECK(trapped([&] { cache.append(tokens.view, tokens.view); }) ==
            (size > (dtype == DType::f16 ? 1 : 1e18F)));
      CHECK(trapped([&] { cache.attend(tokens.view, 10, out.view); }) == (size > 1e18F));
      CHECK_FALSE(trapped([&] {
        cache.read(cache.tokens() - 60, out.view, values.view);
        std::vector<std::byte> bytes(cache.saved_bytes());
        cache.fork().save(bytes);
        cache.load(bytes);
        cache.truncate(20);
        cache.set_threads(1);
      }));
    }
    for (const float number : kNotFinite) {
      const Tensor bad = with_first(shape, number);
      const double wide = number;
      KvCache cache(options);
      cache.append(plain.view, plain.view);
      CHECK(trapped([&] { cache.append(plain.view, bad.view); }));
      CHECK(trapped([&] { cache.observe(bad.view); }));
      CHECK(trapped([&] { cache.attend(bad.view, 1, out.view); }));
      CHECK(trapped([&] { cache.attend(plain.view, wide, out.view); }));
      CHECK(trapped([&] { KvCache({.kv_heads = 1, .head_dim = 1, .soft_cap = wide}); }));

      // Over the first level, with a right checksum.
      std::vector<std::byte> bytes(cache.saved_bytes());
      cache.save(bytes);
      std::memcpy(&bytes[104], &number, sizeof number);
      const std::uint32_t crc = internal::crc32(std::span(bytes).first(bytes.size() - 4));
      std::memcpy(&bytes[bytes.size() - 4], &crc, sizeof crc);
      CHECK(trapped([&] { cache.load(bytes); }));
    }
  }
}

}  // namespace
}  // namespace test
