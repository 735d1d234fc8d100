// Fits y = W x + b, with Muon on the matrix and AdamW on the bias.
#include <spanstep/eigen.h>
#include <spanstep/spanstep.h>

#include <cstdio>

int main() {
  const Eigen::MatrixXf x = Eigen::MatrixXf::Random(16, 64);
  const Eigen::MatrixXf y = (Eigen::MatrixXf::Random(8, 16).lazyProduct(x)).array() + 0.5F;
  Eigen::MatrixXf w = Eigen::MatrixXf::Zero(8, 16);
  Eigen::VectorXf b = Eigen::VectorXf::Zero(8);
  Eigen::MatrixXf dw(8, 16);
  Eigen::VectorXf db(8);

  spanstep::Optimizer optimizer({.max_grad_norm = 1.0});
  const auto hidden = optimizer.add_group(spanstep::Muon{.lr = 0.05, .weight_decay = 0});
  const auto rest = optimizer.add_group(spanstep::AdamW{.lr = 0.02});
  optimizer.add(hidden, "fc.weight", spanstep::view(w), spanstep::view(dw));
  optimizer.add(rest, "fc.bias", spanstep::view(b), spanstep::view(db));

  const spanstep::CosineSchedule schedule = {.warmup_steps = 10, .total_steps = 300};
  float loss = 0;
  for (int step = 0; step < 300; ++step) {
    const Eigen::MatrixXf error = (w.lazyProduct(x).colwise() + b) - y;
    loss = error.squaredNorm() / 128;
    dw = error.lazyProduct(x.transpose()) / 64;
    db = error.rowwise().mean();
    const spanstep::StepReport report = optimizer.step({.lr_scale = schedule(step)});
    if (!report.applied) std::printf("step %d skipped: a gradient is not finite\n", step);
  }
  std::printf("loss %g\n", loss);
  return loss < 1e-4F ? 0 : 1;
}
