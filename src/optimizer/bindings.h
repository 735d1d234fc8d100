// The caller's memory: where each parameter's weights, gradient and output are now.
#pragma once

#include "engine/sparse_rows.h"
#include "exec/operand.h"
#include "optimizer/memory_map.h"

namespace spanstep::internal {

/// Keeps the catalog's bindings, and each parameter worked out for a step.
class Bindings {
 public:
  enum class Use { weights, gradient, output };

  explicit Bindings(Catalog& catalog) : catalog_(catalog) {}

  /// For the catalog's last parameter. Throws, with nothing changed, if its memory is taken.
  void add(const Operand& weights, bool gradient_is_writable);
  /// After its rule or its state has changed.
  void rebuild(std::size_t param);

  /// Binds a view or an array. `writable` is for a gradient.
  template <class Given>
  void bind(std::size_t param, Use use, const Given& given, bool writable = false) {
    static constexpr std::array kRoles = {"weights", "gradient", "output"};
    const Parameter& own = catalog_.params[param];
    const auto access = use == Use::gradient ? Operand::Access::read : Operand::Access::write;
    take(param, use,
         operand(param, use)
             .moved_to(given, own.folding, access, {kRoles.at(static_cast<int>(use)), own.name}));
    if (use == Use::gradient) entries_[param].gradient_is_writable = writable;
  }
  void bind_rows(std::size_t param, std::span<const std::int64_t> rows, const Gradient& values);
  void unbind_weights(std::size_t param);
  void follow(std::size_t param, std::function<Location()> locate);

  /// Before the weights are used: rebinds those that are followed, and reads those that are copied.
  void refresh(std::span<const BoundParam> params);
  /// Also reads or adds up their gradients and, if they are to move, throws for any that cannot.
  void ready(std::span<BoundParam> params, bool to_move);
  /// Throws unless every gradient can be written.
  void ready_for_zeros();
  /// After an operand was written: gives the caller its values, if it is a copy.
  void write_back(std::size_t param, Use use);

  [[nodiscard]] Operand& operand(std::size_t param, Use use) {
    return entries_[param].operands.at(static_cast<int>(use));
  }
  [[nodiscard]] std::span<BoundParam> bound() { return bound_; }
  [[nodiscard]] MemoryMap& memory() { return memory_; }

 private:
  struct Entry {
    std::array<Operand, 3> operands;  ///< By `Use`.
    bool gradient_is_writable = false;
    std::function<Location()> locate = {};
    SparseRows sparse = {};
  };

  void take(std::size_t param, Use use, const Operand& next);
  /// `binding` has the operand's view in its place, and has been checked.
  void commit(std::size_t param, Use use, const Operand& next, const Binding& binding);

  Catalog& catalog_;
  std::vector<Entry> entries_;
  std::vector<BoundParam> bound_;
  MemoryMap memory_{catalog_};
  /// No parameter has been followed, sparse, copied or without weights, or has had an output.
  bool all_plain_ = true;
};

}  // namespace spanstep::internal
