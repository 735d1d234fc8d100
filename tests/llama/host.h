// A model of llama.cpp's side: it gives out cells and builds masks as llama.cpp does, tells the
// stream no more than a device is told, and keeps a plain cache to compare with.
#pragma once

#include <cmath>
#include <numeric>
#include <set>

#include "llama/attention.h"
#include "support/catch.h"
#include "support/tensor.h"

namespace test::llama {

using namespace spanstep;
using namespace spanstep::llama;

struct Cell {
  std::set<int> sequences;  ///< None for a free cell.
  int position = 0;
  std::array<Values, 2> rows;
};

/// A sequence's cells in the order of their numbers, with the rows that the stream gave for them.
struct SavedState {
  std::vector<Cell> cells;
  std::array<std::vector<Float16>, 2> rows;
};

class Host {
 public:
  static constexpr std::int64_t kHeads = 4;
  static constexpr std::array<std::int64_t, 2> kDims = {16, 8};
  static constexpr std::int64_t kKvHeads = 2;

  /// The pages are short, so that few tokens meet all their edges.
  explicit Host(std::int64_t cell_count, std::int64_t bits = 8, double soft_cap = 0)
      : cells(cell_count),
        memory_{std::vector<Float16>(cell_count * width(kKeys)),
                std::vector<Float16>(cell_count * width(kValues))},
        soft_cap_(soft_cap),
        shelf(8 * cell_count),
        stream({.kv_heads = kKvHeads,
                .head_dim = kDims[kKeys],
                .key_bits = bits,
                .value_bits = bits,
                .page_tokens = 16,
                .value_dim = kDims[kValues],
                .open_dtype = DType::f16,
                .draft_tokens = 4,
                .soft_cap = soft_cap},
               {{memory_[kKeys].data(), memory_[kValues].data()},
                cell_count,
                [this] {
                  ++releases;
                  for (auto& side : memory_) std::ranges::fill(side, Float16{0x7E00});
                }},
               scratch_, shelf) {}

  static std::int64_t width(Side side) { return kKvHeads * kDims[side]; }

  [[nodiscard]] int length(int sequence) const {
    int end = 0;
    for (const Cell& cell : cells) {
      if (cell.sequences.contains(sequence)) end = std::max(end, cell.position + 1);
    }
    return end;
  }
  [[nodiscard]] std::int64_t free_cells() const {
    return std::ranges::count_if(cells, [](const Cell& cell) { return cell.sequences.empty(); });
  }
  [[nodiscard]] std::int64_t allocated_bytes() const {
    std::int64_t sum = 0;
    for (const Segment& segment : stream.segments()) sum += segment.cache.allocated_bytes();
    return sum;
  }
  /// How many cells stand in segments of these bits.
  [[nodiscard]] std::int64_t cells_of_bits(std::int64_t bits) const {
    std::int64_t sum = 0;
    for (const Segment& segment : stream.segments()) {
      for (const Extent& extent : segment.extents)
        sum += segment.cache.options().key_bits == bits ? extent.count : 0;
    }
    return sum;
  }

  void remove(int sequence, int first = 0, int end = 1 << 30) {
    for (Cell& cell : cells) {
      if (cell.position >= first && cell.position < end) cell.sequences.erase(sequence);
    }
  }
  void copy(int from, int to, int end = 1 << 30) {
    remove(to);
    for (Cell& cell : cells) {
      if (cell.sequences.contains(from) && cell.position < end) cell.sequences.insert(to);
    }
  }

  /// Adds a token to each of these sequences. Gives the outputs' largest relative error.
  double decode(const std::vector<int>& sequences) {
    const auto count = std::ssize(sequences);
    std::vector<std::int64_t> places;
    std::array<Values, 2> rows;
    for (const int sequence : sequences) {
      Cell cell = {{sequence}, length(sequence), {}};
      for (const Side side : kSides) {
        cell.rows[side] = gaussian(width(side), ++seed_);
        if (side == kKeys) cell.rows[side][0] *= key_factor;
        rows[side].insert(rows[side].end(), cell.rows[side].begin(), cell.rows[side].end());
      }
      places.push_back(place(cell));
    }
    Marks mask;
    for (const std::int64_t own : places) {
      for (const Cell& cell : cells)
        mask.push_back(sees(cells[own], cell) ? CellSet::kInside : CellSet::kOutside);
    }
    // Small queries spread their attention, so that any wrong token shows.
    const Values queries = gaussian(count * kHeads * kDims[kKeys], ++seed_, 0.2F);
    Values out(count * kHeads * kDims[kValues]);
    const Batch batch = {.queries = strided(queries.data(), 3, {kHeads, count, kDims[kKeys]},
                                            {kDims[kKeys], kHeads * kDims[kKeys], 1}),
                         .cells = places,
                         .rows = {rows[kKeys].data(), rows[kValues].data()},
                         .mask = mask.data(),
                         .mask_width = std::ssize(cells),
                         .mask_stride = std::ssize(cells),
                         .scale = 1,
                         .sinks = sinks.empty() ? nullptr : sinks.data(),
                         .out = out.data()};
    attend(stream, batch, 1);
    double worst = 0;
    for (std::int64_t i = 0; i < count; ++i) {
      const Values want = plain_attention(cells[places[i]], &queries[i * kHeads * kDims[kKeys]]);
      const auto got = std::span(out).subspan(i * want.size(), want.size());
      const double error = relative_error({got.begin(), got.end()}, want, {});
      if (!(error <= worst)) worst = error;
    }
    return worst;
  }
  double decode(int sequence, int count) { return decode(std::vector(count, sequence)); }

