#!/usr/bin/env bash
# Runs tests for armv7 under qemu and for Windows under Wine, and links for arm64 macOS.
# Arguments: any of armv7, mingw and macos; all by default.
set -euo pipefail
source "$(dirname "$0")/../../bench/setup.sh"
cd "$root"

# The header-only dependencies, apart from this system's other headers.
prefix=$root/build/portable
mkdir -p "$prefix/include" "$prefix/lib/cmake"
ln -sf /usr/include/{eigen3,hwy,nlohmann,catch2} "$prefix/include"
cp -r /usr/lib/cmake/Catch2 "$prefix/lib/cmake"
ln -sf /usr/lib/libCatch2WithMain.a "$prefix/lib" # Unused, but its CMake files look for it.

suites=({rules,lut}/golden_test checkpoint/{faults,resume,whole_run}_test kv/storage_test)
run_suites() {
  build "$1" "${suites[@]//\//_}"
  ctest --test-dir "build/$1" --parallel "$(nproc)" --output-on-failure --no-tests=error \
    --tests-regex "$(IFS='|' && echo "${suites[*]}")"
}

[ $# -gt 0 ] || set -- armv7 mingw macos
for target in "$@"; do
  echo "== $target"
  case $target in
    armv7)
      need g++-arm-linux-gnueabihf=arm-linux-gnueabihf-g++ qemu-user=qemu-arm
      run_suites armv7 ;;
    mingw)
      need g++-mingw-w64-x86-64-posix=x86_64-w64-mingw32-g++-posix wine=wine wine64=/usr/lib/wine/wine64
      export WINEPREFIX=$prefix/wine WINEDEBUG=-all LC_ALL=C.UTF-8
      wineboot --init
      run_suites mingw ;;
    macos)
      need_python zig ziglang
      for tool in cc c++ ar ranlib; do
        [[ $tool == c* ]] && flags='-target aarch64-macos -g0 -fno-sanitize=undefined' || flags=
        printf '#!/usr/bin/env bash\nexec %q -m ziglang %s %s "$@"\n' \
          "$root/build/python/zig/bin/python" "$tool" "$flags" >"$prefix/zig-$tool"
        chmod +x "$prefix/zig-$tool"
      done
      # Zig brings no OpenMP, as Apple's compiler does not.
      cmake -S tests/portable -B build/macos -G Ninja --log-level=WARNING \
        -DCMAKE_SYSTEM_NAME=Darwin -DCMAKE_SYSTEM_PROCESSOR=arm64 -DCMAKE_PREFIX_PATH="$prefix" \
        -DCMAKE_C_COMPILER="$prefix/zig-cc" -DCMAKE_CXX_COMPILER="$prefix/zig-c++" \
        -DCMAKE_AR="$prefix/zig-ar" -DCMAKE_RANLIB="$prefix/zig-ranlib"
      cmake --build build/macos --parallel "$(nproc)" ;;
  esac
done
