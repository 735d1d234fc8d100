// A host with its own Eigen, which instantiates the same product as the library's copies.
#include <spanstep/eigen.h>
#include <spanstep/spanstep.h>

#include <cstdio>

int main() {
  using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
  for (const spanstep::Isa isa : spanstep::available_isas()) {
    const Matrix gradient = Matrix::Random(40, 90);
    Matrix expected = gradient / gradient.norm();
    for (int step = 0; step < 5; ++step) {
      const Matrix gram = expected * expected.transpose();
      expected = 3.4445F * expected + (-4.7750F * gram + 2.0315F * gram * gram) * expected;
    }
    Matrix weights = Matrix::Zero(40, 90);
    spanstep::Optimizer optimizer({.isa = isa});
    optimizer.add(optimizer.add_group(spanstep::Muon{.lr = 1, .ns_steps = 5}), "w",
                  spanstep::view(weights), spanstep::view(gradient));
    optimizer.step();
    const float error = (weights + expected).norm() / expected.norm();
    std::printf("%s: error %g\n", name_of(isa), error);
    if (!(error < 1e-3F)) return 1;
  }
  return 0;
}
