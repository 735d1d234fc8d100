// One layer's two cache tensors, and ggml's operations on them in the terms of streams.
#pragma once

#include <deque>
#include <string>

#include "ggml-backend.h"
#include "llama/stream.h"

namespace spanstep::llama {

/// What the layers of one buffer have in common.
struct Family {
  ggml_backend_buffer_t plain_buffer = nullptr;  ///< The same memory, as the CPU may use it.
  std::array<int, 2> bits = {};
  double kept_contexts = 0;  ///< How many times its cells a layer's `Shelf` may hold.
  KvCache scratch{{.kv_heads = 1, .head_dim = 1}};
  int served_layers = 0;
  bool has_said_in_use = false;
  bool has_said_why_not = false;

  /// Tells the user, once, that llama.cpp keeps layers.
  void say_why_not(const std::string& reason);
};

/// The tensor that a view is of, or the tensor itself.
inline const ggml_tensor* root_of(const ggml_tensor* tensor) {
  return tensor->view_src != nullptr ? tensor->view_src : tensor;
}

class Layer {
 public:
  explicit Layer(Family& family) : family_(family) {}

  void add_tensor(Side side, ggml_tensor* tensor) { tensors_[side] = tensor; }
  /// Whether it has learnt the shape of its heads, which only flash attention shows.
  [[nodiscard]] bool is_served() const { return !streams_.empty(); }
  /// Learns that shape. If it cannot compute this flash attention, it gives the layer back.
  bool accept(const ggml_tensor* attention);
  /// Decodes all cells into the tensors, and leaves those to ggml's CPU backend for good.
  void give_back(const std::string& reason);

  /// These need a layer that is served.
  void set_rows(const ggml_tensor* node);
  void attend(ggml_tensor* node, int threads);
  /// `on_cpu` computes a node by ggml's CPU backend.
  void shift_keys(const ggml_tensor* node, const std::function<void(ggml_tensor*)>& on_cpu);
  void read(const ggml_tensor* tensor, std::size_t offset, std::span<std::byte> out);
  void write(const ggml_tensor* tensor, std::size_t offset, std::span<const std::byte> in);
  /// Returns false unless both are whole streams of this layer.
  bool copy_stream(const ggml_tensor* from, const ggml_tensor* to);

  void clear();

 private:
  /// The rows of a SET_ROWS, which wait for the queries that come with them.
  struct NewRows {
    std::vector<std::int64_t> cells;  ///< Counted through all streams.
    std::vector<float> numbers;
  };

  [[nodiscard]] std::int64_t cells() const { return tensors_[kKeys]->ne[1]; }
  [[nodiscard]] Side side_of(const ggml_tensor* tensor) const {
    return root_of(tensor) == tensors_[kKeys] ? kKeys : kValues;
  }
  /// Null if it can compute this flash attention.
  [[nodiscard]] const char* fault_of(const ggml_tensor* attention) const;
  void make_streams();
  /// The new rows' cells within their streams, if each of `count` queries in each stream has one.
  [[nodiscard]] std::vector<std::int64_t> cells_of_queries(std::int64_t first_stream,
                                                           std::int64_t streams,
                                                           std::int64_t count) const;
  /// Stores new rows whose queries did not come.
  void write_new_rows();
  /// Calls `visit(stream, first_cell, count)` for the rows that hold any of a side's bytes.
  template <class Visit>
  void for_each_stream(Side side, std::size_t offset, std::size_t size, Visit visit);

  Family& family_;
  std::array<ggml_tensor*, 2> tensors_ = {};
  KvOptions options_;
  std::optional<Shelf> shelf_;  ///< It outlasts `clear`, which llama.cpp calls before a restore.
  std::deque<Stream> streams_;
  std::array<NewRows, 2> new_rows_;
};

}  // namespace spanstep::llama
