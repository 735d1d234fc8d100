// Fits a ridge regression in double, to a precision that float32 cannot reach.
#include <spanstep/eigen.h>

#include <cstdio>

int main() {
  constexpr double kRidge = 0.1;
  const Eigen::MatrixXd x = Eigen::MatrixXd::Random(200, 6);
  const Eigen::VectorXd y = Eigen::VectorXd::Random(200);
  const Eigen::MatrixXd gram = x.transpose().lazyProduct(x) / 200;
  const Eigen::VectorXd moment = x.transpose().lazyProduct(y) / 200;
  Eigen::VectorXd w = Eigen::VectorXd::Zero(6);
  Eigen::VectorXd dw;

  spanstep::Optimizer optimizer;
  const auto group =
      optimizer.add_group(spanstep::Sgd{.lr = 0.5, .momentum = 0.8, .weight_decay = kRidge});
  spanstep::follow(optimizer, group, "w", w, dw);  // `dw` may get a new buffer in every pass.
  for (int step = 0; step < 400; ++step) {
    dw = gram.lazyProduct(w) - moment;
    optimizer.step();
  }

  // At the minimum, the gradient of the penalized loss is zero.
  const double residual = (gram.lazyProduct(w) + kRidge * w - moment).norm();
  std::printf("the gradient's norm is %g\n", residual);
  return residual < 1e-14 ? 0 : 1;
}
