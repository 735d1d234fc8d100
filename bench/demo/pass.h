// The forward and backward pass of a byte-level transformer: RMS norm before each block, causal
// attention, a ReLU MLP, and learned positions. A row of an activation is one token.
#pragma once

#include <functional>
#include <span>
#include <string_view>

#include "demo/weights.h"

namespace demo {

/// Sees one layer's [tokens, 3 * width] queries, keys and values of one window, and may replace the
/// [tokens, width] outputs of their attention.
template <class Real>
using QkvHook = std::function<void(const Real* qkv, Real* attended)>;

template <class Real>
class Pass {
 public:
  using M = Matrix<Real>;
  using W = Weights<Real>;

  explicit Pass(const Shape& shape) : shape_(shape), layers_(shape.layers) {}

  /// The summed loss, in nats, of predicting each byte of the windows but the first.
  double forward(const W& w, std::span<const std::string_view> windows,
                 const QkvHook<Real>& hook = {}) {
    windows_ = windows;
    x_.resize(std::ssize(windows) * shape_.context, shape_.width);
    for (Eigen::Index row = 0; row < x_.rows(); ++row) {
      x_.row(row) = w(W::kTokens).row(byte_at(row, 0)) + w(W::kPositions).row(row % shape_.context);
    }
    for (std::int64_t l = 0; l < shape_.layers; ++l) {
      Layer& layer = layers_[l];
      layer.attention_norm.forward(x_, w(l, W::kAttentionGain));
      layer.qkv.noalias() = layer.attention_norm.out * w(l, W::kQkv).transpose();
      attend(layer);
      for (Eigen::Index row = 0; hook && row < x_.rows(); row += shape_.context)
        hook(&layer.qkv(row, 0), &layer.mixed(row, 0));
      x_.noalias() += layer.mixed * w(l, W::kProjection).transpose();
      layer.mlp_norm.forward(x_, w(l, W::kMlpGain));
      layer.hidden.noalias() = layer.mlp_norm.out * w(l, W::kUp).transpose();
      layer.hidden = layer.hidden.cwiseMax(0);
      x_.noalias() += layer.hidden * w(l, W::kDown).transpose();
    }
    final_norm_.forward(x_, w(W::kFinalGain));
    odds_.noalias() = final_norm_.out * w(W::kHead).transpose();
    double loss = 0;
    for (Eigen::Index row = 0; row < odds_.rows(); ++row) {
      const Real right = odds_(row, byte_at(row, 1));
      loss += softmax(odds_.row(row)) - right;
    }
    return loss;
  }

  /// Sets `g` to the gradient of `scale` times the loss of the last `forward`.
  void backward(const W& w, Real scale, W& g) {
    for (Eigen::Index row = 0; row < odds_.rows(); ++row) odds_(row, byte_at(row, 1)) -= 1;
    odds_ *= scale;
    dx_.setZero(x_.rows(), x_.cols());
    linear_backward(final_norm_.out, w(W::kHead), odds_, g(W::kHead), narrow_);
    final_norm_.backward(narrow_, w(W::kFinalGain), g(W::kFinalGain), dx_);
    for (std::int64_t l = shape_.layers - 1; l >= 0; --l) {
      const Layer& layer = layers_[l];
      linear_backward(layer.hidden, w(l, W::kDown), dx_, g(l, W::kDown), dhidden_);
      dhidden_.array() *= (layer.hidden.array() > 0).template cast<Real>();
      linear_backward(layer.mlp_norm.out, w(l, W::kUp), dhidden_, g(l, W::kUp), narrow_);
      layer.mlp_norm.backward(narrow_, w(l, W::kMlpGain), g(l, W::kMlpGain), dx_);
      linear_backward(layer.mixed, w(l, W::kProjection), dx_, g(l, W::kProjection), narrow_);
      attend_backward(layer, narrow_);
      linear_backward(layer.attention_norm.out, w(l, W::kQkv), dqkv_, g(l, W::kQkv), narrow_);
      layer.attention_norm.backward(narrow_, w(l, W::kAttentionGain), g(l, W::kAttentionGain), dx_);
    }
    g(W::kTokens).setZero();
    g(W::kPositions).setZero();
    for (Eigen::Index row = 0; row < dx_.rows(); ++row) {
      g(W::kTokens).row(byte_at(row, 0)) += dx_.row(row);
      g(W::kPositions).row(row % shape_.context) += dx_.row(row);
    }
  }