  SavedState save(int sequence) {
    SavedState state;
    for (const Side side : kSides) {
      for (std::int64_t i = 0; i < std::ssize(cells); ++i) {
        if (!cells[i].sequences.contains(sequence)) continue;
        if (side == kKeys) state.cells.push_back(cells[i]);
        state.rows[side].resize(state.rows[side].size() + width(side));
        stream.read(side, i, 1, &*(state.rows[side].end() - width(side)));
      }
    }
    return state;
  }
  void restore(const SavedState& state, int sequence) {
    remove(sequence);
    for (std::int64_t i = 0; i < std::ssize(state.cells); ++i) {
      const std::int64_t at = place({{sequence}, state.cells[i].position, state.cells[i].rows});
      stream.loosen(at, 1);
      for (const Side side : kSides)
        std::copy_n(&state.rows[side][i * width(side)], width(side),
                    &memory_[side][at * width(side)]);
    }
  }

  /// A context shift, with a change of sign for its rotation.
  void turn_keys(int sequence, int first) {
    Marks moved;
    for (const Cell& cell : cells) {
      const bool moves = cell.sequences.contains(sequence) && cell.position >= first;
      moved.push_back(moves ? CellSet::kInside : CellSet::kOutside);
    }
    stream.unpack(CellSet(moved));
    for (std::int64_t i = 0; i < std::ssize(cells); ++i) {
      for (std::int64_t c = 0; CellSet(moved).contains(i) && c < width(kKeys); ++c) {
        cells[i].rows[kKeys][c] *= -1;
        memory_[kKeys][i * width(kKeys) + c].bits ^= 0x8000;
      }
    }
    stream.pack();
  }

  std::vector<Cell> cells;
  int window = 1 << 30;
  bool is_causal = true;
  Values sinks;
  float key_factor = 1;
  int releases = 0;  ///< How often the stream has given up llama.cpp's rows.

 private:
  std::int64_t place(const Cell& cell) {
    const auto free =
        std::ranges::find_if(cells, [](const Cell& c) { return c.sequences.empty(); });
    REQUIRE(free != cells.end());
    *free = cell;
    return free - cells.begin();
  }

  [[nodiscard]] bool sees(const Cell& own, const Cell& other) const {
    return other.position > own.position - window &&
           (!is_causal || other.position <= own.position) &&
           other.sequences.contains(*own.sequences.begin());
  }

  Values plain_attention(const Cell& own, const float* queries) const {
    Values out(kHeads * kDims[kValues]);
    std::array<double, kHeads> sums = {};
    for (std::size_t head = 0; head < sinks.size(); ++head) sums[head] = std::exp(sinks[head]);
    for (const Cell& cell : cells) {
      for (std::int64_t head = 0; head < kHeads && sees(own, cell); ++head) {
        const std::int64_t shared = head / (kHeads / kKvHeads);
        const float* query = queries + head * kDims[kKeys];
        double score = std::inner_product(query, query + kDims[kKeys],
                                          &cell.rows[kKeys][shared * kDims[kKeys]], 0.0);
        if (soft_cap_ > 0) score = soft_cap_ * std::tanh(score / soft_cap_);
        const auto weight = static_cast<float>(std::exp(score));
        const float* value = &cell.rows[kValues][shared * kDims[kValues]];
        float* sum = &out[head * kDims[kValues]];
        for (std::int64_t c = 0, dim = kDims[kValues]; c < dim; ++c) sum[c] += weight * value[c];
        sums[head] += weight;
      }
    }
    for (std::size_t i = 0; i < out.size(); ++i)
      out[i] /= static_cast<float>(sums[i / kDims[kValues]]);
    return out;
  }

  std::array<std::vector<Float16>, 2> memory_;
  KvCache scratch_{{.kv_heads = 1, .head_dim = 1}};
  double soft_cap_;
  std::uint64_t seed_ = 0;

 public:
  Shelf shelf;
  Stream stream;
};

}  // namespace test::llama
