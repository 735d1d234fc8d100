#pragma once

#include "exec/cpu.h"
#include "linalg/matrix_engine.h"
#include "linalg/newton_schulz.h"

namespace spanstep::internal {

/// A `MatrixEngine` whose products are in 16-bit integers. It packs a square once for all the
/// products that read it, and follows what multiple of the identity each one holds.
template <class Runner>
class IntegerEngine : public MatrixEngine<Runner> {
  using Floats = MatrixEngine<Runner>;

 public:
  static constexpr bool kInIntegers = true;

  IntegerEngine(const Runner& threads, const PieceScratch& scratch)
      : Floats{threads}, kernels_(kernels::integer_kernels(threads.isa())) {
    for (std::size_t i = 0; i < operands_.size(); ++i) {
      operands_[i] = {i < scratch.squares.size() ? scratch.squares[i] : nullptr, scratch.packed[i]};
    }
  }

  void multiply(const kernels::Product& p, std::int64_t rows, std::int64_t columns) {
    // The rows of a square are its columns, and the left operand of a Gram matrix is its right.
    const kernels::Packed& b = packed(p.b, false, columns, p.depth);
    const kernels::Packed& a = p.a.data == p.b.data ? b : packed(p.a, !p.symmetric, rows, p.depth);
    const auto kernel = has_vnni() ? kernels_.multiply_vnni : kernels_.multiply;
    this->for_each_region(rows, columns, divide_up(p.depth, 128),
                          [&](const kernels::Region& region) { kernel(p, a, b, region); });
    overwritten(p.out, p.alpha * a.identity * b.identity +
                           p.beta * operand(p.addend).packed.identity + p.diagonal);
  }

  void scale(const kernels::Scaling& s, std::int64_t rows, std::int64_t columns) {
    Floats::scale(s, rows, columns);
    overwritten(s.out, s.factor * operand(s.in).packed.identity + s.diagonal);
  }

 private:
  struct Operand {
    const float* square = nullptr;
    kernels::Packed packed = {};
    bool is_current = false;
  };

  /// The last one stands for all that is not a square.
  Operand& operand(const kernels::Matrix& matrix) {
    return *std::find_if(operands_.begin(), operands_.end() - 1,
                         [&](const Operand& known) { return known.square == matrix.data; });
  }

  void overwritten(const kernels::Matrix& matrix, float identity) {
    Operand& known = operand(matrix);
    known.packed.identity = known.square != nullptr ? identity : 0;
    known.is_current = false;
  }

  const kernels::Packed& packed(const kernels::Matrix& matrix, bool of_rows, std::int64_t lines,
                                std::int64_t depth) {
    constexpr std::int64_t kTaskLines = 128;
    Operand& known = operand(matrix);
    kernels::Packed& out = known.packed;
    if (known.is_current) return out;
    known.is_current = known.square != nullptr;
    out.lines = padded(lines);
    out.depth = depth;
    const std::int64_t across = divide_up(lines, kTaskLines);
    this->runner.run(
        across * divide_up(depth, kernels::kRun), lines * depth, [&](std::int64_t task) {
          const std::int64_t start = task / across * kernels::kRun;
          const std::int64_t line = task % across * kTaskLines;
          kernels_.pack(
              matrix, of_rows, out,
              {start, start + kernels::kRun, line, std::min(out.lines, line + kTaskLines)});
        });
    return out;
  }

  const kernels::IntegerKernels& kernels_;
  std::array<Operand, std::tuple_size_v<decltype(PieceScratch::packed)>> operands_;
};

}  // namespace spanstep::internal
