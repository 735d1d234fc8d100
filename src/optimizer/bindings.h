// The caller's memory: where each parameter's weights, gradient and output are now.
#pragma once

#include "engine/sparse_rows.h"
#include "optimizer/memory_map.h"

namespace spanstep::internal {

/// Keeps the catalog's bindings, and each parameter worked out for a step. Views have been through
/// the parameter's folding.
class Bindings {
 public:
  explicit Bindings(Catalog& catalog) : catalog_(catalog) {}

  /// For the catalog's last parameter. Throws, with nothing changed, if its memory is taken.
  void add(bool gradient_is_writable);
  /// After its rule or its state has changed.
  void rebuild(std::size_t param);

  void follow(std::size_t param, std::function<Location()> locate);
  void set_grad(std::size_t param, const ConstView& gradient, bool writable);
  void set_grad_rows(std::size_t param, std::span<const std::int64_t> rows, const Gradient& values);
  void set_weights(std::size_t param, const View& weights);
  void unbind_weights(std::size_t param);
  void set_output(std::size_t param, const View& output);

  /// Rebinds those of the parameters that are followed.
  void relocate(std::span<const BoundParam> params);
  /// Also adds up sparse gradients and, if they are to move, throws for weights that are not bound.
  void ready(std::span<BoundParam> params, bool to_move);
  /// Throws unless every gradient can be written.
  void ready_for_zeros();

  [[nodiscard]] std::span<BoundParam> bound() { return bound_; }
  [[nodiscard]] MemoryMap& memory() { return memory_; }

 private:
  struct Entry {
    bool gradient_is_writable = false;
    std::function<Location()> locate = {};
    SparseRows sparse = {};
  };

  void rebind(std::size_t param, const Binding& binding);
  void move_weights(std::size_t param, const View& weights);

  Catalog& catalog_;
  std::vector<Entry> entries_;
  std::vector<BoundParam> bound_;
  MemoryMap memory_{catalog_};
  bool all_plain_ = true;  ///< No parameter has been followed, sparse or without weights.
};

}  // namespace spanstep::internal
