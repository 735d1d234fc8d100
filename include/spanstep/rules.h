// The update rules. docs/optimizers.md has the formulas and the credits.
// Each yields a direction u and applies w <- (1 - lr * weight_decay) * w - lr * u.
//
// All have `maximize`, which turns the gradient round, and `average_decay`, which keeps a moving
// average of the weights for `Optimizer::average`.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <utility>
#include <variant>
#include <vector>

#include "spanstep/custom_rule.h"
#include "spanstep/version.h"

namespace spanstep {

/// Whether `eps` is added to the bias-corrected root of the second moment (PyTorch) or to the raw
/// root (TensorFlow).
enum class EpsMode { corrected, raw };

enum class DecayMode {
  lr,         ///< Decoupled: weights shrink by lr * weight_decay.
  step_size,  ///< Decoupled, with the bias-corrected step size in place of lr.
  coupled,    ///< L2: weight_decay * w joins the gradient, as in torch.optim.Adam.
};

enum class Arithmetic {
  f32,
  /// Rounds wherever the PyTorch original does. It is there to reproduce that program, and is
  /// neither faster nor more accurate.
  bf16,
  /// For Muon's direct method: its two large products in 16-bit integers. The iteration, and a
  /// matrix with a side below 96, compute in float32 all the same.
  i16,
  /// For Muon: `i16` where the instruction set and the shape make that faster, and else `f32`.
  automatic,
};

/// Adam with decoupled weight decay (Loshchilov and Hutter). For any shape.
struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  EpsMode eps_mode = EpsMode::corrected;
  DecayMode decay_mode = DecayMode::lr;
  bool bias_correction = true;
  bool amsgrad = false;   ///< Divides by the largest second moment so far (Reddi et al.).
  bool nesterov = false;  ///< The first moment looks one step ahead (Dozat, in optax's form).
  bool maximize = false;
  std::optional<double> average_decay = {};
};

/// What Muon's orthogonal R x C update is multiplied by.
enum class MuonScale {
  original,   ///< sqrt(max(1, R / C))
  match_rms,  ///< 0.2 sqrt(max(R, C)), so that AdamW's learning rate carries over (Moonshot AI).
  spectral,   ///< sqrt(R / C)
};

/// (a, b, c) of one Newton-Schulz step X <- a X + (b A + c A^2) X, with A = X X^T.
using NsStep = std::array<double, 3>;

/// `polar_express` (Amsel et al.) gets nearer to orthogonal in the same steps. `cubic5` (arXiv
/// 2606.00371) has cheaper steps, and lifts the smallest singular values less. `automatic` is
/// `jordan` under the iteration.
enum class NsPreset { jordan, polar_express, cubic5, automatic };

/// What X is divided by before the first step.
enum class NsNormalization {
  frobenius,  ///< |X|
  schatten4,  ///< sqrt(|X X^T|): nearer to the largest singular value, which saves about a step.
  automatic,  ///< `frobenius` under the iteration.
};

/// A preset, or a list whose last step repeats.
// Not a std::variant: in libstdc++ 12, a copy of that one is undefined if memory runs out.
struct NsCoefficients {
  NsCoefficients(NsPreset named = NsPreset::automatic) : preset(named) {}
  NsCoefficients(std::vector<NsStep> steps) : list(std::move(steps)) {}

  friend bool operator==(const NsCoefficients& a, const NsCoefficients& b) {
    return a.list == b.list && (a.list || a.preset == b.preset);
  }

  NsPreset preset = NsPreset::automatic;
  std::optional<std::vector<NsStep>> list = {};  ///< If given, it is used in place of the preset.
};

/// How Muon orthogonalizes. The state is the same, so a run can change between them.
enum class MuonMethod {
  newton_schulz,  ///< The iteration that Muon's authors use.
  /// One rational function, by Cholesky inverses: it trains as well, with a third of the
  /// arithmetic.
  direct,
  /// `direct`, unless an option of the iteration is given: `ns_steps`, `coefficients`,
  /// `normalization` or bf16.
  automatic,
};

/// Nesterov momentum, orthogonalized (Jordan et al.). For hidden matrices. Half of AdamW's state,
/// and by far the most arithmetic per step.
struct Muon {
  double lr = 0.01;
  double momentum = 0.95;
  double weight_decay = 0.1;
  std::optional<std::int64_t> ns_steps = {};  ///< Of the iteration, which takes 5 if it is empty.
  /// Cuts the rows into this many equal matrices, such as attention heads or fused Q, K and V.
  std::int64_t head_splits = 1;
  Arithmetic arithmetic = Arithmetic::automatic;
  bool nesterov = true;
  MuonScale scale = MuonScale::original;
  NsCoefficients coefficients = NsPreset::automatic;
  /// NorMuon: evens out the rows by a running mean of their squares, at one more float a row.
  std::optional<double> row_norm_beta = {};
  /// Decays only the weights that the update also moves toward zero.
  bool cautious_decay = false;
  NsNormalization normalization = NsNormalization::automatic;
  bool maximize = false;
  std::optional<double> average_decay = {};
  MuonMethod method = MuonMethod::automatic;
  /// For `direct`: 1 or 2. One saves an inverse, and lifts the smallest singular values less.
  std::int64_t poles = 2;
};

/// Momentum, partly orthogonalized tile by tile, at a cost per weight that does not grow with the
/// matrix. Choose a `tile_size` that divides both sides: thin edge tiles get uneven updates.
struct TiledMuon {
  double lr = 1e-3;
  double momentum = 0.9;
  double eps = 1e-8;
  double weight_decay = 0;
  std::int64_t tile_size = 32;
  std::int64_t ns_steps = 5;
  bool maximize = false;
  std::optional<double> average_decay = {};
};

