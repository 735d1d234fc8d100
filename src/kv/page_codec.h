// The codec of one head's keys or values in one page:
//
//   x[t] = mean + channel_scale * unrotate(token_scale[t] * levels[codes[t]])
//
// The rotation makes the channels of every token nearly Gaussian, so one fixed table serves all.
#pragma once

#include <array>

#include "base/memory.h"
#include "lut/lut_kernels.h"
#include "lut/page_kernels.h"
#include "simd/memory_kernels.h"

namespace spanstep::internal::kv {

struct Kernels {
  explicit Kernels(Isa isa)
      : memory(kernels::memory_kernels(isa)),
        lut(kernels::lut_kernels(isa)),
        pages(kernels::page_kernels(isa)) {}

  const kernels::MemoryKernels& memory;
  const kernels::LutKernels& lut;
  const kernels::PageKernels& pages;
};

enum Side { kKeys, kValues };

/// A page's statistics as floats.
struct Statistics {
  Statistics(Arena& arena, std::int64_t dim, std::int64_t width)
      : means(arena.take<float>(dim)),
        channel_scales(arena.take<float>(dim)),
        token_scales(arena.take<float>(width)) {}

  float* means;
  float* channel_scales;
  float* token_scales;
};

class PageCodec {
 public:
  struct Scratch {
    Scratch(Arena& arena, const PageCodec& codec);

    float* channels;  ///< [dim, width]: what `encode` takes and `decode` gives.
    float* other;
    std::uint8_t* codes;
    std::array<float*, 2> dots;
    Statistics statistics;
  };

  PageCodec(const Kernels& tables, Side side, std::int64_t dim, std::int64_t tokens,
            std::int64_t bits);

  [[nodiscard]] std::int64_t bytes() const { return round_up(scales_start() + dim_, 4); }
  /// The tokens, padded.
  [[nodiscard]] std::int64_t width() const { return round_up(tokens_, kernels::kPad); }

  [[nodiscard]] std::span<const Float16> table() const {
    return std::span(halves_).first(1 << bits_);
  }
  void set_table(std::span<const Float16> table);

  /// Tokens before `first` are not this page's to keep.
  void encode(const Scratch& scratch, std::int64_t first, std::byte* page) const;
  void decode(const std::byte* page, const Scratch& scratch) const;

  void read_statistics(const std::byte* page, const Statistics& out) const;
  [[nodiscard]] bool is_sound(const std::byte* page) const;

  /// Keys are stored channel by channel and values token by token, so that scores and mixes are
  /// both weighted sums of rows.
  [[nodiscard]] kernels::Coded coded(const std::byte* page) const;

 private:
  // A page is its codes, then bf16 token scales, bf16 means, and a byte for each channel's scale.
  [[nodiscard]] std::int64_t rows() const { return side_ == kKeys ? dim_ : tokens_; }
  [[nodiscard]] std::int64_t length() const { return side_ == kKeys ? tokens_ : dim_; }
  [[nodiscard]] std::int64_t row_words() const { return divide_up(length() * bits_, 32); }
  [[nodiscard]] std::int64_t tokens_start() const { return 4 * rows() * row_words(); }
  [[nodiscard]] std::int64_t means_start() const { return tokens_start() + 2 * tokens_; }
  [[nodiscard]] std::int64_t scales_start() const { return means_start() + 2 * dim_; }

  void normalize_channels(const Scratch& scratch, std::int64_t first, std::byte* page) const;

  Kernels kernels_;
  Side side_;
  std::int64_t dim_;
  std::int64_t tokens_;
  int bits_;
  std::array<Float16, kernels::kMaxLevels> halves_ = {};
  std::array<float, kernels::kMaxLevels> levels_ = {};
};

}  // namespace spanstep::internal::kv
