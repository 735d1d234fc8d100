#include <cstring>

#include "common/files.h"
#include "support/c_api.h"
#include "support/quantized.h"

namespace test {
namespace {

using namespace spanstep;

/// a [n, depth] times b [depth, m], in double.
Values product(const ConstView& a, const ConstView& b) {
  const Values left = read(a);
  const Values right = read(b);
  Values out;
  for (std::int64_t i = 0; i < a.shape[0]; ++i) {
    for (std::int64_t j = 0; j < b.shape[1]; ++j) {
      double sum = 0;
      for (std::int64_t k = 0; k < a.shape[1]; ++k)
        sum += double{left[i * a.shape[1] + k]} * right[k * b.shape[1] + j];
      out.push_back(static_cast<float>(sum));
    }
  }
  return out;
}

TEST_CASE("a packed page decodes, scores and mixes as its unpacked codes do") {
  for (const Isa isa : available_isas()) {
    for (std::int64_t bits = 1; bits <= 8; ++bits) {
      for (const auto& [dim, group] : {std::pair{100, 32}, std::pair{13, 5}, std::pair{200, 200}}) {
        for (const DType dtype : {DType::f32, DType::f16}) {
          CAPTURE(name_of(isa), bits, int(dtype));
          const std::int64_t tokens = dim == 13 ? 300 : 41;
          const Tensor values({tokens, dim}, gaussian(tokens * dim, 1));
          Quantized q({.bits = bits,
                       .group_size = group,
                       .segment_count = 3,
                       .codebook_dtype = dtype,
                       .isa = isa},
                      values.view);
          const PackedPage page(q.lut.pack(values.view).bytes());
          q.codebooks = Tensor({std::ssize(q.codebooks)}, q.codebooks, dtype).values();
          q.lut.encode(values.view, q.codebooks, q.codes);
          CHECK(q.lut.measure(values.view, q.codes, q.codebooks).bits_per_value ==
                8.0 * static_cast<double>(page.bytes().size() - 36) /
                    static_cast<double>(values.view.size()));
          write(values.view, q.decoded());

          const Tensor part({32, dim}, {}, DType::f32, Layout::column_major);
          q.lut.unpack(page, 5, part.view);
          CHECK(same_bits(part.values(), read(values.view.slice(0, 5, 32))));

          const Tensor queries({bits, dim}, gaussian(bits * dim, 2), DType::bf16, Layout::spaced);
          const Tensor scores({bits, tokens}, {}, DType::f32, Layout::padded);
          q.lut.scores(page, queries.view, scores.view);
          CHECK(relative_error(scores.values(), product(queries.view, values.view.transposed()),
                               {}) < 1e-5);
          const Tensor mixed({bits, dim}, {}, DType::f32, Layout::reversed);
          q.lut.mix(page, scores.view, mixed.view);
          CHECK(relative_error(mixed.values(), product(scores.view, values.view), {}) < 1e-5);
          CHECK((scores.fences_intact() && mixed.fences_intact()));
        }
      }
    }
  }
}

/// Token t holds (t + c) mod 8 in column c, so that at 3 bits each value is its own code.
Values staircase() {
  Values values;
  for (int i = 0; i < 2 * 12; ++i) values.push_back(static_cast<float>((i / 12 + i % 12) % 8));
  return values;
}

TEST_CASE("the stored page of version 1 opens, with its codes from the lowest bit on") {
  const std::string file = bench::read_file(SPANSTEP_TEST_DATA "/page_v1.bin");
  const PackedPage page(std::as_bytes(std::span(file)));
  Values out(24);
  Lut().unpack(page, 0, matrix(out.data(), page.tokens(), page.dim()));
  CHECK(out == staircase());
  std::array<std::uint32_t, 4> words = {};
  std::memcpy(words.data(), &file.at(file.size() - 16), 16);
  CHECK(words == std::array<std::uint32_t, 4>{0x88FAC688, 0x6, 0xD11F58D1, 0x8});
}

TEST_CASE("every truncation and flipped byte of a page is refused") {
  const Values values = staircase();
  Lut lut({.bits = 3, .group_size = 12});
  const PackedPage page = lut.pack(matrix(values.data(), 2, 12));
  for (std::size_t at = 0; at < page.bytes().size(); ++at) {
    check_error([&] { PackedPage(page.bytes().first(at)); }, {"bytes"}, ErrorCode::corrupt);
    std::vector<std::byte> damaged(page.bytes().begin(), page.bytes().end());
    damaged[at] ^= std::byte{4};
    check_error([&] { PackedPage{damaged}; }, {at < 4 ? "SPPG" : "checksum"}, ErrorCode::corrupt);
  }
  const Tensor out({2, 12});
  const Values large(24, 1e5F);
  check_error([&] { lut.unpack(page, 1, out.view); }, {"2 tokens from token 1"});
  check_error([&] { lut.scores(page, matrix(values.data(), 2, 12), out.view); },
              {"[2, 12]", "[2, 2]"});
  check_error([&] { lut.pack(matrix(large.data(), 2, 12)); }, {"65504", "codebook_dtype"});
  const Values small(24, 1e-9F);
  check_error([&] { lut.pack(matrix(small.data(), 2, 12)); }, {"1e-09", "codebook_dtype"});
  check_error([] { Lut({.codebook_dtype = DType::bf16}); }, {"f32, f16"});
  CHECK(PackedPage(lut.pack(Tensor({0, 5}).view).bytes()).tokens() == 0);
}

TEST_CASE("packed pages work from C") {
  Values values = staircase();
  Values out(24);
  const auto lut = create(spanstep_lut_create, spanstep_lut_destroy,
                          R"({"bits": 3, "group_size": 12, "fit": "density"})");
  const auto view = [](Values& from, int64_t rows, int64_t columns) {
    return spanstep_matrix(from.data(), SPANSTEP_F32, rows, columns);
  };
  const std::array views = {view(values, 2, 12), view(out, 2, 12), view(out, 2, 2),
                            view(values, 1, 2), view(out, 1, 12)};
  std::array<float, 8> books = {};
  std::array<uint8_t, 24> codes = {};
  spanstep_lut_report report = {1, 1, 1};
  ok(spanstep_lut_fit(lut.get(), &views[0], books.data()));
  ok(spanstep_lut_encode(lut.get(), &views[0], books.data(), codes.data()));
  ok(spanstep_lut_measure(lut.get(), &views[0], codes.data(), books.data(), &report));
  CHECK(report.largest_error == 0);

  std::array<spanstep_page*, 2> pages = {};
  spanstep_page_info info = {};
  ok(spanstep_lut_pack(lut.get(), &views[0], &pages[0]));
  ok(spanstep_page_describe(pages[0], &info));
  ok(spanstep_page_create(info.stored, info.bytes, &pages[1]));
  ok(spanstep_lut_unpack(lut.get(), pages[1], 0, &views[1]));
  CHECK(out == values);
  ok(spanstep_lut_scores(lut.get(), pages[1], &views[0], &views[2]));
  CHECK(out[0] == 154);
  ok(spanstep_lut_mix(lut.get(), pages[1], &views[3], &views[4]));
  CHECK(out[2] == 3);
  for (spanstep_page* page : pages) spanstep_page_destroy(page);
}

}  // namespace
}  // namespace test
