// The parameters of the demo's transformer. A matrix is [fan-out, fan-in].
#pragma once

#include <Eigen/Core>
#include <cmath>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

namespace demo {

inline constexpr std::int64_t kVocabulary = 256;

struct Shape {
  std::int64_t layers = 2;
  std::int64_t width = 128;
  std::int64_t heads = 4;
  std::int64_t context = 64;

  [[nodiscard]] std::int64_t head_width() const { return width / heads; }
};

template <class Real>
using Matrix = Eigen::Matrix<Real, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

enum class Kind { embedding, gain, hidden, head };

template <class Real>
struct Tensor {
  std::string name;
  Kind kind;
  Matrix<Real> values;  ///< A gain is one row.
};

/// Weights, or their gradients.
template <class Real>
class Weights {
 public:
  enum Global { kTokens, kPositions, kFinalGain, kHead, kGlobals };
  enum OfLayer { kAttentionGain, kQkv, kProjection, kMlpGain, kUp, kDown, kPerLayer };

  /// All zero.
  explicit Weights(const Shape& shape) {
    const std::int64_t width = shape.width;
    add("tokens", Kind::embedding, kVocabulary, width);
    add("positions", Kind::embedding, shape.context, width);
    add("final.gain", Kind::gain, 1, width);
    add("head", Kind::head, kVocabulary, width);
    for (std::int64_t layer = 0; layer < shape.layers; ++layer) {
      const std::string prefix = "layer" + std::to_string(layer) + ".";
      add(prefix + "attention.gain", Kind::gain, 1, width);
      add(prefix + "qkv", Kind::hidden, 3 * width, width);
      add(prefix + "projection", Kind::hidden, width, width);
      add(prefix + "mlp.gain", Kind::gain, 1, width);
      add(prefix + "up", Kind::hidden, 4 * width, width);
      add(prefix + "down", Kind::hidden, width, 4 * width);
    }
  }

  void randomize(std::uint64_t seed) {
    std::mt19937_64 random(seed);
    for (auto& [name, kind, values] : tensors) {
      const double spread = kind == Kind::embedding ? 0.1 : 0.5 / std::sqrt(values.cols());
      std::normal_distribution<double> normal(0, spread);
      for (Real& value : values.reshaped()) {
        value = kind == Kind::gain ? 1 : static_cast<Real>(normal(random));
      }
    }
  }

  [[nodiscard]] std::int64_t size() const {
    std::int64_t count = 0;
    for (const Tensor<Real>& tensor : tensors) count += tensor.values.size();
    return count;
  }

  Matrix<Real>& operator()(Global which) { return tensors[which].values; }
  const Matrix<Real>& operator()(Global which) const { return tensors[which].values; }
  Matrix<Real>& operator()(std::int64_t layer, OfLayer which) {
    return tensors[at(layer, which)].values;
  }
  const Matrix<Real>& operator()(std::int64_t layer, OfLayer which) const {
    return tensors[at(layer, which)].values;
  }

  std::vector<Tensor<Real>> tensors;

 private:
  static std::size_t at(std::int64_t layer, OfLayer which) {
    return kGlobals + layer * kPerLayer + which;
  }

  void add(std::string name, Kind kind, std::int64_t rows, std::int64_t columns) {
    tensors.push_back({std::move(name), kind, Matrix<Real>::Zero(rows, columns)});
  }
};

}  // namespace demo
