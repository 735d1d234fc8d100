// The cache's public calls: all checks, and then the layer.
#include "spanstep/kv_cache.h"

#include "exec/overlap.h"
#include "exec/views.h"
#include "kv/attention.h"
#include "kv/extend.h"
#include "kv/read.h"
#include "kv/storage.h"
#include "simd/finite.h"

namespace spanstep::internal {
namespace {

/// Products of two numbers stay finite below this.
constexpr double kLargestValue = 1e18;
/// f16 rounds this to infinity.
constexpr double kF16Overflow = 65520;

void check_kv_options(const KvOptions& options) {
  const FloatMode mode;
  check("kv", fields_of(bindable(options)));
  if (options.sink_tokens >= options.page_tokens) {
    fail("kv: sink_tokens is ", options.sink_tokens, " and page_tokens is ", options.page_tokens,
         ", but the sinks are part of the first page, so sink_tokens must be below page_tokens");
  }
  if (options.soft_cap > 0 && options.soft_cap < 1 / kLargestValue)
    fail("kv: soft_cap is ", options.soft_cap, ", but must be 0 for none, or at least 1e-18");
}

void check_sides(const ConstView& view, std::span<const std::int64_t> sides,
                 const Subject& subject) {
  if (!std::ranges::equal(std::span(view.shape).first(view.rank), sides))
    fail(subject, ": shape is ", shape_text(view), ", but must be ", shape_text(sides));
}

void check_pair(const ConstView& keys, const ConstView& values, const kv::PageFormat& format) {
  check_readable(keys, {"keys"});
  check_readable(values, {"values"});
  if (keys.rank != 3 || keys.shape[0] != format.heads || keys.shape[2] != format.dims[kv::kKeys]) {
    fail("keys: shape is ", shape_text(keys), ", but must be [", format.heads, ", tokens, ",
         format.dims[kv::kKeys], ']');
  }
  check_sides(values, Extents{format.heads, keys.shape[1], format.dims[kv::kValues]}, {"values"});
}

void check_queries(const ConstView& queries, const KvLayer& layer, double limit) {
  const KvOptions& options = layer.options;
  check_readable(queries, {"queries"});
  if (queries.rank == 1 || queries.shape[queries.rank - 1] != options.head_dim) {
    fail("queries: shape is ", shape_text(queries), ", but must be [query_heads, ",
         options.head_dim, "] or [query_heads, tokens, ", options.head_dim, ']');
  }
  if (queries.shape[0] % options.kv_heads != 0) {
    fail("queries: there are ", queries.shape[0], " heads, which is no multiple of kv_heads, ",
         options.kv_heads);
  }
  check_finite(queries, {"queries"}, layer.threads, layer.format.memory, limit);
}

void check_observed_queries(const ConstView& queries, const KvLayer& layer, const char* call) {
  if (layer.options.head_dim > kv::QueryStatistics::kLargestDim) {
    fail(call, ": head_dim is ", layer.options.head_dim, ", but must be at most ",
         kv::QueryStatistics::kLargestDim,
         " for queries to be observed; append and attend take any");
  }
  check_queries(queries, layer, kv::QueryStatistics::kLargestQuery);
}

void check_new_tokens(const ConstView& keys, const ConstView& values, const KvLayer& layer) {
  check_pair(keys, values, layer.format);
  const bool is_f16 = layer.options.open_dtype == DType::f16;
  const double limit = is_f16 ? kF16Overflow : kLargestValue;
  const char* reason = is_f16 ? ", as open_dtype is f16" : "";
  check_finite(keys, {"keys"}, layer.threads, layer.format.memory, limit, reason);
  check_finite(values, {"values"}, layer.threads, layer.format.memory, limit, reason);
}

void check_out(const View& out, const ConstView& queries, const KvLayer& layer) {
  Extents sides = queries.shape;
  sides[queries.rank - 1] = layer.format.dims[kv::kValues];
  check_writable(out, {"out"});
  check_sides(out, std::span(sides).first(queries.rank), {"out"});
}

void check_scale(double scale, const char* call) {
  const FloatMode mode;
  check(call, {{"scale", &scale, between(-kLargestValue, kLargestValue)}});
}

/// `view` with a new axis of one entry.
template <class Void>
BasicView<Void> with_axis(BasicView<Void> view, int axis) {
  for (int i = view.rank++; i > axis; --i) {
    view.shape[i] = view.shape[i - 1];
    view.strides[i] = view.strides[i - 1];
  }
  view.shape[axis] = view.strides[axis] = 1;
  return view;
}

/// Of queries or outputs: as [heads, tokens, dim].
template <class Void>
BasicView<Void> with_tokens(const BasicView<Void>& view) {
  return view.rank == 2 ? with_axis(view, 1) : view;
}

/// As [heads, tokens, 1], or none.
View checked_log_sum_exp(const View& log_sum_exp, const ConstView& queries, const View& out) {
  if (log_sum_exp.rank == 0) return {};
  check_writable(log_sum_exp, {"log_sum_exp"});
  check_sides(log_sum_exp, std::span(queries.shape).first(queries.rank - 1), {"log_sum_exp"});
  if (log_sum_exp.dtype != DType::f32)
    fail("log_sum_exp: dtype is ", name_of(log_sum_exp.dtype), ", but must be f32");
  if (overlaps(out, log_sum_exp)) fail("log_sum_exp: it shares memory with out");
  return with_tokens(with_axis(log_sum_exp, log_sum_exp.rank));
}

void check_range(const KvRange& range, std::int64_t tokens) {
  if (range.first < 0 || range.end < range.first || range.end > tokens) {
    fail("the range from token ", range.first, " up to ", range.end, " does not lie within the ",
         tokens, " tokens that there are");
  }
}

void check_ranges(std::span<const KvRange> ranges, const ConstView& queries, std::int64_t tokens) {
  const std::int64_t count = with_tokens(queries).shape[1];
  if (std::ssize(ranges) != count)
    fail("ranges: there are ", ranges.size(), ", but the queries are of ", count, " tokens");
  for (const KvRange& range : ranges) check_range(range, tokens);
}

kv::ExtendCall checked_extend(const KvLayer& layer, const ConstView& queries,
                              const kv::KeysAndValues& sides, double scale, const View& out) {
  const auto& [keys, values] = sides;
  check_observed_queries(queries, layer, "extend");
  check_new_tokens(keys, values, layer);
  if (with_tokens(queries).shape[1] != keys.shape[1]) {
    fail("queries: shape is ", shape_text(queries), ", but must be [query_heads, ", keys.shape[1],
         ", ", layer.options.head_dim, "], as the keys have that many tokens");
  }
  check_out(out, queries, layer);
  check_scale(scale, "extend");
  return {with_tokens(queries), sides, scale, {}, with_tokens(out), {}};
}

void check_held(const KvLayer& layer, const kv::TokenRange& needed, const char* call) {
  const kv::TokenRange lost = needed.within(layer.dropped());
  if (lost.empty()) return;
  fail(call, ": it needs token ", lost.first, ", but window_tokens has dropped tokens ",
       layer.dropped().first, " to ", layer.dropped().end - 1);
}

std::unique_ptr<KvLayer> loaded(const KvLayer& old, const Source& source) {
  auto layer = std::make_unique<KvLayer>(old.options);
  kv::load(*layer, source);
  layer->scratch = old.scratch;
  return layer;
}

}  // namespace

Fields fields_of(KvOptions& options) {
  static constexpr std::array kOpenTypes = {"f32", "bf16", "f16"};
  return Fields{{"kv_heads", &options.kv_heads, between(1, 1 << 16)},
                {"head_dim", &options.head_dim, between(1, 1 << 16)},
                {"key_bits", &options.key_bits, between(1, 8)},
                {"value_bits", &options.value_bits, between(1, 8)},
                {"page_tokens", &options.page_tokens, between(1, 1 << 16)},
                {"sink_tokens", &options.sink_tokens, between(0, (1 << 16) - 1)},
                {"value_dim", &options.value_dim, between(0, 1 << 16)},
                {"open_dtype", Choice(&options.open_dtype, kOpenTypes)},
                {"draft_tokens", &options.draft_tokens, between(0, 1 << 16)},
                {"window_tokens", &options.window_tokens, between(0, kMaxElements)},
                {"soft_cap", &options.soft_cap, between(0, kLargestValue)}}
      .append_all(runtime_fields(options.threads, options.isa));
}

}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

