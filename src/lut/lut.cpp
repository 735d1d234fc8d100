// The quantizer's public calls: all checks, and then the codec.
#include "spanstep/lut.h"

#include <cmath>

#include "exec/overlap.h"
#include "exec/views.h"
#include "lut/codec.h"
#include "lut/options.h"
#include "simd/finite.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {
namespace {

void check_pages(const ConstView& view, const Subject& subject) {
  check_shape(view, subject);
  if (view.rank == 1) {
    fail(subject, ": shape is ", shape_text(view),
         ", but must be [tokens, dim] or [pages, tokens, dim]");
  }
}

template <class T>
void check_buffer(std::span<T> buffer, std::int64_t needed, std::string_view name) {
  if (std::ssize(buffer) != needed) {
    fail(name, ": there are ", buffer.size(), " entries, but the layout has ", needed);
  }
  if (buffer.data() == nullptr && needed > 0) fail(name, ": data is a null pointer");
}

void check_apart(std::span<const std::uint8_t> codes, const ConstView& floats,
                 std::span<const float> codebooks) {
  const auto start = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(codes.data()));
  const AddressRange range = {start, start + std::ssize(codes)};
  if (!codes.empty() &&
      (range.meets(address_range(floats)) || range.meets(address_range(codebooks)))) {
    fail("codes: they share memory with the values or the codebooks");
  }
  if (overlaps(floats, codebooks)) fail("codebooks: they share memory with the values");
}

void check_ascending(std::span<const float> codebooks, std::int64_t levels) {
  const FloatMode mode;
  for (std::int64_t i = 1; i < std::ssize(codebooks); ++i) {
    // Subnormal numbers count as zero.
    if ((i & (levels - 1)) != 0 &&
        codebooks[i] < codebooks[i - 1] - 2 * std::numeric_limits<float>::min()) {
      fail("codebooks: entry ", i, " is below the one before it, but levels must ascend");
    }
  }
}

/// Checks `count` codes from `first` on.
void check_codes(const kernels::LutKernels& kernels, const std::uint8_t* codes, std::int64_t first,
                 std::int64_t count, std::int64_t levels) {
  if (levels == kernels::kMaxLevels || kernels.largest_code(codes + first, count) < levels) return;
  while (codes[first] < levels) ++first;
  fail("codes: entry ", first, " is ", int{codes[first]}, ", but the codebook has ", levels,
       " levels");
}

}  // namespace

Fields fields_of(LutOptions& options) {
  static constexpr std::array kPreconditioners = {"none", "tanh"};
  static constexpr std::array kFits = {"quantile", "density", "optimal"};
  static constexpr std::array<const char*, 3> kCodebookTypes = {"f32", nullptr, "f16"};
  return Fields{{"bits", &options.bits, between(1, 8)},
                {"group_size", &options.group_size, between(1, 1 << 30)},
                {"segment_count", &options.segment_count, at_least(-0x1p63)},
                {"refine_steps", &options.refine_steps, between(0, 1 << 20)},
                {"preconditioner", Choice(&options.preconditioner, kPreconditioners)},
                {"precondition_strength", &options.precondition_strength, kPositive},
                {"fit", Choice(&options.fit, kFits)},
                {"codebook_dtype", Choice(&options.codebook_dtype, kCodebookTypes)}}
      .append_all(runtime_fields(options.threads, options.isa));
}

}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

Lut::Lut(const LutOptions& options) {
  const FloatMode mode;
  check("lut", fields_of(bindable(options)));
  codec_ = std::make_unique<LutCodec>(options);
}

Lut::Lut(Lut&& other) noexcept = default;
Lut& Lut::operator=(Lut&& other) noexcept = default;
Lut::~Lut() = default;

const LutOptions& Lut::options() const { return codec_->options; }
Isa Lut::isa() const { return codec_->isa; }

LutLayout Lut::layout(const ConstView& values) const {
  check_pages(values, {"values"});
  return codec_->layout(extent_of(values));
}

LutLayout Lut::check_input(const ConstView& values, std::span<const std::uint8_t> codes,
                           std::span<const float> codebooks) const {
  const LutLayout shape = layout(values);
  check_readable(values, {"values"});
  check_buffer(codebooks, shape.level_count(), "codebooks");
  check_apart(codes, values, codebooks);
  check_finite(values, {"values"}, codec_->team, codec_->memory);
  return shape;
}

void Lut::quantize(const ConstView& values, std::span<std::uint8_t> codes,
                   std::span<float> codebooks) {
  check_buffer(codes, layout(values).code_count(), "codes");
  check_input(values, codes, codebooks);
  codec_->quantize(values, LutCodec::Task::both, codes.data(), codebooks.data());
}

void Lut::fit(const ConstView& values, std::span<float> codebooks) {
  check_input(values, {}, codebooks);
  codec_->quantize(values, LutCodec::Task::fit, nullptr, codebooks.data());
}

