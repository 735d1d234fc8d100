// A batch is taken in chains: consecutive tokens that each see the one before. A chain extends one
// segment, which in the usual case is all that it sees. Every further run of tokens that it sees
// takes a pass of its own, and the passes are merged by their log-sum-exps.
#include "llama/attention.h"

#include <cmath>
#include <stdexcept>
#include <utility>

namespace spanstep::llama {
namespace {

/// For each token of a chain, one run of a segment's tokens, which may be empty.
struct Pass {
  Segment* segment;
  std::vector<KvRange> ranges;
};

class Chain {
 public:
  Chain(Stream& stream, const Batch& batch, std::int64_t first, std::int64_t count)
      : stream_(stream),
        batch_(batch),
        first_(first),
        count_(count),
        heads_(batch.queries.shape[0]),
        dim_(stream.shape().dims[kValues]),
        out_(batch.out + first * heads_ * dim_),
        own_(count),
        log_sum_exps_(count * heads_, -INFINITY) {}

  void attend() {
    if (!batch_.cells.empty()) {
      extended_ = &stream_.segment_to_extend(batch_.seen_by(first_));
      first_token_ = extended_->cache.tokens();
      for (std::int64_t i = 0; i < count_; ++i)
        extended_->add(batch_.cells[first_ + i], first_token_ + i, 1);
    }
    for (std::int64_t i = 0; i < count_; ++i) {
      if (!plan_as_before(i)) plan(i);
    }

    const ConstView queries = batch_.queries.slice(1, first_, count_);
    if (extended_ != nullptr) {
      extended_->cache.extend_within(queries, new_tokens(kKeys), new_tokens(kValues), batch_.scale,
                                     own_, outputs(out_), by_head(log_sum_exps_));
    } else {
      std::fill_n(out_, count_ * heads_ * dim_, 0.0F);
    }
    if (passes_.empty() && batch_.sinks == nullptr) return;

    std::vector<float> part(count_ * heads_ * dim_);
    std::vector<float> part_sums(count_ * heads_);
    if (batch_.sinks != nullptr) {
      for (std::size_t i = 0; i < part_sums.size(); ++i) part_sums[i] = batch_.sinks[i % heads_];
      merge(part, part_sums);
    }
    for (const auto& [segment, ranges] : passes_) {
      segment->cache.attend_within(queries, batch_.scale, ranges, outputs(part.data()),
                                   by_head(part_sums));
      merge(part, part_sums);
    }
  }

 private:
  /// In a prompt, a token sees itself and what the one before it saw. Comparing their masks is
  /// quicker than reading one.
  bool plan_as_before(std::int64_t i) {
    if (i == 0 || extended_ == nullptr || own_[i - 1].end != first_token_ + i) return false;
    const std::int64_t token = first_ + i;
    if (!batch_.seen_by(token).equals_plus_cell(batch_.seen_by(token - 1), batch_.cells[token]))
      return false;
    own_[i] = {own_[i - 1].first, own_[i - 1].end + 1};
    for (Pass& pass : passes_) pass.ranges[i] = pass.ranges[i - 1];
    return true;
  }

  /// Gives each run that token i sees to a pass.
  void plan(std::int64_t i) {
    const CellSet seen = batch_.seen_by(first_ + i);
    std::int64_t found = 0;
    std::size_t next = 0;
    const Segment* previous = nullptr;
    for (const auto& [segment, run] : stream_.runs_of(seen)) {
      found += run.end - run.first;
      if (segment == extended_ && run.end == first_token_ + i + 1) {
        own_[i] = run;
        continue;
      }
      // A segment's first run goes to its first pass, and so on.
      if (std::exchange(previous, segment) != segment) next = 0;
      while (next < passes_.size() && passes_[next].segment != segment) ++next;
      if (next == passes_.size()) passes_.push_back({segment, std::vector<KvRange>(count_)});
      passes_[next++].ranges[i] = run;
    }
    if (found + seen.count(CellSet::kOutside) == batch_.mask_width) return;
    throw std::runtime_error(found < seen.count(CellSet::kInside)
                                 ? "a token sees a cell that is empty or not finite; a state that "
                                   "was restored may be damaged"
                                 : "the model's mask holds biases; run it without this device");
  }

  void merge(std::span<const float> part, std::span<const float> part_sums) {
    for (std::size_t row = 0; row < part_sums.size(); ++row) {
      if (part_sums[row] == -INFINITY) continue;
      const float max = std::max(log_sum_exps_[row], part_sums[row]);
      const float old_weight = std::exp(log_sum_exps_[row] - max);
      const float new_weight = std::exp(part_sums[row] - max);
      const float sum = old_weight + new_weight;
      const float old_share = old_weight / sum;
      const float new_share = new_weight / sum;
      float* out = out_ + row * dim_;
      for (std::int64_t c = 0; c < dim_; ++c)
        out[c] = old_share * out[c] + new_share * part[row * dim_ + c];
      log_sum_exps_[row] = max + std::log(sum);
    }
  }

  [[nodiscard]] ConstView new_tokens(Side side) const {
    return stream_.shape().view_of(side, batch_.rows[side] + first_ * stream_.shape().width(side),
                                   count_);
  }
  [[nodiscard]] View outputs(float* data) const {
    return strided(data, 3, {heads_, count_, dim_}, {dim_, heads_ * dim_, 1});
  }
  [[nodiscard]] View by_head(std::vector<float>& numbers) const {
    return matrix(numbers.data(), count_, heads_).transposed();
  }

  Stream& stream_;
  const Batch& batch_;
  std::int64_t first_;  ///< Among the batch's tokens.
  std::int64_t count_;
  std::int64_t heads_;
  std::int64_t dim_;
  float* out_;
  Segment* extended_ = nullptr;
  std::int64_t first_token_ = 0;  ///< Among that segment's tokens.
  std::vector<KvRange> own_;      ///< For each token, the run that ends with it.
  std::vector<Pass> passes_;
  std::vector<float> log_sum_exps_;  ///< [count, heads], of what `out_` holds so far.
};

/// Whether no token sees a later one of the batch. An image's tokens may.
bool is_causal(const Batch& batch) {
  for (std::int64_t i = 0; i < std::ssize(batch.cells); ++i) {
    const CellSet seen = batch.seen_by(i);
    if (std::ranges::any_of(batch.cells.subspan(i + 1), [&](auto c) { return seen.contains(c); }))
      return false;
  }
  return true;
}

void attend_in_chains(Stream& stream, Batch batch, int threads) {
  const std::int64_t count = batch.queries.shape[1];
  if (!is_causal(batch)) {
    for (const Side side : kSides) {
      const auto width = static_cast<std::size_t>(stream.shape().width(side));
      for (std::int64_t i = 0; i < count; ++i)
        stream.write(side, batch.cells[i], {batch.rows[side] + i * width, width});
    }
    batch.cells = {};
  }
  stream.begin_batch(threads);
  const auto continues = [&](std::int64_t i) {
    return batch.cells.empty() || batch.seen_by(i).contains(batch.cells[i - 1]);
  };
  for (std::int64_t first = 0, end = 0; first < count; first = end) {
    for (end = first + 1; end < count && continues(end);) ++end;
    Chain(stream, batch, first, end - first).attend();
  }
}

}  // namespace

void attend(Stream& stream, const Batch& batch, int threads) {
  stream.forget(batch.cells);
  try {
    attend_in_chains(stream, batch, threads);
  } catch (...) {
    stream.forget(batch.cells);
    throw;
  }
}

}  // namespace spanstep::llama
