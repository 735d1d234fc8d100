# Sourced by bench/run, tests/run and .ci/run: installs what is missing, and builds.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# Whether a command, an absolute path or <a header> exists.
have() {
  local prefix
  case $1 in
    \<*\>)
      local IFS=:
      for prefix in ${CMAKE_PREFIX_PATH:-} /usr /usr/local /opt/homebrew; do
        [ -e "$prefix/include/${1:1:-1}" ] && return 0
      done
      return 1 ;;
    /*) compgen -G "$1" >/dev/null ;;
    *) command -v "$1" >/dev/null ;;
  esac
}

if have ccache; then export CMAKE_C_COMPILER_LAUNCHER=ccache CMAKE_CXX_COMPILER_LAUNCHER=ccache; fi

# Each argument is PACKAGE=PROOF: the Debian package is installed unless `have PROOF`.
need() {
  local entry missing=() sudo=()
  for entry in "$@"; do have "${entry#*=}" || missing+=("${entry%%=*}"); done
  [ ${#missing[@]} -eq 0 ] && return 0
  if ! have apt-get || { [ "$(id -u)" -ne 0 ] && ! have sudo; }; then
    echo "Install these (the names are Debian's), then run this again: ${missing[*]}" >&2
    exit 1
  fi
  [ "$(id -u)" -eq 0 ] || sudo=(sudo)
  echo "Installing ${missing[*]}" >&2
  ${sudo[@]+"${sudo[@]}"} sh -c 'apt-get update -qq &&
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"' \
    apt "${missing[@]}" >/dev/null
}

need_library() {
  need "g++=${CXX:-c++}" cmake=cmake ninja-build=ninja 'libeigen3-dev=<eigen3>' \
    'libhwy-dev=<hwy>' 'nlohmann-json3-dev=<nlohmann>'
}

need_mpi() { need libopenmpi-dev=mpicc openmpi-bin=mpirun; }

# build PRESET [-DOPTION ...] [TARGET ...]
build() {
  local preset=$1 argument options=() targets=()
  shift
  for argument in "$@"; do
    case $argument in -D*) options+=("$argument") ;; *) targets+=("$argument") ;; esac
  done
  (cd "$root" && cmake --preset "$preset" --log-level=WARNING ${options[@]+"${options[@]}"} >/dev/null)
  cmake --build "$root/build/$preset" --parallel "$(getconf _NPROCESSORS_ONLN)" \
    --target "${targets[@]:-all}" >&2
}

# need_python NAME PACKAGE ...: a virtual environment with the packages, in build/python/NAME.
need_python() {
  local env=$root/build/python/$1
  shift
  [ "$(cat "$env/packages" 2>/dev/null)" = "$*" ] && return 0
  need python3=python3
  python3 -c 'import ensurepip' 2>/dev/null || need 'python3-venv=/usr/lib/python3*/ensurepip'
  need "python3-dev=$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h"
  echo "Installing $* for Python" >&2
  python3 -m venv "$env"
  "$env/bin/pip" install --quiet --disable-pip-version-check "$@" >&2
  echo "$*" >"$env/packages"
}

# Named versions, as pip's newest JAX and Flax do not always work together. With NEWEST=1, the newest.
jax_packages=(jax==0.10.2 flax==0.12.8 optax==0.2.9 dm-haiku==0.0.17 equinox==0.13.8)
[ -z "${NEWEST:-}" ] || jax_packages=(--upgrade "${jax_packages[@]%==*}")

# need_conda NAME PACKAGE ...: conda-forge's packages, in build/conda/NAME.
need_conda() {
  local env=$root/build/conda/$1
  [ "$(cat "$env/packages" 2>/dev/null)" = "${*:2}" ] && return 0
  have micromamba || { echo "error: ${*:2} must come from conda-forge; install micromamba" >&2; exit 1; }
  micromamba create --yes --quiet --prefix "$env" --channel conda-forge "${@:2}"
  echo "${*:2}" >"$env/packages"
}

# need_llama_sources VERSION: llama-cpp-python's archive, unpacked where src/llama/build.py has it.
need_llama_sources() {
  need_python download pip
  PYTHONPATH=$root/src/llama "$root/build/python/download/bin/python" -B -c \
    'import build, sys; build.sources_of(sys.argv[1])' "$1"
}

# This one binds the same interface as conda-forge's llama.cpp 9222.
llama_version=0.3.24
llama_packages=(gguf huggingface_hub ml_dtypes safetensors pytest)

# need_llama VERSION: llama-cpp-python, built for this CPU in build/python/llama-VERSION, with the
# plugin as a user installs it.
need_llama() {
  need_llama_sources "$1"
  CMAKE_ARGS=-DLLAVA_BUILD=OFF need_python "llama-$1" "$root/build/sources/$1" "${llama_packages[@]}"
  "$root/build/python/llama-$1/bin/python" -B "$root/src/llama/build.py" >&2
}

# install_package NAME PRESET: the Python package in that environment, on that preset's library.
install_package() {
  local env=$root/build/python/$1
  build "$2" spanstep
  cmake --install "$root/build/$2" --prefix "$env/library" >/dev/null
  "$env/bin/pip" install --quiet --disable-pip-version-check --no-build-isolation --no-deps \
    --config-settings=build-dir="$env/build" \
    --config-settings=cmake.define.spanstep_ROOT="$env/library" \
    --config-settings=cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON "$root/src/python" >&2
}
