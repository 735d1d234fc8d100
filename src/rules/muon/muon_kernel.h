#pragma once

#include "simd/block.h"

namespace spanstep::internal::kernels {

struct MuonScalars {
  Average momentum;
  Average blend;  ///< Nesterov's, of the momentum and the gradient.
  bool round_bf16 = false;
  bool cautious = false;
};

struct MuonKernels {
  /// Updates the momentum, writes its blend to `work` and returns that one's squared norm.
  double (*load_momentum)(const Block& block);
  /// Applies u = scale * work.
  void (*apply_work)(const Block& block, float scale);
};

SPANSTEP_DISPATCH(MuonKernels, muon_kernels)

}  // namespace spanstep::internal::kernels
