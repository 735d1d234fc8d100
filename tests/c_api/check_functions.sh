#!/usr/bin/env bash
# Fails unless the library has exactly the C functions of functions.txt, a list that only grows.
# Arguments: nm, the library.
set -euo pipefail
export LC_ALL=C
diff <(sort "$(dirname "$0")/functions.txt") \
  <("$1" --defined-only --extern-only "$2" | awk '$2 == "T" && $3 ~ /^spanstep_/ {print $3}' | sort)
