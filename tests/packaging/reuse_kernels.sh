#!/usr/bin/env bash
# A compiler launcher: reuse_kernels.sh BUILD_FOLDER COPY_OF_SOURCES COMPILER ARGUMENT ...
#
# Kernels take most of the library's compile time. If GCC would see the same text and settings as
# it saw for a kernel of BUILD_FOLDER, this copies that object. A host's flag that reaches a kernel
# changes one of the two, so that kernel is compiled, as all other files are.
set -euo pipefail
build=$1 copy=$2
shift 2
source=$(cd "$(dirname "$0")/../.." && pwd)

# fingerprint ROOT COMMAND ...: the command ends in CMake's "-MD ... -o OBJECT -c FILE".
fingerprint() {
  local argument compiler=()
  for argument in "${@:2}"; do
    [ "$argument" = -MD ] && break
    compiler+=("$argument")
  done
  {
    "${compiler[@]}" -Wno-error -Q --help={target,optimizers,params} --help={common,c++},^warnings \
      -fsyntax-only -x c++ /dev/null && "${compiler[@]}" -E -P "${!#}"
  } | sed "s|$1||g; /^  -fdiagnostics-/d" | cksum
}

object=${*: -3:1}
twin=src/CMakeFiles/${object##*/src/CMakeFiles/}
if [[ $twin == *_kernels_cxx.cxx.o && -f $build/$twin ]] &&
  line=$(ninja -C "$build" -t commands -s "$twin") &&
  mapfile -t theirs < <(xargs printf '%s\n' <<<"$line") &&
  wanted=$(fingerprint "$copy" "$@") && built=$(fingerprint "$source" "${theirs[@]}") &&
  [ "$wanted" = "$built" ]; then
  exec cp "$build/$twin" "$object"
fi 2>/dev/null
exec "$@"
