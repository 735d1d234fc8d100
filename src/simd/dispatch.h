// Each kernel is compiled once per instruction set, into a namespace of that name.
#pragma once

#include "spanstep/runtime.h"

// NOLINTBEGIN(bugprone-macro-parentheses)

/// Declares a table of kernels for every instruction set, and `const Table& name(Isa)` to pick one.
/// Here and below, the argument must have been through `resolve`.
#define SPANSTEP_DISPATCH(Table, name)                       \
  SPANSTEP_DECLARE_FOR_EACH_ISA(extern const Table k##Table) \
  inline const Table& name([[maybe_unused]] Isa isa) { SPANSTEP_RETURN_FOR_ISA(isa, k##Table) }

/// The same for one function, with `Signature* name(Isa)`.
#define SPANSTEP_KERNEL(Signature, name)        \
  SPANSTEP_DECLARE_FOR_EACH_ISA(Signature name) \
  inline Signature* name([[maybe_unused]] Isa isa) { SPANSTEP_RETURN_FOR_ISA(isa, name) }

#define SPANSTEP_DECLARE_FOR_EACH_ISA(declaration) \
  namespace baseline {                             \
  declaration;                                     \
  }                                                \
  namespace avx2 {                                 \
  declaration;                                     \
  }                                                \
  namespace avx512 {                               \
  declaration;                                     \
  }                                                \
  namespace neon {                                 \
  declaration;                                     \
  }

#if defined(SPANSTEP_AVX2_ALONE)
#define SPANSTEP_RETURN_FOR_ISA(isa, name) return avx2::name;
#elif defined(SPANSTEP_X86_KERNELS)
#define SPANSTEP_RETURN_FOR_ISA(isa, name) \
  return isa == Isa::avx512 ? avx512::name : isa == Isa::avx2 ? avx2::name : baseline::name;
#elif defined(SPANSTEP_NEON_KERNELS)
#define SPANSTEP_RETURN_FOR_ISA(isa, name) return isa == Isa::neon ? neon::name : baseline::name;
#else
#define SPANSTEP_RETURN_FOR_ISA(isa, name) return baseline::name;
#endif

// NOLINTEND(bugprone-macro-parentheses)
