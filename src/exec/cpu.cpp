#include "exec/cpu.h"

#if defined(SPANSTEP_X86_KERNELS)
#include <cpuid.h>
#elif defined(SPANSTEP_NEON_KERNELS) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "base/fail.h"

namespace spanstep::internal {
namespace {

constexpr std::array kSlowestFirst = {Isa::baseline, Isa::neon, Isa::avx2, Isa::avx512};

bool runs(Isa isa) {
#if defined(SPANSTEP_AVX2_ALONE)
  if (isa != Isa::avx2) return false;
#endif
#if defined(SPANSTEP_X86_KERNELS)
  // Clang 14 has no name for this one. A virtual machine takes microseconds to answer.
  static const bool f16c = [] {
    std::array<unsigned, 4> words = {};
    auto& [eax, ebx, ecx, edx] = words;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  }();
  // These checks include the operating system's support.
  __builtin_cpu_init();
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2");
  if (isa == Isa::avx2) return avx2;
  if (isa == Isa::avx512) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512cd");
  }
#elif defined(SPANSTEP_NEON_KERNELS)
  if (isa == Isa::neon) return true;
#endif
  return isa == Isa::baseline;
}

}  // namespace

bool has_dot_product([[maybe_unused]] Isa isa) {
#if defined(SPANSTEP_X86_KERNELS)
  static const bool avx_vnni = [] {
    std::array<unsigned, 4> words = {};
    auto& [eax, ebx, ecx, edx] = words;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax & bit_AVXVNNI) != 0;
  }();
  return isa == Isa::avx512 ? __builtin_cpu_supports("avx512vnni") != 0
                            : isa == Isa::avx2 && avx_vnni;
#elif defined(SPANSTEP_NEON_KERNELS) && defined(__linux__)
  return isa == Isa::neon && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#elif defined(__ARM_FEATURE_DOTPROD)  // As on every Mac.
  return isa == Isa::neon;
#else
  return false;
#endif
}

Isa resolve(Isa isa) {
  if (isa == Isa::automatic) {
    for (const Isa candidate : kSlowestFirst) {
      if (runs(candidate)) isa = candidate;
    }
  } else if (!runs(isa)) {
    std::string choices = "auto";
    for (const Isa choice : available_isas()) choices += text(", ", name_of(choice));
    fail_as(ErrorCode::unsupported, "isa is ", name_of(isa),
            ", but this CPU and build run only: ", choices);
  }
  return isa;
}

}  // namespace spanstep::internal

namespace spanstep {

using namespace internal;

const char* version() { return SPANSTEP_VERSION; }

std::vector<Isa> available_isas() {
  std::vector<Isa> isas;
  for (const Isa isa : kSlowestFirst) {
    if (runs(isa)) isas.push_back(isa);
  }
  return isas;
}

const char* name_of(Isa isa) {
  const auto index = static_cast<std::size_t>(isa);
  return index < kIsaNames.size() ? kIsaNames[index] : "unknown";
}

}  // namespace spanstep
