#pragma once

namespace spanstep::internal::python {

/// The handler of XLA's custom call for spanstep.jax, which steps or averages all leaves of a tree.
///
///   operands    The steps taken (s32), and factors (f32): lr_scale, then one for each group's lr.
///               Then, for each leaf, its weights, its gradient unless it averages, and its state.
///   results     For a step: whether it was applied (pred) and the gradients' norm (f32). Then, for
///               each leaf, its change and its state tensors, which are aliases of its gradient and
///               its state. For an average: each leaf's.
///   attributes  "text": strings that each end in NUL. They are the optimizer's options, a schedule
///               or nothing, each group, and each leaf's name.
///               "numbers": whether it averages, the most threads, and the count of groups. Then,
///               for each leaf, its group, and the rank, shape and strides of its view.
void* xla_handler();

}  // namespace spanstep::internal::python
