#!/usr/bin/env bash
# The data-parallel demo at a small size: two ranks must learn what one does.
set -euo pipefail
mpirun=$1 demo=$2
small=(--width 32 --layers 2 --context 16 --steps 200 --timed-layers 0)

out=$("$mpirun" 2 "$demo" "${small[@]}")
echo "$out"
awk '/^ +1 / { one = $2 } /^ +2 / { two = $2 }
     END { exit !(one > 0 && one < 3 && two > 0.99 * one && two < 1.01 * one) }' <<<"$out"

if out=$("$mpirun" 3 "$demo" "${small[@]}" 2>&1); then exit 1; fi
grep -F -- '--batch is 16' <<<"$out"
