#include "kv/storage.h"

#include <cmath>

#include "base/crc32.h"
#include "exec/views.h"
#include "kv/levels.h"

namespace spanstep::internal::kv {
namespace {

constexpr std::array kStoredOptions = {"kv_heads",   "head_dim",    "key_bits",
                                       "value_bits", "page_tokens", "sink_tokens"};

/// All that version 1 has.
struct Header {
  static constexpr std::uint32_t kMagic = 0x564B5053;  // "SPKV"
  static constexpr std::uint32_t kVersion = 2;

  static Header of(const KvLayer& layer) {
    const KvOptions& o = layer.options;
    return {
        .options = {o.kv_heads, o.head_dim, o.key_bits, o.value_bits, o.page_tokens, o.sink_tokens},
        .tokens = layer.tokens};
  }

  std::uint32_t magic = kMagic;
  std::uint32_t version = kVersion;
  std::array<std::int64_t, kStoredOptions.size()> options = {};
  std::int64_t tokens = 0;
};

/// What version 2 adds to it.
struct Extension {
  std::int64_t value_dim = 0;
  std::int64_t open_dtype = 0;
  std::int64_t dropped_tokens = 0;
  std::int64_t pages = 0;
  std::int64_t queries = 0;
};

template <class T>
std::span<std::byte> object_bytes(T& object) {
  return std::as_writable_bytes(std::span(&object, 1));
}

/// Calls `visit(lines, count, dim, stored)` for the sinks of each head's keys and values, and then
/// for their newest tokens. `stored` is room for them as they are stored.
template <class Visit>
void for_each_open_run(const KvLayer& layer, Visit visit) {
  const DType dtype = layer.options.open_dtype;
  std::vector<std::byte> room(layer.open_count() * layer.format.widest() * size_of(dtype));
  for (const TokenRange& run : layer.open_runs()) {
    for (std::int64_t head = 0; !run.empty() && head < layer.format.heads; ++head) {
      for (const Side side : kSides) {
        const std::int64_t dim = layer.format.dims[side];
        visit(layer.open.lines(head, side, layer.slot_of(run.first)), run.count(), dim,
              std::span(room).first(run.count() * dim * size_of(dtype)));
      }
    }
  }
}

class Loader {
 public:
  Loader(KvLayer& layer, const Source& source)
      : layer_(layer), format_(layer.format), source_(source) {}

  void load() {
    const auto header = get<Header>();
    expect(header.magic == Header::kMagic, "it is not a saved KV cache");
    check_checksum();
    expect(header.version > 0, "its format version is 0");
    if (header.version > Header::kVersion) {
      fail_as(ErrorCode::unsupported, source_.name(), ": its format version is ", header.version,
              "; it needs a newer release");
    }
    for (std::size_t i = 0; i < kStoredOptions.size(); ++i)
      match(kStoredOptions[i], header.options[i], Header::of(layer_).options[i]);
    expect(header.tokens >= 0 && header.tokens <= kMaxElements,
           "its count of tokens is impossible");
    layer_.tokens = header.tokens;

    const bool is_first = header.version == 1;
    const Extension more = is_first ? Extension{layer_.options.head_dim} : get<Extension>();
    match("value_dim", more.value_dim, format_.dims[kValues]);
    expect(more.open_dtype >= 0 && more.open_dtype <= static_cast<int>(DType::f16),
           "its open_dtype is unknown");
    match<std::string_view>("open_dtype", name_of(static_cast<DType>(more.open_dtype)),
                            name_of(layer_.options.open_dtype));
    get_levels(is_first ? DType::f16 : DType::f32);
    layer_.page_table = Shared(std::vector<Page>());
    is_first ? get_version1_pages() : get_pages(more);
    for (const Page& page : layer_.pages())
      expect(format_.is_sound(page), "a page holds a number that is not finite, or a bad index");
    get_open_tokens();
    get_statistics(more.queries);
    expect(left() == 0, "it is too long");
    if (!layer_.window_of(layer_.tokens - 1).within(layer_.dropped()).empty()) {
      fail_as(ErrorCode::mismatch, source_.name(),
              ": its window has dropped tokens that this cache's window_tokens, ",
              layer_.options.window_tokens, ", would see");
    }
  }

 private:
  void expect(bool holds, const char* cause) const {
    if (!holds) fail_as(ErrorCode::corrupt, source_.name(), ": ", cause);
  }

  template <class T>
  void match(const char* name, T stored, T own) const {
    if (stored == own) return;
    fail_as(ErrorCode::mismatch, source_.name(), ": its ", name, " is ", stored,
            ", but this cache's is ", own);
  }

  /// Before the checksum.
  [[nodiscard]] std::int64_t left() const { return source_.size() - 4 - offset_; }

  /// To be asked before memory is spent on them.
  void expect_left(std::int64_t count, std::int64_t bytes_each) const {
    expect(left() >= 0 && count <= left() / bytes_each, "it is cut short");
  }

  void get(std::span<std::byte> part) {
    expect_left(std::ssize(part), 1);
    source_.read(offset_, part);
    offset_ += std::ssize(part);
  }

  template <class T>
  T get() {
    T object;
    get(object_bytes(object));
    return object;
  }

  /// Comes before the header is believed, so that damage there is not taken for other options.
  void check_checksum() const {
    std::vector<std::byte> room(std::min<std::int64_t>(source_.size(), 1 << 16));
    const std::int64_t end = source_.size() - 4;
    std::uint32_t crc = 0;
    for (std::int64_t at = 0; at < end; at += std::ssize(room)) {
      const std::span part =
          std::span(room).first(std::min<std::int64_t>(std::ssize(room), end - at));
      source_.read(at, part);
      crc = crc32(part, crc);
    }
    std::uint32_t stored = 0;
    source_.read(end, object_bytes(stored));
    expect(stored == crc, "it is cut short or corrupt: its contents do not match its checksum");
  }

