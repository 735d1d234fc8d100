#!/usr/bin/env bash
# Fails unless the library has exactly the C functions of functions.txt, a list that only grows,
# and some test calls each.
# Arguments: nm, the library.
set -euo pipefail
export LC_ALL=C
diff <(sort "$(dirname "$0")/functions.txt") \
  <("$1" --defined-only --extern-only "$2" | awk '$2 == "T" && $3 ~ /^spanstep_/ {print $3}' | sort)
called=$(grep -rhoE --include='*.c' --include='*.cpp' --include='*.h' --include='*.py' \
  '\bspanstep_[a-z0-9_]+' "$(dirname "$0")/.." | sort -u)
missing=$(comm -23 <(sort "$(dirname "$0")/functions.txt") <(echo "$called"))
[ -z "$missing" ] || { echo "No test calls:" $missing; exit 1; }
