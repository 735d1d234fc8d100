// Assertions of what the library's own code must hold to, such as a kernel's preconditions. They
// are compiled in the sanitizer builds alone. A caller's mistakes are errors: see base/fail.h.
#pragma once

#if defined(SPANSTEP_SANITIZED)
#include <cstdio>
#include <cstdlib>

// It calls only the C library, so that kernels of different instruction sets share no symbol.
#define SPANSTEP_ASSERT(...)                                                                       \
  ((__VA_ARGS__)                                                                                   \
       ? void()                                                                                    \
       : (std::fprintf(stderr, "%s:%d: assertion failed: %s\n", __FILE__, __LINE__, #__VA_ARGS__), \
          std::abort()))
#else
// The condition is not evaluated, but must compile, and counts as a use of its variables.
#define SPANSTEP_ASSERT(...) static_cast<void>(false && (__VA_ARGS__))
#endif
