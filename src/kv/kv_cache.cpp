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

void check_held(const KvLayer& layer, const kv::TokenRange& needed, const char* call) {
  const kv::TokenRange lost = needed.within(layer.dropped());
  if (lost.empty()) return;
  fail(call, ": it needs token ", lost.first, ", but window_tokens has dropped tokens ",
       layer.dropped().first, " to ", layer.dropped().end - 1);
}

/// The request as `kv::attend` and `kv::extend` take it.
KvRequest checked(const KvLayer& layer, KvRequest request) {
  const ConstView& queries = request.queries;
  const bool has_new_tokens = request.keys.rank != 0 || request.values.rank != 0;
  const char* const call = has_new_tokens ? "extend" : "attend";
  has_new_tokens ? check_observed_queries(queries, layer, call)
                 : check_queries(queries, layer, kAnyFinite);
  const std::int64_t count = with_tokens(queries).shape[1];
  if (has_new_tokens) {
    check_new_tokens(request.keys, request.values, layer);
    if (count != request.keys.shape[1]) {
      fail("queries: shape is ", shape_text(queries), ", but must be [query_heads, ",
           request.keys.shape[1], ", ", layer.options.head_dim,
           "], as the keys have that many tokens");
    }
    if (!request.is_causal) fail("extend: is_causal is off, but new tokens are causal");
  }
  check_out(request.out, queries, layer);
  request.log_sum_exp = checked_log_sum_exp(request.log_sum_exp, queries, request.out);
  check_scale(request.scale, call);

  const std::int64_t tokens = layer.tokens + (has_new_tokens ? count : 0);
  if (request.is_causal && !has_new_tokens && tokens == 0) fail("attend: the cache is empty");
  if (request.is_causal && count > tokens)
    fail("queries: they are of ", count, " tokens, but the cache has ", tokens, "; append first");
  if (request.ranges && std::ssize(*request.ranges) != count)
    fail("ranges: there are ", request.ranges->size(), ", but the queries are of ", count,
         " tokens");
  const KvRange all = request.range.value_or(KvRange{0, tokens});
  check_range(all, tokens);
  for (const KvRange& range : request.ranges.value_or(std::span(&all, 1))) {
    check_range(range, tokens);
    if (has_new_tokens || queries.size() == 0) continue;  // A window keeps what new tokens see.
    const std::int64_t oldest = request.is_causal ? layer.window_of(tokens - count).first : 0;
    check_held(layer, {std::max({range.first, all.first, oldest}), std::min(range.end, all.end)},
               call);
  }
  request.out = with_tokens(request.out);
  request.queries = with_tokens(queries);
  return request;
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
                {"soft_cap", &options.soft_cap, between(0, kLargestValue)},
                {"faint_share", &options.faint_share, between(0, 1)}}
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

void KvCache::attend(const KvRequest& request) {
  const KvRequest call = checked(*layer_, request);
  if (call.keys.rank != 0)
    return call.queries.size() > 0 ? kv::extend(*layer_, call) : append(call.keys, call.values);
  if (call.queries.size() > 0) kv::attend(*layer_, call, kv::retention_for(call.queries.shape[1]));
}

void KvCache::attend_part(const ConstView& queries, double scale, std::int64_t first_token,
                          std::int64_t token_count, const View& out, const View& log_sum_exp) {
  check_tokens(first_token, token_count, tokens());
  attend({.queries = queries,
          .scale = scale,
          .out = out,
          .range = KvRange{first_token, first_token + token_count},
          .log_sum_exp = log_sum_exp});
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

void KvCache::read(std::int64_t first_token, const View& keys, const View& values) {
  const std::array sides = {keys, values};
  const std::int64_t count = sides[keys.rank == 0 ? kv::kValues : kv::kKeys].shape[1];
  for (const kv::Side side : kv::kSides) {
    if (sides[side].rank == 0 && sides[1 - side].rank > 0) continue;
    const Subject name = {side == kv::kKeys ? "keys" : "values"};
    check_writable(sides[side], name);
    check_sides(sides[side], Extents{options().kv_heads, count, layer_->format.dims[side]}, name);
  }
  if (keys.rank > 0 && values.rank > 0 && overlaps(keys, values))
    fail("values: they share memory with the keys");
  check_tokens(first_token, count, tokens());
  check_held(*layer_, {first_token, first_token + count}, "read");
  if (count > 0) kv::read(*layer_, {first_token, first_token + count}, sides);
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
