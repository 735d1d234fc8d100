// Closes one head of a page. docs/kv-cache.md gives the reason for each step.
#pragma once

#include "kv/page.h"
#include "kv/query_statistics.h"

namespace spanstep::internal::kv {

class Encoder {
 public:
  /// For pages of up to `most_tokens`. All its arrays come from the arena.
  Encoder(Arena& arena, const PageFormat& format, const QueryStatistics& queries,
          std::int64_t most_tokens);

  /// [dim, padded tokens], to be filled before `encode`.
  [[nodiscard]] kernels::KvRows input(Side side) const {
    return {inputs_[side], width_, format_.dims[side]};
  }

  /// The page is new.
  void encode(const Page& page, std::int64_t head) const;

 private:
  /// Puts the channels' means in `means_` and their deviations in `factors_`.
  void spread_channels(const kernels::KvRows& x, std::int64_t tokens, std::int64_t left_out) const;
  [[nodiscard]] std::int64_t find_outstanding(std::int64_t head, std::int64_t tokens) const;
  void fit_channels(const kernels::KvLane& lane, const kernels::KvRows& x, std::int64_t outstanding,
                    float power) const;
  void keep_outstanding(const kernels::KvLane& lane, const kernels::KvRows& x,
                        std::int64_t token) const;
  [[nodiscard]] kernels::Feedback weigh_errors(std::int64_t head) const;
  void encode_lane(const kernels::KvLane& lane, std::int64_t head, std::int64_t outstanding) const;

  const PageFormat& format_;
  const QueryStatistics& queries_;
  std::int64_t width_;
  std::array<float*, 2> inputs_;
  float* means_;                     ///< For each channel.
  float* factors_;                   ///< One over each channel's scale.
  std::array<float*, 3> per_token_;  ///< For any use.
  std::uint8_t* codes_;
  kernels::Feedback feedback_;
  kernels::RoundingScratch rounding_;
};

}  // namespace spanstep::internal::kv
