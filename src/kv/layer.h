// What a `KvCache` holds.
#pragma once

#include <vector>

#include "base/fields.h"
#include "base/files.h"
#include "exec/threads.h"
#include "kv/page_codec.h"
#include "spanstep/kv_cache.h"

namespace spanstep::internal {

/// The options that shape what is stored, and then all.
Fields stored_fields(KvOptions& options);
Fields fields_of(KvOptions& options);

/// Tokens [first, first + count) that are float32.
struct ExactRun {
  std::int64_t first = 0;
  std::int64_t count = 0;
};

struct KvLayer {
  /// The options have been checked.
  explicit KvLayer(const KvOptions& o);

  /// A lane is one head's keys, or its values: 2 * head + side.
  [[nodiscard]] std::int64_t lanes() const { return 2 * options.kv_heads; }
  [[nodiscard]] const kv::PageCodec& codec(std::int64_t lane) const { return codecs[lane % 2]; }
  [[nodiscard]] std::int64_t page_bytes() const {
    return options.kv_heads * (codecs[0].bytes() + codecs[1].bytes());
  }
  [[nodiscard]] std::byte* page_of(const Buffer& page, std::int64_t lane) const {
    return page.span().data() + lane / 2 * (codecs[0].bytes() + codecs[1].bytes()) +
           lane % 2 * codecs[0].bytes();
  }

  /// Page 0 has places for the sinks too, but does not use them.
  [[nodiscard]] std::int64_t unused_in(std::int64_t page) const {
    return page == 0 ? options.sink_tokens : 0;
  }

  /// The sinks, and the open page.
  [[nodiscard]] std::array<ExactRun, 2> exact_runs() const;
  [[nodiscard]] std::int64_t exact_stride() const {
    return round_up(options.head_dim, kernels::kPad);
  }
  [[nodiscard]] kernels::Lines exact_rows(std::int64_t lane, std::int64_t token) const;

  void append(const std::array<ConstView, 2>& sides);
  void read(std::int64_t first, const std::array<View, 2>& sides);
  void truncate(std::int64_t kept);
  void attend(const ConstView& queries, double scale, const View& out);

  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] std::int64_t saved_bytes() const;
  void save(Sink& sink) const;
  /// Into a layer that is still empty.
  void load(const Source& source);

  KvOptions options;
  Threads team;
  kv::Kernels tables;
  std::array<kv::PageCodec, 2> codecs;
  std::int64_t tokens = 0;
  std::vector<Buffer> pages;
  Buffer exact;  ///< [lanes, sink_tokens + page_tokens, exact_stride]
  Buffer scratch;

 private:
  /// Calls `body(page, lane, scratch)` for each lane of pages [first, end).
  template <class Body>
  void for_each_lane(std::int64_t first, std::int64_t end, Body body);
};

}  // namespace spanstep::internal