 private:
  struct Norm {
    void forward(const M& x, const M& gain) {
      inverse_rms.resize(x.rows());
      unit.resizeLike(x);
      out.resizeLike(x);
      for (Eigen::Index row = 0; row < x.rows(); ++row) {
        inverse_rms[row] = 1 / std::sqrt(x.row(row).squaredNorm() / x.cols() + Real(1e-6));
        unit.row(row) = x.row(row) * inverse_rms[row];
        out.row(row) = unit.row(row).cwiseProduct(gain.row(0));
      }
    }

    /// Adds to `dx`, which already holds the residual path's gradient.
    void backward(const M& dout, const M& gain, M& dgain, M& dx) const {
      dgain.setZero();
      for (Eigen::Index row = 0; row < dx.rows(); ++row) {
        dgain.row(0) += dout.row(row).cwiseProduct(unit.row(row));
        const Real along = dout.row(row).dot(out.row(row)) / dx.cols();
        dx.row(row) +=
            (dout.row(row).cwiseProduct(gain.row(0)) - along * unit.row(row)) * inverse_rms[row];
      }
    }

    std::vector<Real> inverse_rms;
    M unit;
    M out;
  };

  struct Layer {
    Norm attention_norm;
    M qkv;
    M attention;  ///< [tokens, heads * context]
    M mixed;
    Norm mlp_norm;
    M hidden;
  };

  enum Part { kQueries, kKeys, kValues };

  [[nodiscard]] Eigen::Index byte_at(Eigen::Index row, int ahead) const {
    return static_cast<unsigned char>(windows_[row / shape_.context][row % shape_.context + ahead]);
  }

  /// In place; returns the log of the sum of exponentials.
  template <class Row>
  static Real softmax(Row row) {
    const Real top = row.maxCoeff();
    row = (row.array() - top)
              .max(Real(-60))
              .exp();  // The floor keeps subnormals, which are slow, out.
    const Real sum = row.sum();
    row *= 1 / sum;
    return top + std::log(sum);
  }

  /// For out = in * weight^T.
  static void linear_backward(const M& in, const M& weight, const M& dout, M& dweight, M& din) {
    dweight.noalias() = dout.transpose() * in;
    din.noalias() = dout * weight;
  }

  /// One window's block of one head.
  template <class Source>
  auto head_of(Source& source, Eigen::Index row, std::int64_t head, Part part = kQueries) const {
    return source.block(row, part * shape_.width + head * shape_.head_width(), shape_.context,
                        shape_.head_width());
  }

  [[nodiscard]] Real score_scale() const {
    return 1 / std::sqrt(static_cast<Real>(shape_.head_width()));
  }

  void attend(Layer& layer) const {
    const std::int64_t n = shape_.context;
    layer.attention.resize(x_.rows(), shape_.heads * n);
    layer.mixed.resizeLike(x_);
    for (Eigen::Index row = 0; row < x_.rows(); row += n) {
      for (std::int64_t head = 0; head < shape_.heads; ++head) {
        auto p = layer.attention.block(row, head * n, n, n);
        p.noalias() = score_scale() * head_of(layer.qkv, row, head) *
                      head_of(layer.qkv, row, head, kKeys).transpose();
        for (Eigen::Index t = 0; t < n; ++t) {
          softmax(p.row(t).head(t + 1));
          p.row(t).tail(n - t - 1).setZero();
        }
        head_of(layer.mixed, row, head).noalias() = p * head_of(layer.qkv, row, head, kValues);
      }
    }
  }

  void attend_backward(const Layer& layer, const M& dmixed) {
    const std::int64_t n = shape_.context;
    dqkv_.resizeLike(layer.qkv);
    for (Eigen::Index row = 0; row < x_.rows(); row += n) {
      for (std::int64_t head = 0; head < shape_.heads; ++head) {
        const auto p = layer.attention.block(row, head * n, n, n);
        const auto dout = head_of(dmixed, row, head);
        head_of(dqkv_, row, head, kValues).noalias() = p.transpose() * dout;
        dscores_.noalias() = dout * head_of(layer.qkv, row, head, kValues).transpose();
        for (Eigen::Index t = 0; t < n; ++t) {
          const Real mean = dscores_.row(t).dot(p.row(t));
          dscores_.row(t) = score_scale() * p.row(t).array() * (dscores_.row(t).array() - mean);
        }
        head_of(dqkv_, row, head).noalias() = dscores_ * head_of(layer.qkv, row, head, kKeys);
        head_of(dqkv_, row, head, kKeys).noalias() =
            dscores_.transpose() * head_of(layer.qkv, row, head);
      }
    }
  }

  Shape shape_;
  std::span<const std::string_view> windows_;
  std::vector<Layer> layers_;
  Norm final_norm_;
  M x_;
  M odds_;
  M dx_;
  M narrow_;
  M dhidden_;
  M dqkv_;
  M dscores_;
};

}  // namespace demo
