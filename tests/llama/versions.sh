#!/usr/bin/env bash
# Builds several versions of llama-cpp-python for this CPU, and the plugin for each by the manual's
# command. Each host must run its own plugin, and run or decline each of the others.
set -euo pipefail
source "$(dirname "$0")/../../bench/setup.sh"
cd "$root"
need_python download pip
newest=$(build/python/download/bin/pip index versions llama-cpp-python 2>/dev/null | sed -n '1s/.*(\(.*\))/\1/p')
versions=(0.3.20 "$llama_version" 0.3.35 "$newest")

need_conda ggml 'llama.cpp=9222=cpu*'
export LLAMA_SERVER=$root/build/conda/ggml/bin/llama-server
for version in "${versions[@]}"; do need_llama "$version"; done
for version in "${versions[@]}"; do
  echo "== llama-cpp-python $version"
  files=(tests/llama/versions_test.py)
  [[ $version != @("$llama_version"|"$newest") ]] || files+=(tests/llama/test_{operations,smollm2}.py)
  SPANSTEP_PLUGIN=$(echo "$root/build/python/llama-$version"/lib/python*/site-packages/libggml-spanstep.so) \
    "build/python/llama-$version/bin/python" -B -m pytest --quiet -p no:cacheprovider "${files[@]}"
done
