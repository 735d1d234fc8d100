// Quantizes one head of a page. docs/kv-cache.md gives the reason for each step.
#pragma once

#include "kv/page.h"
#include "kv/query_statistics.h"

namespace spanstep::internal::kv {

class Encoder {
 public:
  /// For pages of up to `most_tokens`. All its arrays come from the arena.
  Encoder(Arena& arena, const PageFormat& format, const QueryStatistics& queries,
          std::int64_t most_tokens);

  /// [dim, width]. Before `encode`, fill it with a column for each token, and then with zeros.
  [[nodiscard]] FloatMatrix input(Side side) const { return inputs_[side]; }

  /// Writes one head's keys and values into a new page.
  void encode(const Page& page, std::int64_t head) const;

 private:
  /// Fills `means_` and `deviations_` from the first `tokens`, without the one that is `left_out`.
  void measure_channels(ConstFloatMatrix x, std::int64_t tokens, std::int64_t left_out) const;
  [[nodiscard]] std::int64_t find_outlier(std::int64_t head, std::int64_t tokens) const;
  /// Stores the channels' means and scales, and leaves them in `means_` and `inverse_scales_`.
  void fit_channels(const kernels::PackedHead& packed, ConstFloatMatrix x, std::int64_t outlier,
                    float power) const;
  void store_outlier(const kernels::PackedHead& packed, ConstFloatMatrix x,
                     std::int64_t outlier) const;
  [[nodiscard]] kernels::Hessian build_hessian(std::int64_t head) const;
  void encode_side(const kernels::PackedHead& packed, std::int64_t head,
                   std::int64_t outlier) const;

  const PageFormat& format_;
  const QueryStatistics& queries_;
  std::int64_t width_;  ///< The most tokens, padded.
  std::array<FloatMatrix, 2> inputs_;
  float* means_;  ///< This and the next two have a number for each channel.
  float* deviations_;
  float* inverse_scales_;
  float* token_mask_;
  std::array<float*, 3> per_token_;  ///< Arrays that each function names for itself.
  std::uint8_t* codes_;
  kernels::Hessian hessian_;
  kernels::RoundingScratch rounding_;
};

}  // namespace spanstep::internal::kv
