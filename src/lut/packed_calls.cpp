// The calls of `Lut` that make and use packed pages.
#include <cmath>
#include <cstring>

#include "exec/views.h"
#include "lut/page_format.h"
#include "simd/finite.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {
namespace {

using kernels::kPad;

/// The tokens in one task.
constexpr std::int64_t kTaskTokens = 256;

/// Calls `visit(coded, token, column)` for each codebook's part of a range of tokens.
template <class Visit>
void for_each_block(const PackedPage& page, std::int64_t group, std::int64_t first,
                    std::int64_t end, Visit visit) {
  while (first < end) {
    const PageBlock block(page, group, first, end);
    visit(block.coded, first, group * PageHeader::of(page).group_size);
    first += block.coded.words.rows;
  }
}

/// A codebook keeps f16's precision, measured by its largest level, only where that one is normal.
void check_f16_range(std::span<const float> codebooks, const LutLayout& shape) {
  for (std::int64_t book = 0; book < shape.groups * shape.segments; ++book) {
    float largest = 0;
    for (const float level : codebooks.subspan(book * shape.levels, shape.levels))
      largest = std::max(largest, std::abs(level));
    if (largest > 65504 || (largest > 0 && largest < 0x1p-14F)) {
      fail("values: the largest level of group ", book / shape.segments, " in segment ",
           book % shape.segments, " is ", largest,
           ", outside f16's 6.1e-05 to 65504; set codebook_dtype to f32");
    }
  }
}

/// Writes a product's sums to `out`, or throws if they have overflowed. Each `run` columns of a row
/// start `pitch` floats after the last.
void give_sums(const LutCodec& codec, const char* call, float* sums, std::int64_t run,
               std::int64_t pitch, const View& out) {
  const FloatMode mode;
  const std::int64_t rows = out.shape[0];
  const std::int64_t runs = divide_up(out.shape[1], run);
  const auto lines = [&](std::int64_t i) {
    return kernels::Lines{sums + i * pitch, DType::f32, runs * pitch};
  };
  const auto length = [&](std::int64_t i) { return std::min(run, out.shape[1] - i * run); };
  for (std::int64_t i = 0; i < runs; ++i) {
    if (!std::isfinite(codec.memory.sum_squares(lines(i), rows, length(i))))
      fail(call, ": the sums overflow float32");
  }
  if (out.dtype != DType::f32) codec.memory.saturate(sums, rows * runs * pitch, out.dtype);
  for (std::int64_t i = 0; i < runs; ++i)
    codec.memory.copy(lines(i), lines_at(grid_of(out), {0, 0, i * run}), rows, length(i));
}

}  // namespace

std::array<float*, 2> LutCodec::stage_product(const Subject& subject, const ConstView& in,
                                              std::int64_t depth, const View& out,
                                              std::int64_t columns, std::int64_t stride) {
  check_matrix(in, -1, depth, subject);
  const std::int64_t count = in.shape[0];
  check_matrix(out, count, columns, {"out"});
  check_writable(out, {"out"});
  check_finite(in, subject, team, memory);
  if (out.size() == 0) return {};
  float* copy = floats(in.size() + kPad + count * stride);
  const FloatMode mode;
  if (in.size() > 0)
    memory.copy(lines_at(grid_of(in), {}), {copy, DType::f32, depth}, count, depth);
  std::fill_n(copy + in.size(), kPad + count * stride, 0.0F);
  return {copy, copy + in.size() + kPad};
}

}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

PackedPage Lut::pack(const ConstView& values) {
  check_matrix(values, -1, -1, {"values"});
  const LutLayout shape = layout(values);
  if (std::max(values.shape[0], values.shape[1]) >> 32 != 0)
    fail("values: a packed page's sides must be below 2^32");
  std::vector<std::uint8_t> codes(shape.code_count());
  std::vector<float> codebooks(shape.level_count());
  fit(values, codebooks);

  const auto narrow = [](std::int64_t number) { return static_cast<std::uint32_t>(number); };
  PageHeader header = {.bits = narrow(options().bits),
                       .codebook_dtype = narrow(static_cast<int>(options().codebook_dtype)),
                       .tokens = narrow(shape.tokens),
                       .dim = narrow(values.shape[1]),
                       .group_size = narrow(shape.group_size),
                       .segments = narrow(shape.segments)};
  PackedPage page;
  page.words_.resize(header.words());
  // Codes are assigned to the levels as they are stored.
  const kernels::Lines stored = {page.words_.data() + PageHeader::kWords, header.level_type()};
  if (!codebooks.empty()) {
    const FloatMode mode;
    if (header.level_type() == DType::f16) check_f16_range(codebooks, shape);
    codec_->memory.copy({codebooks.data()}, stored, 1, shape.level_count());
    codec_->memory.copy(stored, {codebooks.data()}, 1, shape.level_count());
  }
  codec_->quantize(values, LutCodec::Task::encode, codes.data(), codebooks.data());
  for (std::int64_t run = 0; run < shape.tokens * shape.groups; ++run) {
    codec_->pages.pack(&codes[run * shape.group_size], shape.group_size,
                       static_cast<int>(header.bits),
                       &page.words_[header.codes_start() + run * header.group_words()]);
  }
  std::memcpy(page.words_.data(), &header, sizeof header);
  page.words_[PageHeader::kWords - 1] = PageHeader::checksum_of(page.words_);
  return page;
}

