// Tokens pass through floats, where those that the output's type cannot hold are saturated.
#include "kv/read.h"

namespace spanstep::internal::kv {
namespace {

/// One task's work: it reads one head, from one page or from the open page.
class HeadReader {
 public:
  HeadReader(Arena& arena, const KvLayer& layer, const TokenRange& wanted,
             const std::array<View, 2>& sides)
      : layer_(layer),
        format_(layer.format),
        sides_(sides),
        wanted_(wanted),
        most_tokens_(padded(layer.options.page_tokens)),
        room_(take_matrix(arena, most_tokens_, format_.widest()).data),
        scales_(take_head_scales(arena, format_.widest(), most_tokens_)) {}

  void read_page(const Page& page, std::int64_t head, Side side) const {
    const kernels::PackedHead packed = format_.packed_head(page, head, side);
    format_.kv.unpack_scales(packed, scales_);
    format_.kv.dequantize(packed, scales_, floats(side, packed.tokens));
    write_out(page.tokens, head, side);
  }

  void read_open_page(std::int64_t head, Side side) const {
    for (const TokenRange& run : layer_.open_runs()) {
      const TokenRange all = run.within(wanted_);
      for (std::int64_t first = all.first; first < all.end; first += most_tokens_) {
        const TokenRange part = all.within({first, first + most_tokens_});
        copy_tokens(format_, layer_.open.lines(head, side, layer_.slot_of(first)), lines(side, 0),
                    part.count(), format_.dims[side]);
        write_out(part, head, side);
      }
    }
  }

 private:
  /// The room, in the shape of a page's codes.
  [[nodiscard]] FloatMatrix floats(Side side, std::int64_t tokens) const {
    const std::int64_t dim = format_.dims[side];
    if (side == kKeys) return {room_, dim, tokens, most_tokens_};
    return {room_, tokens, dim, padded(dim)};
  }

  [[nodiscard]] kernels::Lines lines(Side side, std::int64_t first) const {
    const FloatMatrix x = floats(side, most_tokens_);
    return side == kKeys ? tokens_in_columns(x, first) : tokens_in_rows(x, first);
  }

  /// Writes the wanted ones of the tokens that the room holds.
  void write_out(const TokenRange& held, std::int64_t head, Side side) const {
    const FloatMatrix x = floats(side, held.count());
    const TokenRange part = held.within(wanted_);
    format_.memory.saturate(x.data, x.rows * x.stride, sides_[side].dtype);
    copy_tokens(format_, lines(side, part.first - held.first),
                tokens_of(sides_[side], head, part.first - wanted_.first), part.count(),
                format_.dims[side]);
  }

  const KvLayer& layer_;
  const PageFormat& format_;
  const std::array<View, 2>& sides_;
  TokenRange wanted_;
  std::int64_t most_tokens_;
  float* room_;
  kernels::HeadScales scales_;
};

}  // namespace

void read(const KvLayer& layer, const TokenRange& tokens, const std::array<View, 2>& sides) {
  const std::int64_t heads = layer.format.heads;
  const std::span<const Page> pages = layer.pages_of(tokens);
  // The last task of each head takes the open page.
  const Tasks tasks(layer.threads, (std::ssize(pages) + 1) * heads,
                    [&](Arena& arena) { return HeadReader(arena, layer, tokens, sides); });
  const BorrowedMemory memory(layer.scratch->tasks, tasks.bytes(), Retention::release);
  tasks.run(memory.data(), 4 * heads * tokens.count() * layer.format.widest(),
            [&](std::int64_t task, const HeadReader& reader) {
              for (const Side side : kSides) {
                if (sides[side].rank == 0) continue;
                task / heads < std::ssize(pages)
                    ? reader.read_page(pages[task / heads], task % heads, side)
                    : reader.read_open_page(task % heads, side);
              }
            });
}

}  // namespace spanstep::internal::kv