  /// Whether all are below `limit` in size.
  static bool within(std::span<const std::byte> numbers, DType dtype, float limit) {
    for (std::size_t at = 0; at < numbers.size(); at += size_of(dtype)) {
      if (!(std::abs(read_element(&numbers[at], dtype)) < limit)) return false;
    }
    return true;
  }

  void get_levels(DType dtype) {
    for (const Side side : kSides) {
      std::vector<float> levels(std::size_t{1} << format_.levels[side].bits);
      std::vector<std::byte> stored(levels.size() * size_of(dtype));
      get(stored);
      expect(within(stored, dtype, 65536), "a level is out of range");
      format_.memory.copy({stored.data(), dtype}, {levels.data()}, 1, std::ssize(levels));
      expect(std::ranges::is_sorted(levels), "a table does not ascend");
      format_.levels[side] = stored_levels(levels);
    }
  }

  const Page& add_page(std::int64_t end) {
    layer_.page_table->push_back(format_.new_page({layer_.closed_end, end}));
    layer_.closed_end = end;
    return layer_.page_table->back();
  }

  void get_version1_pages() {
    const std::int64_t size = layer_.options.page_tokens;
    const std::int64_t bytes = version1_page_bytes(format_, size);
    expect_left(layer_.tokens / size, bytes);
    std::vector<std::byte> stored(layer_.tokens < size ? 0 : bytes);
    for (std::int64_t end = size; end <= layer_.tokens; end += size) {
      get(stored);
      import_version1_page(format_, size, stored.data(), add_page(end));
    }
  }

  void get_pages(const Extension& more) {
    const auto expect_tokens = [&](std::int64_t count, std::int64_t least) {
      expect(count >= least && count <= layer_.open_runs()[1].count() && more.pages >= 0,
             "its pages do not add up to its tokens");
    };
    expect_tokens(more.dropped_tokens, 0);
    layer_.closed_end += more.dropped_tokens;
    for (std::int64_t page = 0; page < more.pages; ++page) {
      const auto count = get<std::int64_t>();
      expect_tokens(count, 1);
      expect(count <= layer_.options.page_tokens, "a page is too long");
      expect_left(format_.page_bytes(count), 1);
      get(format_.bytes_of(add_page(layer_.closed_end + count)));
    }
  }

  void get_open_tokens() {
    const DType dtype = layer_.options.open_dtype;
    expect_left(layer_.open_count(),
                format_.heads * (format_.dims[kKeys] + format_.dims[kValues]) * size_of(dtype));
    layer_.open = OpenPage(format_, dtype, layer_.open_count());
    for_each_open_run(layer_, [&](const auto& lines, auto count, auto dim, auto stored) {
      get(stored);
      // Version 1 could hold decoded tokens here, a little larger than any that came in.
      expect(within(stored, dtype, 1e21F), "a token of the open page is out of range");
      copy_tokens(format_, {stored.data(), dtype, dim}, lines, count, dim);
    });
  }

  void get_statistics(std::int64_t queries) {
    if (queries == 0) return;
    expect(queries > 0 && queries < QueryStatistics::kHorizon &&
               format_.dims[kKeys] <= QueryStatistics::kLargestDim,
           "its count of observed queries is impossible");
    expect_left(QueryStatistics::bytes_for(format_), 1);
    layer_.statistics = QueryStatistics(format_, queries);
    get(layer_.statistics.bytes());
    expect(within(layer_.statistics.bytes(), DType::f32, 1e35F),
           "a statistic of the queries is out of range");
  }

  KvLayer& layer_;
  PageFormat& format_;
  const Source& source_;
  std::int64_t offset_ = 0;
};

}  // namespace

std::int64_t saved_bytes(const KvLayer& layer) {
  return std::int64_t{sizeof(Header) + sizeof(Extension)} + (4 << layer.options.key_bits) +
         (4 << layer.options.value_bits) + 8 * std::ssize(layer.pages()) + layer.bytes() +
         std::ssize(layer.statistics.bytes()) + 4;
}

void save(const KvLayer& layer, Sink& sink) {
  const DType dtype = layer.options.open_dtype;
  std::int64_t offset = 0;
  std::uint32_t crc = 0;
  const auto put = [&](std::span<const std::byte> part) {
    if (part.empty()) return;
    sink.write(offset, part);
    offset += std::ssize(part);
    crc = crc32(part, crc);
  };
  const auto put_object = [&](auto object) { put(object_bytes(object)); };
  put_object(Header::of(layer));
  put_object(Extension{layer.format.dims[kValues], static_cast<int>(dtype), layer.dropped().count(),
                       std::ssize(layer.pages()), layer.statistics.count()});
  for (const kernels::KvLevels& levels : layer.format.levels)
    put(std::as_bytes(std::span(levels.table).first(1 << levels.bits)));
  for (const Page& page : layer.pages()) {
    put_object(page.tokens.count());
    put(layer.format.bytes_of(page));
  }
  for_each_open_run(layer, [&](const auto& lines, auto count, auto dim, auto stored) {
    copy_tokens(layer.format, lines, {stored.data(), dtype, dim}, count, dim);
    put(stored);
  });
  put(layer.statistics.bytes());
  put_object(crc);
  sink.commit();
}

void load(KvLayer& layer, const Source& source) {
  const FloatMode mode;
  Loader(layer, source).load();
}

}  // namespace spanstep::internal::kv