void Lut::unpack(const PackedPage& page, std::int64_t first_token, const View& out) {
  check_matrix(out, -1, page.dim(), {"out"});
  check_writable(out, {"out"});
  check_tokens(first_token, out.shape[0], page.tokens());
  if (out.size() == 0) return;
  const std::int64_t dim = page.dim();
  const std::int64_t room = std::min(kTaskTokens, out.shape[0]) * dim;
  float* scratch = codec_->floats(room * codec_->team.workers());
  codec_->team.run(
      divide_up(out.shape[0], kTaskTokens), out.size(), [&](std::int64_t task, int worker) {
        const std::int64_t first = first_token + task * kTaskTokens;
        const std::int64_t count = std::min(kTaskTokens, out.shape[0] - task * kTaskTokens);
        float* rows = scratch + worker * room;
        for (std::int64_t group = 0; group < PageHeader::of(page).groups(); ++group) {
          for_each_block(page, group, first, first + count,
                         [&](const auto& coded, auto token, auto column) {
                           codec_->pages.expand(coded, {rows + (token - first) * dim + column,
                                                        coded.words.rows, coded.length, dim});
                         });
        }
        if (out.dtype != DType::f32) codec_->memory.saturate(rows, count * dim, out.dtype);
        codec_->memory.copy({rows, DType::f32, dim},
                            lines_at(grid_of(out), {0, task * kTaskTokens, 0}), count, dim);
      });
}

void Lut::scores(const PackedPage& keys, const ConstView& queries, const View& out) {
  const std::int64_t tokens = keys.tokens();
  const auto [in, sums] =
      codec_->stage_product({"queries"}, queries, keys.dim(), out, tokens, tokens);
  const std::int64_t count = queries.shape[0];
  if (out.size() == 0) return;
  codec_->team.run(divide_up(tokens, kTaskTokens), count * tokens * keys.dim() / 4,
                   [&, left = in, right = sums](std::int64_t task, int) {
                     const std::int64_t first = task * kTaskTokens;
                     for (std::int64_t group = 0; group < PageHeader::of(keys).groups(); ++group) {
                       for_each_block(keys, group, first, std::min(tokens, first + kTaskTokens),
                                      [&](const auto& coded, auto token, auto column) {
                                        codec_->pages.score(
                                            coded, {left + column, count, coded.length, keys.dim()},
                                            {right + token, count, coded.words.rows, tokens});
                                      });
                     }
                   });
  give_sums(*codec_, "scores", sums, tokens, tokens, out);
}

void Lut::mix(const PackedPage& values, const ConstView& weights, const View& out) {
  const PageHeader h = PageHeader::of(values);
  // Each group has its own padded sums.
  const std::int64_t width = kernels::padded(std::min(h.group_size, h.dim));
  const std::int64_t stride = h.groups() * width;
  const auto [in, sums] = codec_->stage_product({"weights"}, weights, h.tokens, out, h.dim, stride);
  const std::int64_t count = weights.shape[0];
  if (out.size() == 0) return;
  codec_->team.run(
      h.groups(), count * h.tokens * h.dim / 4,
      [&, left = in, right = sums](std::int64_t group, int) {
        for_each_block(values, group, 0, h.tokens, [&](const auto& coded, auto token, auto) {
          codec_->pages.mix(coded, {left + token, count, coded.words.rows, h.tokens},
                            {right + group * width, count, coded.length, stride});
        });
      });
  give_sums(*codec_, "mix", sums, h.group_size, width, out);
}

}  // namespace spanstep
