#!/usr/bin/env bash
# Installs the Python package from a wheel, an sdist and git, each in a new environment outside the
# checkout, and trains with it. The wheel stays in build/python/dist.
set -euo pipefail
source "$(dirname "$0")/../../bench/setup.sh"
need_library
need git=git
need_python packaging build
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
dist=$root/build/python/dist
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# trains NAME: with the package of that environment.
trains() {
  "$1/bin/python" - "$1" <<'PYTHON'
import sys
import numpy as np
import spanstep

target = np.random.default_rng(0).normal(size=(8, 8))
weights, opt = np.zeros_like(target), spanstep.Optimizer()
opt.add(opt.add_group(spanstep.Muon(lr=0.1, weight_decay=0, momentum=0.5)), "w", weights)
rate = spanstep.schedule("linear", total_steps=300)
for step in range(300):
    opt.set_grad("w", weights - target)
    opt.step(lr_scale=rate(step))
error = abs(weights - target).max()
print(f"{sys.argv[1]}: trained to an error of {error:.1e}")
sys.exit(0 if error < 0.01 else 1)
PYTHON
}

rm -rf "$dist"
"$root/build/python/packaging/bin/python" -m build --outdir "$dist" "$root/src/python" >log 2>&1 ||
  { cat log; exit 1; }
python3 -m venv wheel
wheel/bin/pip install "$dist"/*.whl
trains wheel

# With the least versions that pyproject.toml names, and as if the compiler had no OpenMP.
python3 -m venv sdist
grep -E '^(requires|dependencies) ' "$root/src/python/pyproject.toml" | grep -oE '[a-z-]+>=[0-9.]+' |
  sed 's/>=/==/' | xargs sdist/bin/pip install --only-binary :all:
sdist/bin/pip install --no-build-isolation \
  --config-settings=cmake.define.CMAKE_DISABLE_FIND_PACKAGE_OpenMP=ON "$dist"/*.tar.gz
trains sdist

python3 -m venv git
git/bin/pip install "git+file://$root@$(git -C "$root" rev-parse HEAD)#subdirectory=src/python"
trains git
