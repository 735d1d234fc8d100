// The bytes of a packed page, version 1. docs/quantizer.md specifies them.
#pragma once

#include <array>

#include "lut/codec.h"
#include "lut/page_kernels.h"

namespace spanstep::internal {

struct PageHeader {
  static constexpr std::uint32_t kMagic = 0x47505053;  // "SPPG"
  static constexpr std::uint32_t kVersion = 1;
  static constexpr std::int64_t kWords = 9;

  static PageHeader of(const PackedPage& page);

  [[nodiscard]] std::int64_t groups() const { return divide_up(dim, group_size); }
  [[nodiscard]] std::int64_t levels() const { return std::int64_t{1} << bits; }
  [[nodiscard]] DType level_type() const { return static_cast<DType>(codebook_dtype); }
  [[nodiscard]] std::int64_t book_words() const { return levels() * size_of(level_type()) / 4; }
  [[nodiscard]] std::int64_t group_words() const {
    return divide_up(std::int64_t{group_size} * bits, 32);
  }
  [[nodiscard]] std::int64_t codes_start() const {
    return kWords + groups() * segments * book_words();
  }
  [[nodiscard]] std::int64_t words() const {
    return codes_start() + tokens * groups() * group_words();
  }

  /// Of all the other words.
  static std::uint32_t checksum_of(std::span<const std::uint32_t> words);

  std::uint32_t magic = kMagic;
  std::uint32_t version = kVersion;
  std::uint32_t bits = 0;
  std::uint32_t codebook_dtype = 0;
  std::uint32_t tokens = 0;
  std::uint32_t dim = 0;
  std::uint32_t group_size = 0;
  std::uint32_t segments = 0;
  std::uint32_t checksum = 0;
};

/// The codes under one codebook, within a range of tokens.
class PageBlock {
 public:
  PageBlock(const PackedPage& page, std::int64_t group, std::int64_t first_token,
            std::int64_t end_token);
  PageBlock(const PageBlock&) = delete;

  kernels::Coded coded;  ///< From the first token to the end of the range or of its segment.

 private:
  std::array<float, kernels::kMaxLevels> levels_;
};

}  // namespace spanstep::internal