KvCache::KvCache(const KvOptions& options) {
  check_kv_options(options);
  layer_ = std::make_unique<KvLayer>(options);
}

KvCache::KvCache(KvCache&& other) noexcept = default;
KvCache& KvCache::operator=(KvCache&& other) noexcept = default;
KvCache::~KvCache() = default;

KvCache KvCache::fork() const {
  KvCache copy(options());
  copy.layer_->share_contents_of(*layer_);
  return copy;
}

void KvCache::extend(const ConstView& queries, const ConstView& keys, const ConstView& values,
                     double scale, const View& out) {
  const kv::ExtendCall call = checked_extend(*layer_, queries, {keys, values}, scale, out);
  queries.size() > 0 ? kv::extend(*layer_, call) : append(keys, values);
}

void KvCache::extend_within(const ConstView& queries, const ConstView& keys,
                            const ConstView& values, double scale, std::span<const KvRange> ranges,
                            const View& out, const View& log_sum_exp) {
  kv::ExtendCall call = checked_extend(*layer_, queries, {keys, values}, scale, out);
  check_ranges(ranges, queries, tokens() + keys.shape[1]);
  call.ranges = ranges;
  call.log_sum_exp = checked_log_sum_exp(log_sum_exp, queries, out);
  queries.size() > 0 ? kv::extend(*layer_, call) : append(keys, values);
}

void KvCache::append(const ConstView& keys, const ConstView& values) {
  check_new_tokens(keys, values, *layer_);
  if (keys.size() == 0) return;
  const std::int64_t first = tokens();
  layer_->append({keys, values});
  layer_->drop_old_pages(first);
}

