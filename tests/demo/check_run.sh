#!/usr/bin/env bash
# Runs the demo at a small size: every optimizer must beat the byte frequencies.
set -euo pipefail
demo=$1 study=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
small=(--width 32 --layers 1 --context 16 --threads 1)

"$demo" "${small[@]}" --steps 600 --plot "$work/new folder/loss.svg" | tee "$work/out"
awk '/^rule / { table = 1; next }
     /^byte frequencies/ { holds = rows == 6 && worst < $4 - 0.3; exit }
     table { ++rows; if (!($3 < worst)) worst = $3 }
     END { exit !holds }' "$work/out"
[ "$(grep -cE '^ +[2348] .* [-+][0-9.]+$' "$work/out")" -eq 4 ]
grep -q rmnp "$work/new folder/loss.svg"
"$demo" "${small[@]}" --steps 20 --plot "$work/one.svg" --rule lion --lr 2e-3 | grep -E '^lion +0.002 '

# A study that has lost its last runs repeats only those, and ends with the same losses.
run_study() { "$study" "${small[@]}" --steps 20 --folder "$work/study" 2>"$work/progress" | cut -d '|' -f 1-5; }
run_study >"$work/first"
[ "$(grep -c ' ± [0-9]' "$work/first")" -eq 16 ]
sed -i '122,$d' "$work"/study/runs-*.txt
run_study | diff - "$work/first"
[ "$(grep -c ' 20/20 ' "$work/progress")" -eq 2 ]
[ "$("$study" "${small[@]}" --steps 20 --folder "$work/study" --rule lion | grep -c ' ± [0-9]')" -eq 2 ]

# refuses CAUSE FLAG...
refuses() {
  if "$demo" "${@:2}" 2>"$work/error"; then return 1; fi
  grep -F -- "$1" "$work/error"
}
echo short >"$work/short.txt"
refuses 'No such file' --text "$work/none.txt"
refuses 'has 6 bytes' --text "$work/short.txt"
refuses 'Is a directory' --plot "$work"
refuses '--steps is "ten"' --steps ten
refuses '--heads must divide' --heads 3
refuses 'must be one of adamw' --rule adam
refuses 'needs one rule' --lr 0.1
refuses 'positive number' --rule sgd --lr 0
refuses 'unknown argument' --step 5