void Lut::encode(const ConstView& values, std::span<const float> codebooks,
                 std::span<std::uint8_t> codes) {
  const LutLayout shape = check_input(values, codes, codebooks);
  check_buffer(codes, shape.code_count(), "codes");
  check_finite(codebooks, {"codebooks"}, codec_->team, codec_->memory);
  check_ascending(codebooks, shape.levels);
  codec_->quantize(values, LutCodec::Task::encode, codes.data(),
                   const_cast<float*>(codebooks.data()));
}

LutReport Lut::measure(const ConstView& values, std::span<const std::uint8_t> codes,
                       std::span<const float> codebooks) {
  const LutLayout shape = check_input(values, codes, codebooks);
  check_buffer(codes, shape.code_count(), "codes");
  if (values.size() == 0) return {};
  check_finite(codebooks, {"codebooks"}, codec_->team, codec_->memory);
  check_codes(codec_->kernels, codes.data(), 0, shape.code_count(), shape.levels);
  const std::int64_t dim = extent_of(values)[2];
  const std::int64_t row = shape.groups * shape.group_size;
  float* exact = codec_->floats(2 * dim);
  float* decoded = exact + dim;
  LutReport report;
  const FloatMode mode(FloatMode::keep);
  for (std::int64_t page = 0; page < shape.pages; ++page) {
    for (std::int64_t token = 0; token < shape.tokens; ++token) {
      codec_->memory.copy(lines_at(grid_of(values), {page, token, 0}), {exact}, 1, dim);
      codec_->decode(shape, &codes[page * shape.tokens * row],
                     &codebooks[page * shape.level_count() / shape.pages], token,
                     grid_of(flat(decoded, dim)), {1, 1, dim});
      for (std::int64_t i = 0; i < dim; ++i) {
        const double error = std::abs(double{exact[i]} - decoded[i]);
        report.mean_squared_error += error * error;
        report.largest_error = std::max(report.largest_error, error);
      }
    }
  }
  const std::int64_t bits =
      shape.pages * shape.tokens * shape.groups * round_up(shape.group_size * options().bits, 32) +
      8 * shape.level_count() * size_of(options().codebook_dtype);
  report.mean_squared_error /= static_cast<double>(values.size());
  report.bits_per_value = static_cast<double>(bits) / static_cast<double>(values.size());
  return report;
}

void Lut::dequantize(std::span<const std::uint8_t> codes, std::span<const float> codebooks,
                     const View& out) {
  check_pages(out, {"out"});
  dequantize_range(codes, codebooks, extent_of(out)[1], 0, out);
}

void Lut::dequantize_range(std::span<const std::uint8_t> codes, std::span<const float> codebooks,
                           std::int64_t page_tokens, std::int64_t first_token, const View& out) {
  check_pages(out, {"out"});
  check_writable(out, {"out"});
  const Extents extent = extent_of(out);
  check_tokens(first_token, extent[1], page_tokens);
  const LutLayout shape = codec_->layout({extent[0], page_tokens, extent[2]});
  check_buffer(codes, shape.code_count(), "codes");
  check_buffer(codebooks, shape.level_count(), "codebooks");
  if (volume(extent) == 0) return;
  check_apart(codes, out, codebooks);
  check_finite(codebooks, {"codebooks"}, codec_->team, codec_->memory);
  const std::int64_t row = shape.groups * shape.group_size;
  for (std::int64_t page = 0; page < shape.pages; ++page) {
    check_codes(codec_->kernels, codes.data(), (page * page_tokens + first_token) * row,
                extent[1] * row, shape.levels);
  }
  codec_->decode(shape, codes.data(), codebooks.data(), first_token, grid_of(out), extent);
}

void Lut::decode_group(std::span<const std::uint8_t> codes, std::span<const float> codebooks,
                       const View& out) {
  check_writable(out, {"out"});
  if (out.rank == 3) fail("out: shape is ", shape_text(out), ", but must be [n] or [tokens, n]");
  const std::int64_t levels = std::int64_t{1} << codec_->options.bits;
  const std::int64_t books = std::ssize(codebooks) / levels;
  check_buffer(codes, out.size(), "codes");
  if (std::ssize(codebooks) % levels != 0) {
    fail("codebooks: there are ", codebooks.size(), " entries, which is no multiple of the ",
         levels, " levels");
  }
  check_buffer(codebooks, books * levels, "codebooks");
  if (out.size() == 0) return;
  if (books < 1 || books > out.shape[0] || (out.rank == 1 && books != 1 && books != out.shape[0])) {
    fail("codebooks: there are ", books, ", but an output of ", shape_text(out), " takes 1 ",
         out.rank == 1 ? "or " : "to ", out.shape[0]);
  }
  check_apart(codes, out, codebooks);
  check_finite(codebooks, {"codebooks"}, codec_->team, codec_->memory);
  check_codes(codec_->kernels, codes.data(), 0, out.size(), levels);
  // A codebook per element is a segment per token, with tokens of one value.
  const View page = out.rank == 1 && books > 1
                        ? View(out.data, out.dtype, 2, {out.shape[0], 1}, {out.strides[0], 1})
                        : out;
  const Extents extent = extent_of(page);
  codec_->decode({1, extent[1], 1, extent[2], books, levels}, codes.data(), codebooks.data(), 0,
                 grid_of(page), extent);
}

}  // namespace spanstep