void KvCache::observe(const ConstView& queries) {
  check_observed_queries(queries, *layer_, "observe");
  layer_->statistics.observe(layer_->format, layer_->threads, with_tokens(queries));
}

void KvCache::attend(const ConstView& queries, double scale, const View& out) {
  attend_part(queries, scale, 0, tokens(), out, {});
}

void KvCache::attend_part(const ConstView& queries, double scale, std::int64_t first_token,
                          std::int64_t token_count, const View& out, const View& log_sum_exp) {
  check_queries(queries, *layer_, kAnyFinite);
  check_out(out, queries, *layer_);
  const View sums = checked_log_sum_exp(log_sum_exp, queries, out);
  check_scale(scale, "attend");
  if (tokens() == 0) fail("attend: the cache is empty");
  check_tokens(first_token, token_count, tokens());
  const std::int64_t count = with_tokens(queries).shape[1];
  const kv::AttentionCall call = {.name = "attend",
                                  .queries = with_tokens(queries),
                                  .scale = scale,
                                  .range = {first_token, first_token + token_count},
                                  .out = with_tokens(out),
                                  .log_sum_exp = sums,
                                  .retention = kv::retention_for(count)};
  if (count > tokens())
    fail("queries: they are of ", count, " tokens, but the cache has ", tokens(), "; append first");
  if (queries.size() == 0) return;
  check_held(*layer_, call.range.within({layer_->window_of(tokens() - count).first, tokens()}),
             "attend");
  kv::attend(*layer_, call);
}

void KvCache::attend_within(const ConstView& queries, double scale, std::span<const KvRange> ranges,
                            const View& out, const View& log_sum_exp) {
  check_queries(queries, *layer_, kAnyFinite);
  check_out(out, queries, *layer_);
  const View sums = checked_log_sum_exp(log_sum_exp, queries, out);
  check_scale(scale, "attend");
  check_ranges(ranges, queries, tokens());
  for (const auto [first, end] : ranges) check_held(*layer_, {first, end}, "attend");
  if (queries.size() == 0) return;
  kv::attend(*layer_, {.name = "attend",
                       .queries = with_tokens(queries),
                       .scale = scale,
                       .range = kv::hull_of(ranges),
                       .own_ranges = ranges,
                       .is_causal = false,
                       .out = with_tokens(out),
                       .log_sum_exp = sums,
                       .retention = kv::retention_for(std::ssize(ranges))});
}

void KvCache::read(std::int64_t first_token, const View& keys, const View& values) {
  check_pair(keys, values, layer_->format);
  check_writable(keys, {"keys"});
  check_writable(values, {"values"});
  if (overlaps(keys, values)) fail("values: they share memory with the keys");
  check_tokens(first_token, keys.shape[1], tokens());
  check_held(*layer_, {first_token, first_token + keys.shape[1]}, "read");
  if (keys.size() > 0) kv::read(*layer_, first_token, {keys, values});
}

void KvCache::truncate(std::int64_t tokens) {
  check_tokens(0, tokens, layer_->tokens);
  check_held(*layer_, layer_->window_of(tokens - 1), "truncate");
  layer_->truncate(tokens);
}

void KvCache::erase(const KvRange& range) {
  check_range(range, tokens());
  if (range.first == range.end) return;
  if (options().window_tokens > 0)
    fail("erase: the cache has window_tokens, and frees its old tokens by itself");
  if (range.first < options().sink_tokens) {
    fail("erase: token ", range.first, " is a sink, as sink_tokens is ", options().sink_tokens,
         ", and sinks stay");
  }
  layer_->erase({range.first, range.end});
}

void KvCache::save(const std::filesystem::path& path) const {
  Sink sink(path);
  kv::save(*layer_, sink);
}

void KvCache::save(std::span<std::byte> memory) const {
  Sink sink(memory, kv::saved_bytes(*layer_));
  kv::save(*layer_, sink);
}

void KvCache::load(const std::filesystem::path& path) { layer_ = loaded(*layer_, Source(path)); }
void KvCache::load(std::span<const std::byte> memory) { layer_ = loaded(*layer_, Source(memory)); }

void KvCache::set_threads(int threads, Executor* executor) {
  KvOptions wanted = options();
  wanted.threads = threads;
  wanted.executor = executor;
  check_kv_options(wanted);
  layer_->threads = Threads(threads, executor);
  layer_->options = wanted;
}

void KvCache::share_scratch(const KvCache& other) { layer_->scratch = other.layer_->scratch; }

std::size_t KvCache::saved_bytes() const { return kv::saved_bytes(*layer_); }
std::int64_t KvCache::tokens() const { return layer_->tokens; }
std::int64_t KvCache::bytes() const { return layer_->bytes(); }
std::int64_t KvCache::allocated_bytes() const { return layer_->allocated_bytes(); }
const KvOptions& KvCache::options() const { return layer_->options; }

}  // namespace spanstep
