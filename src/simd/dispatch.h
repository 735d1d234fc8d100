// Each table of kernels is compiled once per instruction set, into a namespace of that name.
#pragma once

#include "spanstep/runtime.h"

/// Declares `Table` for every instruction set, and `const Table& name(Isa)` to pick one. The
/// argument must have been through `resolve`.
#define SPANSTEP_DISPATCH(Table, name)                 \
  namespace baseline {                                 \
  extern const Table k##Table;                         \
  }                                                    \
  namespace avx2 {                                     \
  extern const Table k##Table;                         \
  }                                                    \
  namespace avx512 {                                   \
  extern const Table k##Table;                         \
  }                                                    \
  namespace neon {                                     \
  extern const Table k##Table;                         \
  }                                                    \
  inline const Table& name([[maybe_unused]] Isa isa) { \
    SPANSTEP_RETURN_VECTOR_TABLE(isa, k##Table)        \
    return baseline::k##Table;                         \
  }

#if defined(SPANSTEP_X86_KERNELS)
#define SPANSTEP_RETURN_VECTOR_TABLE(isa, table) \
  if ((isa) == Isa::avx2) return avx2::table;    \
  if ((isa) == Isa::avx512) return avx512::table;
#elif defined(SPANSTEP_NEON_KERNELS)
#define SPANSTEP_RETURN_VECTOR_TABLE(isa, table) \
  if ((isa) == Isa::neon) return neon::table;
#else
#define SPANSTEP_RETURN_VECTOR_TABLE(isa, table)
#endif