/// Nesterov momentum with each row scaled to unit length. Not for embeddings:
/// a row goes on taking full steps long after its last gradient.
struct Rmnp {
  double lr = 0.005;
  double beta = 0.95;      ///< Of the stored average.
  double momentum = 0.95;  ///< Of the Nesterov blend of that average with the gradient.
  double weight_decay = 0;
  bool maximize = false;
  std::optional<double> average_decay = {};
};

/// AdamW, with each row turned toward its first moment where its second moments are even.
struct RowBlendAdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  double row_blend = 0.1;  ///< 0 is AdamW.
  std::int64_t row_blend_warmup_steps = 600;
  bool maximize = false;
  std::optional<double> average_decay = {};
};

/// Adam on the sum of the moments that came with the largest recent gradients. For any shape.
/// Steps reach about 20 times `lr`, and go on after gradients vanish.
struct AdamCM {
  double lr = 1e-6;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  std::int64_t buffer_capacity = 10;  ///< Each entry costs 4 bytes a weight.
  double decay_lambda = 0.8;          ///< Multiplies the entries' priorities at every step.
  Arithmetic arithmetic = Arithmetic::f32;
  bool maximize = false;
  std::optional<double> average_decay = {};
};

/// Adam with the mean of a buffer of past momenta added to its own (Malviya et al.): the published
/// optimizer that `AdamCM` is a variant of. For any shape.
struct CriticalMomenta {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  std::int64_t buffer_capacity = 5;  ///< Each entry costs as much as one moment.
  double decay_lambda = 0.7;
  bool maximize = false;
  std::optional<double> average_decay = {};
};

/// Stochastic gradient descent, with Polyak's or Nesterov's momentum. For any shape.
struct Sgd {
  double lr = 1e-3;
  double momentum = 0;  ///< With 0 there is no state.
  double dampening = 0;
  double weight_decay = 0;  ///< L2: it joins the gradient.
  bool nesterov = false;
  bool maximize = false;
  std::optional<double> average_decay = {};
};

/// Adam's second moment as a product of a row's and a column's, with no first moment (Shazeer and
/// Stern, in PyTorch's form). The least state of the adaptive rules. Steps are relative to the
/// weights' RMS. A flat parameter keeps a whole second moment.
struct Adafactor {
  double lr = 1e-2;                 ///< The relative step is the lesser of this and 1 / sqrt(t).
  double beta2_decay = -0.8;        ///< The moments' beta is 1 - t to this power.
  std::optional<double> eps1 = {};  ///< The least root of a moment; by default the type's epsilon.
  double eps2 = 1e-3;               ///< The least RMS that a step is relative to.
  double d = 1;                     ///< The direction's RMS is clipped to this.
  double weight_decay = 0;
  bool maximize = false;
  std::optional<double> average_decay = {};
};

/// Divides the gradient by its running root mean square (Tieleman and Hinton). For any shape.
struct RmsProp {
  double lr = 1e-2;
  double alpha = 0.99;  ///< Of the running mean.
  double eps = 1e-8;
  double weight_decay = 0;  ///< L2: it joins the gradient.
  double momentum = 0;
  bool centered = false;  ///< Divides by the standard deviation instead (Graves).
  bool maximize = false;
  std::optional<double> average_decay = {};
  bool eps_in_sqrt = false;  ///< Adds `eps` under the root, as TensorFlow and optax do.
};

/// Divides the gradient by the root of the sum of all its squares (Duchi et al.). For any shape.
struct Adagrad {
  double lr = 1e-2;
  double lr_decay = 0;      ///< The rate is divided by 1 + (t - 1) lr_decay.
  double weight_decay = 0;  ///< L2: it joins the gradient.
  double initial_accumulator_value = 0;
  double eps = 1e-10;
  bool maximize = false;
  std::optional<double> average_decay = {};
};

/// The sign of a momentum (Chen et al.). For any shape, with half of AdamW's state.
struct Lion {
  double lr = 1e-4;
  double beta1 = 0.9;   ///< Of the blend whose sign is taken.
  double beta2 = 0.99;  ///< Of the stored momentum.
  double weight_decay = 0;
  bool maximize = false;
  std::optional<double> average_decay = {};
};

/// AdamW with a second, slow momentum (Pagliardini, Ablin and Grangier). For any shape.
struct AdEMAMix {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  double beta3 = 0.9999;          ///< Of the slow momentum.
  double alpha = 2;               ///< Its weight.
  std::int64_t warmup_steps = 0;  ///< Of `beta3` and `alpha`, not of the rate.
  bool maximize = false;
  std::optional<double> average_decay = {};
};

/// Averages its iterates in place of a schedule (Defazio et al.). For any shape. Gradients are
/// taken at the host's weights; evaluate and publish those of `Optimizer::average`.
struct ScheduleFreeAdamW {
  double lr = 0.0025;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  std::int64_t warmup_steps = 0;
  bool maximize = false;
  std::optional<double> average_decay = {};
};

/// Later releases add alternatives at the end: give a visitor a generic overload.
using Rule =
    std::variant<AdamW, Muon, TiledMuon, Rmnp, RowBlendAdamW, AdamCM, CriticalMomenta, CustomRule,
                 Sgd, Adafactor, RmsProp, Adagrad, Lion, AdEMAMix, ScheduleFreeAdamW>;

/// The name that JSON options use, such as "tiled_muon".
SPANSTEP_API const char* name_of(const Rule& rule);

/// Throws an `Error` that names the first option out of its range.
SPANSTEP_API void validate(const Rule& rule);

}  // namespace spanstep
