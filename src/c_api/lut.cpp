#include "spanstep/lut.h"

#include "base/json_options.h"
#include "c_api/boundary.h"
#include "exec/views.h"
#include "lut/options.h"

using namespace spanstep;
using namespace spanstep::internal;
using namespace spanstep::internal::c_api;

struct spanstep_lut {
  Lut lut;
  std::unique_ptr<HostExecutor> executor = {};
};

struct spanstep_page {
  PackedPage page;
};

namespace {

template <class T>
std::span<T> span_of(T* data, std::int64_t count, std::string_view name) {
  if (count > 0) required(data, name);
  return {data, static_cast<std::size_t>(count)};
}

/// Calls `body(view, layout)`.
template <class Body>
spanstep_status with_values(const spanstep_lut* lut, const spanstep_view* values, Body body) {
  return guarded([&] {
    const View view = view_of(values, "values");
    body(view, required(lut, "lut").lut.layout(view));
  });
}

void decode_range(Lut& lut, const uint8_t* codes, const float* codebooks,
                  std::optional<std::int64_t> page_tokens, std::int64_t first, const View& out) {
  View pages = out;
  if (page_tokens && out.rank > 1) pages.shape[out.rank - 2] = *page_tokens;
  const LutLayout layout = lut.layout(pages);
  lut.dequantize_range(span_of(codes, layout.code_count(), "codes"),
                       span_of(codebooks, layout.level_count(), "codebooks"), layout.tokens, first,
                       out);
}

}  // namespace

spanstep_status spanstep_lut_create(const char* options, spanstep_lut** out) {
  return guarded([&] {
    required(out, "out") = nullptr;
    LutOptions parsed;
    JsonOptions("lut", options).read("lut", fields_of(parsed));
    *out = new spanstep_lut{Lut(parsed)};
  });
}

void spanstep_lut_destroy(spanstep_lut* lut) { delete lut; }

spanstep_status spanstep_lut_set_executor(spanstep_lut* lut, const spanstep_executor* executor) {
  return guarded([&] {
    LutOptions options = required(lut, "lut").lut.options();
    auto adapter = std::make_unique<HostExecutor>(executor);
    options.executor = adapter->or_null();
    *lut = {Lut(options), std::move(adapter)};
  });
}

spanstep_status spanstep_lut_sizes(const spanstep_lut* lut, const spanstep_view* values,
                                   int64_t* codes, int64_t* codebooks) {
  return with_values(lut, values, [&](const View& /*view*/, const LutLayout& layout) {
    required(codebooks, "codebooks");
    required(codes, "codes") = layout.code_count();
    *codebooks = layout.level_count();
  });
}

spanstep_status spanstep_lut_quantize(spanstep_lut* lut, const spanstep_view* values,
                                      uint8_t* codes, float* codebooks) {
  return with_values(lut, values, [&](const View& view, const LutLayout& layout) {
    lut->lut.quantize(view, span_of(codes, layout.code_count(), "codes"),
                      span_of(codebooks, layout.level_count(), "codebooks"));
  });
}

spanstep_status spanstep_lut_dequantize(spanstep_lut* lut, const uint8_t* codes,
                                        const float* codebooks, const spanstep_view* out) {
  return guarded([&] {
    decode_range(required(lut, "lut").lut, codes, codebooks, {}, 0, view_of(out, "out"));
  });
}

spanstep_status spanstep_lut_dequantize_range(spanstep_lut* lut, const uint8_t* codes,
                                              const float* codebooks, int64_t page_tokens,
                                              int64_t first_token, const spanstep_view* out) {
  return guarded([&] {
    decode_range(required(lut, "lut").lut, codes, codebooks, page_tokens, first_token,
                 view_of(out, "out"));
  });
}

spanstep_status spanstep_lut_decode_group(spanstep_lut* lut, const uint8_t* codes,
                                          const float* codebooks, int64_t codebook_count,
                                          const spanstep_view* out) {
  return guarded([&] {
    const View view = view_of(out, "out");
    check("lut", {{"codebook_count", &codebook_count, between(0, kMaxElements)}});
    const std::int64_t levels = codebook_count << required(lut, "lut").lut.options().bits;
    lut->lut.decode_group(span_of(codes, view.size(), "codes"),
                          span_of(codebooks, levels, "codebooks"), view);
  });
}

spanstep_status spanstep_lut_fit(spanstep_lut* lut, const spanstep_view* values, float* codebooks) {
  return with_values(lut, values, [&](const View& view, const LutLayout& layout) {
    lut->lut.fit(view, span_of(codebooks, layout.level_count(), "codebooks"));
  });
}

spanstep_status spanstep_lut_encode(spanstep_lut* lut, const spanstep_view* values,
                                    const float* codebooks, uint8_t* codes) {
  return with_values(lut, values, [&](const View& view, const LutLayout& layout) {
    lut->lut.encode(view, span_of(codebooks, layout.level_count(), "codebooks"),
                    span_of(codes, layout.code_count(), "codes"));
  });
}

spanstep_status spanstep_lut_measure(spanstep_lut* lut, const spanstep_view* values,
                                     const uint8_t* codes, const float* codebooks,
                                     spanstep_lut_report* report) {
  return with_values(lut, values, [&](const View& view, const LutLayout& layout) {
    const LutReport found = lut->lut.measure(view, span_of(codes, layout.code_count(), "codes"),
                                             span_of(codebooks, layout.level_count(), "codebooks"));
    required(report, "report") = {found.mean_squared_error, found.largest_error,
                                  found.bits_per_value};
  });
}

spanstep_status spanstep_lut_pack(spanstep_lut* lut, const spanstep_view* values,
                                  spanstep_page** out) {
  return guarded([&] {
    required(out, "out") = nullptr;
    *out = new spanstep_page{required(lut, "lut").lut.pack(view_of(values, "values"))};
  });
}

spanstep_status spanstep_lut_unpack(spanstep_lut* lut, const spanstep_page* page,
                                    int64_t first_token, const spanstep_view* out) {
  return guarded([&] {
    required(lut, "lut").lut.unpack(required(page, "page").page, first_token, view_of(out, "out"));
  });
}

spanstep_status spanstep_lut_scores(spanstep_lut* lut, const spanstep_page* keys,
                                    const spanstep_view* queries, const spanstep_view* out) {
  return guarded([&] {
    required(lut, "lut")
        .lut.scores(required(keys, "keys").page, view_of(queries, "queries"), view_of(out, "out"));
  });
}

spanstep_status spanstep_lut_mix(spanstep_lut* lut, const spanstep_page* values,
                                 const spanstep_view* weights, const spanstep_view* out) {
  return guarded([&] {
    required(lut, "lut")
        .lut.mix(required(values, "values").page, view_of(weights, "weights"), view_of(out, "out"));
  });
}

spanstep_status spanstep_page_create(const void* stored, int64_t bytes, spanstep_page** out) {
  return guarded([&] {
    required(out, "out") = nullptr;
    *out = new spanstep_page{PackedPage(bytes_of(const_cast<void*>(stored), bytes, "stored"))};
  });
}

void spanstep_page_destroy(spanstep_page* page) { delete page; }

spanstep_status spanstep_page_describe(const spanstep_page* page, spanstep_page_info* info) {
  return guarded([&] {
    const PackedPage& p = required(page, "page").page;
    required(info, "info") = {p.bytes().data(), std::ssize(p.bytes()), p.tokens(), p.dim()};
  });
}
