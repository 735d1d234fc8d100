#include "llama/device/layer.h"

#include <utility>

#include "llama/attention.h"
#include "llama/device/pages.h"
#include "llama/device/settings.h"

namespace spanstep::llama {
namespace {

/// The widest head whose queries `KvCache` observes.
constexpr std::int64_t kWidestHead = 1024;

struct AttentionParameters {
  float scale;
  float alibi_bias;
  float soft_cap;
};

AttentionParameters parameters_of(const ggml_tensor* attention) {
  AttentionParameters parameters;
  std::memcpy(&parameters, attention->op_params, sizeof(parameters));
  return parameters;
}

template <class T>
T* element_at(const ggml_tensor* tensor, std::size_t offset) {
  return reinterpret_cast<T*>(static_cast<std::byte*>(tensor->data) + offset);
}

std::int64_t in_elements(std::size_t bytes, const ggml_tensor* tensor) {
  return static_cast<std::int64_t>(bytes / ggml_element_size(tensor));
}

/// Whether `view` is [dim, cells, heads, streams] of whole rows, from a stream's first cell on.
bool is_heads_of(const ggml_tensor* view, const ggml_tensor* cache) {
  return cache != nullptr && view->view_src == cache && view->ne[0] * view->ne[2] == cache->ne[0] &&
         view->nb[0] == cache->nb[0] && view->nb[1] == cache->nb[1] &&
         view->nb[2] == view->ne[0] * cache->nb[0] && view->nb[3] == cache->nb[2] &&
         view->view_offs % cache->nb[2] == 0;
}

}  // namespace

void Family::say_why_not(const std::string& reason) {
  if (!std::exchange(has_said_why_not, true))
    say(GGML_LOG_LEVEL_WARN, "llama.cpp keeps its own KV cache, because " + reason);
}

const char* Layer::fault_of(const ggml_tensor* attention) const {
  const auto [queries, keys, values, mask] =
      std::array{attention->src[0], attention->src[1], attention->src[2], attention->src[3]};
  const AttentionParameters parameters = parameters_of(attention);
  if (parameters.alibi_bias != 0) return "the model uses ALiBi";
  if (root_of(keys) == root_of(values)) return "the model uses latent attention (MLA)";
  // The fifth parameter is how many cells sparse attention picks for a token.
  if (attention->op_params[4] != 0) return "the model uses sparse attention";
  if (keys->ne[0] > kWidestHead) return "the model's heads are wider than 1,024";
  const bool reads_whole_rows = is_heads_of(keys, tensors_[kKeys]) &&
                                is_heads_of(values, tensors_[kValues]) &&
                                keys->ne[2] == values->ne[2] && keys->ne[3] == queries->ne[3];
  const bool has_one_mask = mask != nullptr && mask->type == GGML_TYPE_F16 && mask->ne[2] == 1;
  const bool is_as_before = !is_served() || (options_.head_dim == keys->ne[0] &&
                                             options_.soft_cap == parameters.soft_cap);
  if (reads_whole_rows && has_one_mask && is_as_before && queries->type == GGML_TYPE_F32)
    return nullptr;
  return "the model's attention is of an unknown kind";
}

bool Layer::accept(const ggml_tensor* attention) {
  if (const char* fault = fault_of(attention)) {
    give_back(fault);
    return false;
  }
  if (is_served()) return true;
  // Layers close their pages on different tokens, so that no token waits for all of them.
  options_ = {.kv_heads = attention->src[1]->ne[2],
              .head_dim = attention->src[1]->ne[0],
              .key_bits = family_.bits[kKeys],
              .value_bits = family_.bits[kValues],
              .threads = 1,
              .value_dim = attention->src[2]->ne[0],
              .open_dtype = DType::f16,
              .draft_tokens = 32 + family_.served_layers++ % 32,
              .soft_cap = parameters_of(attention).soft_cap};
  const auto all_cells = static_cast<double>(ggml_nrows(tensors_[kKeys]));
  shelf_.emplace(static_cast<std::int64_t>(family_.kept_contexts * all_cells));
  make_streams();
  return true;
}

void Layer::make_streams() {
  streams_.clear();
  for (std::int64_t s = 0; s < tensors_[kKeys]->ne[2]; ++s) {
    std::array<std::span<std::byte>, 2> bytes;
    Rows rows = {.data = {}, .cells = cells(), .release = {}};
    for (const Side side : kSides) {
      const std::size_t size = tensors_[side]->nb[2];
      bytes[side] = {element_at<std::byte>(tensors_[side], s * size), size};
      rows.data[side] = element_at<Float16>(tensors_[side], s * size);
    }
    rows.release = [bytes] { std::ranges::for_each(bytes, release_pages); };
    rows.release();
    streams_.emplace_back(options_, std::move(rows), family_.scratch, *shelf_);
  }
}

void Layer::clear() {
  new_rows_ = {};
  if (is_served()) make_streams();
}

void Layer::give_back(const std::string& reason) {
  family_.say_why_not(reason);
  if (is_served()) {
    write_new_rows();
    const Marks all(cells(), CellSet::kInside);
    for (Stream& stream : streams_) stream.unpack(CellSet(all));
    streams_.clear();
    shelf_.reset();
    --family_.served_layers;
  }
  for (ggml_tensor* tensor : tensors_) {
    if (tensor != nullptr) tensor->buffer = family_.plain_buffer;
  }
}

void Layer::set_rows(const ggml_tensor* node) {
  const auto [rows, cells] = std::array{node->src[0], node->src[1]};
  NewRows& waiting = new_rows_[side_of(node)];
  if (!waiting.cells.empty()) write_new_rows();
  // They are copied, as ggml may give their memory to the attention's output.
  waiting.numbers.reserve(ggml_nelements(rows));
  for (std::int64_t i = 0; i < rows->ne[1]; ++i) {
    const float* row = element_at<float>(rows, i * rows->nb[1]);
    waiting.numbers.insert(waiting.numbers.end(), row, row + rows->ne[0]);
    waiting.cells.push_back(*element_at<std::int64_t>(cells, i * cells->nb[0]));
  }
}

void Layer::write_new_rows() {
  for (const Side side : kSides) {
    const NewRows rows = std::exchange(new_rows_[side], {});
    const std::size_t width = tensors_[side]->ne[0];
    for (std::size_t i = 0; i < rows.cells.size(); ++i) {
      streams_[rows.cells[i] / cells()].write(side, rows.cells[i] % cells(),
                                              std::span(rows.numbers).subspan(i * width, width));
    }
  }
}

std::vector<std::int64_t> Layer::cells_of_queries(std::int64_t first_stream, std::int64_t streams,
                                                  std::int64_t count) const {
  const std::vector<std::int64_t>& written = new_rows_[kKeys].cells;
  if (written != new_rows_[kValues].cells || std::ssize(written) != streams * count) return {};
  std::vector<std::int64_t> own;
  for (const std::int64_t cell : written) {
    if (cell / cells() != first_stream + std::ssize(own) / count) return {};
    own.push_back(cell % cells());
  }
  return own;
}

void Layer::attend(ggml_tensor* node, int threads) {
  if (!std::exchange(family_.has_said_in_use, true)) {
    // llama-server hides a library's lines below this level.
    say(GGML_LOG_LEVEL_WARN, "the KV cache is in use for " + std::to_string(family_.served_layers) +
                                 " layers, with keys of " + std::to_string(options_.key_bits) +
                                 " bits and values of " + std::to_string(options_.value_bits));
  }
  const auto [queries, mask, sinks] = std::array{node->src[0], node->src[3], node->src[4]};
  const auto first_stream =
      static_cast<std::int64_t>(node->src[1]->view_offs / tensors_[kKeys]->nb[2]);
  const std::int64_t count = queries->ne[1];

  const std::vector<std::int64_t> own_cells = cells_of_queries(first_stream, queries->ne[3], count);
  if (own_cells.empty()) write_new_rows();
  const std::array<NewRows, 2> rows = std::exchange(new_rows_, {});

  for (std::int64_t s = 0; s < queries->ne[3]; ++s) {
    const auto stride = [&](int axis) { return in_elements(node->src[0]->nb[axis], node->src[0]); };
    Batch batch = {.queries = strided(element_at<const float>(queries, s * queries->nb[3]), 3,
                                      {queries->ne[2], count, queries->ne[0]},
                                      {stride(2), stride(1), stride(0)}),
                   .cells = {},
                   .rows = {},
                   .mask = element_at<CellSet::Mark>(mask, s % mask->ne[3] * mask->nb[3]),
                   .mask_width = node->src[1]->ne[1],
                   .mask_stride = in_elements(mask->nb[1], mask),
                   .scale = parameters_of(node).scale,
                   .sinks = sinks == nullptr ? nullptr : element_at<float>(sinks, 0),
                   .out = element_at<float>(node, s * node->nb[3])};
    if (!own_cells.empty()) {
      batch.cells = std::span(own_cells).subspan(s * count, count);
      for (const Side side : kSides)
        batch.rows[side] = &rows[side].numbers[s * count * tensors_[side]->ne[0]];
    }
    llama::attend(streams_[first_stream + s], batch, threads);
  }
}

void Layer::shift_keys(const ggml_tensor* node, const std::function<void(ggml_tensor*)>& on_cpu) {
  write_new_rows();
  for (std::int64_t s = 0; s < std::ssize(streams_); ++s) {
    const std::span shifts(element_at<std::int32_t>(node->src[1], 0) + s * cells(), cells());
    Marks moved;
    for (std::int64_t cell = 0; cell < cells(); ++cell) {
      if (shifts[cell] == 0) continue;
      moved.resize(cell, CellSet::kOutside);
      moved.push_back(CellSet::kInside);
    }
    if (moved.empty()) continue;
    streams_[s].take_from_shelf();
    streams_[s].unpack(CellSet(moved));

    // The node covers every cell of every stream. A copy that is cut to this stream's last moved
    // cell touches less memory.
    ggml_tensor rotation = *node;
    ggml_tensor keys = *node->src[0];
    ggml_tensor positions = *node->src[1];
    rotation.data = keys.data = element_at<std::byte>(node, s * tensors_[kKeys]->nb[2]);
    rotation.ne[2] = keys.ne[2] = positions.ne[0] = std::ssize(moved);
    positions.data = shifts.data();
    rotation.src[0] = &keys;
    rotation.src[1] = &positions;
    on_cpu(&rotation);
    streams_[s].pack();
  }
}

template <class Visit>
void Layer::for_each_stream(Side side, std::size_t offset, std::size_t size, Visit visit) {
  write_new_rows();
  const std::size_t row_bytes = tensors_[side]->nb[1];
  const auto end = static_cast<std::int64_t>((offset + size + row_bytes - 1) / row_bytes);
  for (auto row = static_cast<std::int64_t>(offset / row_bytes); row < end;) {
    const std::int64_t count = std::min(end - row, cells() - row % cells());
    visit(streams_[row / cells()], row % cells(), count);
    row += count;
  }
}

void Layer::read(const ggml_tensor* tensor, std::size_t offset, std::span<std::byte> out) {
  const Side side = side_of(tensor);
  offset += tensor->view_offs;
  // `out` may be unaligned, and may start or end within a row.
  constexpr std::int64_t kBlockRows = 1024;
  std::size_t skipped = offset % tensors_[side]->nb[1];
  std::vector<Float16> block;
  for_each_stream(side, offset, out.size(), [&](Stream& stream, auto first, auto count) {
    for (std::int64_t done = 0; done < count; done += kBlockRows) {
      const std::int64_t rows = std::min(kBlockRows, count - done);
      block.resize(rows * stream.shape().width(side));
      stream.read(side, first + done, rows, block.data());
      const auto bytes = std::as_bytes(std::span(block)).subspan(std::exchange(skipped, 0));
      const std::size_t size = std::min(bytes.size(), out.size());
      std::memcpy(out.data(), bytes.data(), size);
      out = out.subspan(size);
    }
  });
}

void Layer::write(const ggml_tensor* tensor, std::size_t offset, std::span<const std::byte> in) {
  const Side side = side_of(tensor);
  offset += tensor->view_offs;
  const std::size_t row_bytes = tensors_[side]->nb[1];
  const bool cuts_rows = offset % row_bytes != 0 || in.size() % row_bytes != 0;
  for_each_stream(side, offset, in.size(), [&](Stream& stream, auto first, auto count) {
    if (cuts_rows) {
      Marks touched(first + count, CellSet::kInside);
      std::fill_n(touched.begin(), first, CellSet::kOutside);
      stream.unpack(CellSet(touched));
    }
    stream.loosen(first, count);
  });
  std::memcpy(element_at<std::byte>(tensors_[side], offset), in.data(), in.size());
}

bool Layer::copy_stream(const ggml_tensor* from, const ggml_tensor* to) {
  const std::size_t size = root_of(to)->nb[2];
  if (root_of(from) != root_of(to) || ggml_nbytes(to) != size || from->view_offs % size != 0 ||
      to->view_offs % size != 0)
    return false;
  write_new_rows();
  // llama.cpp copies the keys and then the values. Each of the two calls copies both.
  streams_[to->view_offs / size].copy_from(streams_[from->view_offs / size]);
  return true;
}

}  // namespace spanstep::llama
