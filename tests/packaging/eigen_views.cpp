// Views of Eigen objects, which is compiled against each version of Eigen that is tested.
#include <spanstep/eigen.h>

#include <cstdio>

namespace {

int failures = 0;

template <class Dense>
void check(const char* what, Dense&& dense) {
  const spanstep::ConstView view = spanstep::view(dense);
  bool same = view.size() == dense.size();
  for (Eigen::Index row = 0; row < dense.rows(); ++row) {
    for (Eigen::Index column = 0; column < dense.cols(); ++column) {
      const Eigen::Index at = view.rank == 1 ? (row + column) * view.strides[0]
                                             : row * view.strides[0] + column * view.strides[1];
      same &= static_cast<const float*>(view.data)[at] == dense(row, column);
    }
  }
  if (!same) std::printf("%s: the view has other elements\n", what);
  failures += same ? 0 : 1;
}

struct Derived : Eigen::MatrixXf {
  using Eigen::MatrixXf::MatrixXf;
};

template <class Matrix>
void check_parts(Matrix& w) {
  check("a row", w.row(1));
  check("a column", w.col(2));
  check("a diagonal", w.diagonal());
  check("a block", w.block(1, 1, 2, 3).transpose());
  check("a row's segment", w.row(2).segment(1, 3));
#if EIGEN_VERSION_AT_LEAST(3, 4, 90)  // Before that, these have no direct access.
  using Eigen::seq;
  check("every other of a row", w(1, seq(0, 3, 2)));
  check("every other of a column", w(seq(0, 3, 2), 1));
  check("every other both ways", w(seq(0, 3, 2), seq(1, 4, 3)));
  check("a transpose of those", w(1, seq(0, 3, 2)).transpose());
#endif
}

}  // namespace

int main() {
  Eigen::VectorXf list = Eigen::VectorXf::LinSpaced(20, 0, 19);
  check("a segment", list.segment(2, 5));
  check("a head", list.head(3));
  check("a tail", list.tail<4>());
  check("no elements", list.head(0));
  Derived by_columns(list.reshaped(4, 5));
  Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor> by_rows = by_columns;
  check("a derived class", by_columns);
  check_parts(by_columns);
  check_parts(by_rows);
  return failures;
}
