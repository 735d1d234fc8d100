// Quantization of float buffers with fitted lookup tables. docs/quantizer.md has the method.
#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "spanstep/error.h"
#include "spanstep/packed_page.h"
#include "spanstep/runtime.h"
#include "spanstep/view.h"

namespace spanstep {

namespace internal {
enum class NoOptions;
struct LutCodec;
}  // namespace internal

/// `tanh` fits on squashed values. It clips outliers, and usually has the higher error.
enum class Preconditioner { none, tanh };

/// The last two ignore the padding of a group, and lose nothing of up to 2^bits distinct values.
enum class Fit {
  quantile,  ///< Lloyd's algorithm, from evenly spaced quantiles.
  density,   ///< The same from a better start: near `optimal` at about the same speed.
  optimal,   ///< The least possible squared error, by dynamic programming. Far slower.
};

struct LutOptions {
  std::int64_t bits = 4;           ///< 1 to 8.
  std::int64_t group_size = 32;    ///< Columns that share a codebook.
  std::int64_t segment_count = 1;  ///< Runs of tokens with own codebooks; clamped to 1..tokens.
  std::int64_t refine_steps = 6;
  Preconditioner preconditioner = Preconditioner::none;
  double precondition_strength = 2;
  Fit fit = Fit::density;
  DType codebook_dtype = DType::f16;  ///< In packed pages: f16 or f32.
  int threads = 0;                    ///< 0 is one for each core that the process may use.
  Isa isa = Isa::automatic;
  Executor* executor = nullptr;  ///< Used in place of OpenMP and `threads`. Not owned.
};

/// Codes are [pages, tokens, groups, group_size], a byte each; codebooks are
/// [pages, groups, segments, levels].
struct LutLayout {
  std::int64_t pages = 0;
  std::int64_t tokens = 0;
  std::int64_t groups = 0;
  std::int64_t group_size = 0;
  std::int64_t segments = 0;
  std::int64_t levels = 0;

  [[nodiscard]] std::int64_t code_count() const { return pages * tokens * groups * group_size; }
  [[nodiscard]] std::int64_t level_count() const { return pages * groups * segments * levels; }
};

struct LutReport {
  double mean_squared_error = 0;
  double largest_error = 0;
  double bits_per_value = 0;  ///< Of the codes and codebooks, once packed.
};

/// Values are one page, [tokens, dim], or a stack, [pages, tokens, dim], of any type and strides.
/// Buffers have exactly the sizes that `layout` gives. Not for use from two threads at once.
class SPANSTEP_API Lut {
 public:
  explicit Lut(const LutOptions& options = {});
  /// Lets `Lut lut({})` compile.
  explicit Lut(internal::NoOptions /*none*/) : Lut() {}
  Lut(Lut&& other) noexcept;
  Lut& operator=(Lut&& other) noexcept;
  ~Lut();

  /// Reads the shape of `values` only.
  [[nodiscard]] LutLayout layout(const ConstView& values) const;

  /// Fits the codebooks and assigns the codes. Values that are not finite are an error.
  void quantize(const ConstView& values, std::span<std::uint8_t> codes, std::span<float> codebooks);

  /// The two halves of `quantize`. `encode` takes any ascending codebooks, and gives each value
  /// its nearest level, whatever the preconditioner.
  void fit(const ConstView& values, std::span<float> codebooks);
  void encode(const ConstView& values, std::span<const float> codebooks,
              std::span<std::uint8_t> codes);

  /// How far the decoded values lie from `values`.
  LutReport measure(const ConstView& values, std::span<const std::uint8_t> codes,
                    std::span<const float> codebooks);

  /// Decodes whole pages; `out` has the shape that was quantized.
  void dequantize(std::span<const std::uint8_t> codes, std::span<const float> codebooks,
                  const View& out);

  /// Decodes, from pages of `page_tokens` tokens, as many as `out` holds from `first_token` on.
  void dequantize_range(std::span<const std::uint8_t> codes, std::span<const float> codebooks,
                        std::int64_t page_tokens, std::int64_t first_token, const View& out);

  /// Decodes one group by itself. `codes` is dense with the shape of `out`, and a codebook has
  /// 2^bits levels. There are three forms:
  ///
  ///     out                codebooks
  ///     [n] or [t, n]      one for all
  ///     [t, n]             one per segment of the t tokens
  ///     [n]                n: one per element
  void decode_group(std::span<const std::uint8_t> codes, std::span<const float> codebooks,
                    const View& out);

  /// Quantizes one page into its packed form.
  PackedPage pack(const ConstView& values);

  // The next three take any packed page, whatever this object's options.

  /// Decodes as many tokens as `out` holds, from `first_token` on.
  void unpack(const PackedPage& page, std::int64_t first_token, const View& out);
  /// out [n, tokens] = queries [n, dim] times the transposed page.
  void scores(const PackedPage& keys, const ConstView& queries, const View& out);
  /// out [n, dim] = weights [n, tokens] times the page.
  void mix(const PackedPage& values, const ConstView& weights, const View& out);

  [[nodiscard]] const LutOptions& options() const;
  [[nodiscard]] Isa isa() const;  ///< The instruction set in use.

 private:
  LutLayout check_input(const ConstView& values, std::span<const std::uint8_t> codes,
                        std::span<const float> codebooks) const;

  std::unique_ptr<internal::LutCodec> codec_;
};

}  // namespace spanstep
