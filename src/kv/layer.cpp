#include "kv/layer.h"

#include "exec/cpu.h"
#include "simd/grid_lines.h"

namespace spanstep::internal {
namespace {

using Scratch = kv::PageCodec::Scratch;

/// The tokens of a page's [dim, width] scratch as lines, from one of them on.
kernels::Lines token_lines(const Scratch& scratch, const kv::PageCodec& codec, std::int64_t token) {
  return {scratch.channels + token, DType::f32, 1, codec.width()};
}

ExactRun common(const ExactRun& run, std::int64_t first, std::int64_t end) {
  first = std::max(first, run.first);
  return {first, std::max<std::int64_t>(0, std::min(end, run.first + run.count) - first)};
}

}  // namespace

KvLayer::KvLayer(const KvOptions& o)
    : options(o),
      team(o.threads, o.executor),
      tables(resolve(o.isa)),
      codecs{kv::PageCodec(tables, kv::kKeys, o.head_dim, o.page_tokens, o.key_bits),
             kv::PageCodec(tables, kv::kValues, o.head_dim, o.page_tokens, o.value_bits)},
      exact(lanes() * (o.sink_tokens + o.page_tokens) * exact_stride() * sizeof(float),
            {"the open page"}) {}

std::array<ExactRun, 2> KvLayer::exact_runs() const {
  const std::int64_t sinks = std::min(tokens, options.sink_tokens);
  const std::int64_t open = std::max(sinks, tokens - tokens % options.page_tokens);
  return {{{0, sinks}, {open, tokens - open}}};
}

kernels::Lines KvLayer::exact_rows(std::int64_t lane, std::int64_t token) const {
  const std::int64_t sinks = options.sink_tokens;
  const std::int64_t row = lane * (sinks + options.page_tokens) +
                           (token < sinks ? token : sinks + token % options.page_tokens);
  return {reinterpret_cast<float*>(exact.span().data()) + row * exact_stride(), DType::f32,
          exact_stride()};
}

std::int64_t KvLayer::bytes() const {
  const auto [sinks, open] = exact_runs();
  return std::ssize(pages) * page_bytes() +
         (sinks.count + open.count) * lanes() * options.head_dim * 4;
}

template <class Body>
void KvLayer::for_each_lane(std::int64_t first, std::int64_t end, Body body) {
  if (first >= end) return;
  Arena counter;
  const Scratch counted(counter, codecs[0]);
  scratch.reserve(counter.bytes() * team.workers(), {"scratch"});
  const std::int64_t count = (end - first) * lanes();
  team.run(count, 2 * count * options.page_tokens * options.head_dim,
           [&](std::int64_t task, int worker) {
             Arena arena(scratch.span().data() + worker * counter.bytes());
             body(first + task / lanes(), task % lanes(), Scratch(arena, codecs[0]));
           });
}

void KvLayer::append(const std::array<ConstView, 2>& sides) {
  const std::int64_t size = options.page_tokens;
  const std::int64_t dim = options.head_dim;
  const std::int64_t before = tokens;
  const std::int64_t after = before + sides[0].shape[1];
  const auto given = [&](std::int64_t lane, std::int64_t token) {
    return lines_at(grid_of(sides[lane % 2]), {lane / 2, token - before, 0});
  };

  // New pages are encoded on the side, so that a failure to allocate changes nothing.
  std::vector<Buffer> filled;
  for (std::int64_t page = before / size; page < after / size; ++page)
    filled.emplace_back(page_bytes(), Subject{"a page"});
  if (std::ssize(pages) + std::ssize(filled) > static_cast<std::int64_t>(pages.capacity()))
    pages.reserve(2 * after / size);
  const ExactRun open = exact_runs()[1];
  for_each_lane(
      before / size, after / size, [&](std::int64_t page, std::int64_t lane, const Scratch& room) {
        const std::int64_t start = page * size;
        const ExactRun old = common(open, start, start + size);
        const ExactRun fresh = common({before, after - before}, start, start + size);
        if (old.count > 0) {
          tables.memory.copy(exact_rows(lane, old.first),
                             token_lines(room, codec(lane), old.first - start), old.count, dim);
        }
        tables.memory.copy(given(lane, fresh.first),
                           token_lines(room, codec(lane), fresh.first - start), fresh.count, dim);
        codec(lane).encode(room, unused_in(page), page_of(filled[page - before / size], lane));
      });

  for (Buffer& page : filled) pages.push_back(std::move(page));
  tokens = after;
  for (const ExactRun& run : exact_runs()) {
    const ExactRun fresh = common(run, before, after);
    for (std::int64_t lane = 0; fresh.count > 0 && lane < lanes(); ++lane) {
      tables.memory.copy(given(lane, fresh.first), exact_rows(lane, fresh.first), fresh.count, dim);
    }
  }
}

void KvLayer::read(std::int64_t first, const std::array<View, 2>& sides) {
  const std::int64_t size = options.page_tokens;
  const std::int64_t end = first + sides[0].shape[1];
  const auto out = [&](std::int64_t lane, std::int64_t token) {
    return lines_at(grid_of(sides[lane % 2]), {lane / 2, token - first, 0});
  };
  for_each_lane(first / size, std::min(divide_up(end, size), std::ssize(pages)),
                [&](std::int64_t page, std::int64_t lane, const Scratch& room) {
                  const ExactRun part = common({page * size, size}, first, end);
                  codec(lane).decode(page_of(pages[page], lane), room);
                  tables.memory.copy(token_lines(room, codec(lane), part.first % size),
                                     out(lane, part.first), part.count, options.head_dim);
                });
  for (const ExactRun& run : exact_runs()) {
    const ExactRun part = common(run, first, end);
    for (std::int64_t lane = 0; part.count > 0 && lane < lanes(); ++lane) {
      tables.memory.copy(exact_rows(lane, part.first), out(lane, part.first), part.count,
                         options.head_dim);
    }
  }
}

void KvLayer::truncate(std::int64_t kept) {
  const std::int64_t size = options.page_tokens;
  const std::int64_t cut = kept / size;
  const ExactRun reopened = common({cut * size, size}, options.sink_tokens, kept);
  if (cut < std::ssize(pages) && reopened.count > 0) {
    for_each_lane(cut, cut + 1, [&](std::int64_t page, std::int64_t lane, const Scratch& room) {
      codec(lane).decode(page_of(pages[page], lane), room);
      tables.memory.copy(token_lines(room, codec(lane), reopened.first % size),
                         exact_rows(lane, reopened.first), reopened.count, options.head_dim);
    });
  }
  pages.resize(cut);
  tokens = kept;
}

}  // namespace spanstep::internal
