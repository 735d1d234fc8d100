#!/usr/bin/env bash
# Fails if the static library could clash with a host, or one half of it would link the other.
# Arguments: nm, the library, a program that only optimizes, a program that only quantizes.
set -euo pipefail
nm=$1 library=$2 optimizes=$3 quantizes=$4
status=0

# forbid WHAT: fails if standard input has a line.
forbid() {
  local found
  found=$(head -n 10)
  [ -z "$found" ] || { printf '%s:\n%s\n' "$1" "$found"; status=1; }
}

# Lines of "object type symbol", still mangled.
symbols=$("$nm" -A --defined-only --extern-only "$library" | sed -E 's/.*:([^:]+):[0-9a-f]+ /\1 /')
grep -q spanstep_optimizer_step <<<"$symbols"
grep -qE '^[^ ]*_kernels?[._]' <<<"$symbols"

forbid "Symbols of a dependency under its own name" \
  < <(grep -E '[^0-9](5Eigen|3hwy|8nlohmann)' <<<"$symbols")
forbid "Strong symbols outside the library's names" \
  < <(grep -E ' [TDBR] ' <<<"$symbols" | grep -v spanstep)
# The linker may pick any copy of a weak symbol, so each must name its instruction set.
forbid "Symbols that kernels of different instruction sets would share" \
  < <(grep -E '^[^ ]*_kernels?[._]' <<<"$symbols" |
      grep -vE 'baseline|avx2|avx512|neon|__gxx_personality|__clang_call_terminate')
forbid "The quantizer in a program that only optimizes" < <("$nm" -C "$optimizes" | grep 'spanstep::.*Lut')
forbid "The optimizers in a program that only quantizes" \
  < <("$nm" -C "$quantizes" | grep -E 'spanstep::.*(Optimizer|Rule|Matrix)')
exit $status
