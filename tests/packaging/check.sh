#!/usr/bin/env bash
# Links programs outside the checkout in one of the supported ways, and runs them.
# Arguments: the way, the build folder, and Eigen's include folder. CC and CXX are the compilers.
set -euo pipefail
way=$1 build=$2 eigen=$3
here=$(cd "$(dirname "$0")" && pwd)
source=$here/../..
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
cp "$here/consumer.c" "$here/eigen_host.cpp" .

cmake --install "$build" --prefix "$work/first" >/dev/null
mv first prefix # An installed tree can move.
PKG_CONFIG_PATH=$(dirname "$(find "$work/prefix" -name spanstep.pc)")
export PKG_CONFIG_PATH

# configure LANGUAGES IMPORT [CMAKE OPTION ...]
configure() {
  cat >CMakeLists.txt <<EOF
cmake_minimum_required(VERSION 3.21)
project(consumer $1)
$2
add_executable(consumer consumer.c)
target_link_libraries(consumer PRIVATE spanstep::c)
EOF
  cmake -G Ninja -B out -DCMAKE_EXPORT_COMPILE_COMMANDS=ON "${@:3}"
}

case $way in
  find_package)
    configure C 'find_package(spanstep 0.1 REQUIRED)' -DCMAKE_PREFIX_PATH="$work/prefix"
    cmake --build out
    out/consumer
    rm -r out
    configure CXX 'find_package(spanstep 0.1 REQUIRED)
      set_source_files_properties(consumer.c PROPERTIES LANGUAGE CXX)
      add_link_options(-static-libstdc++)' -DCMAKE_PREFIX_PATH="$work/prefix"
    cmake --build out
    out/consumer
    if readelf -d out/consumer | grep 'libstdc++'; then exit 1; fi ;;
  pkg_config)
    read -ra flags < <(pkg-config --cflags --libs spanstep)
    "$CC" -std=c99 -Wall -Wextra -Wpedantic -Werror consumer.c "${flags[@]}" -o plain
    ./plain
    "$CXX" -x c++ -std=c++11 -Ofast -fno-exceptions consumer.c -x none "${flags[@]}" -o fast
    ./fast
    "$CC" -shared -fPIC consumer.c "${flags[@]}" -o plugin.so ;;
  own_eigen)
    read -ra flags < <(pkg-config --cflags --libs spanstep)
    for simd in -O0 '-O1 -march=native'; do
      # shellcheck disable=SC2086
      "$CXX" -std=c++20 -w $simd -isystem "$eigen" "${flags[0]}" -c eigen_host.cpp
      "$CXX" eigen_host.o "${flags[@]}" -o host_first
      "$CXX" -Wl,--whole-archive "$(find prefix -name libspanstep.a)" -Wl,--no-whole-archive \
        eigen_host.o "${flags[@]}" -o library_first
      for program in ./host_first ./library_first; do
        $program
        # On a CPU without AVX, one leaked instruction would be fatal.
        if [ "$simd" = -O0 ] && [ "$(uname -m)" = x86_64 ] && command -v qemu-x86_64; then
          qemu-x86_64 -cpu Nehalem $program
          qemu-x86_64 -cpu Haswell,-f16c $program
        fi
      done
    done ;;
  mpi)
    cp "$source/docs/examples/data_parallel.c" consumer.c
    configure C 'find_package(spanstep 0.1 REQUIRED COMPONENTS mpi)
      link_libraries(spanstep::mpi_c)' -DCMAKE_PREFIX_PATH="$work/prefix"
    cmake --build out
    "$source/bench/local_mpirun" 2 out/consumer
    rm -r out
    configure CXX 'find_package(spanstep 0.1 REQUIRED COMPONENTS mpi)
      set_source_files_properties(consumer.c PROPERTIES LANGUAGE CXX)
      link_libraries(spanstep::mpi)' -DCMAKE_PREFIX_PATH="$work/prefix"
    cmake --build out
    read -ra flags < <(pkg-config --cflags --libs spanstep-mpi)
    mpicc -std=c99 consumer.c "${flags[@]}" -o plain
    "$source/bench/local_mpirun" 2 ./plain
    if nm "$(find prefix -name libspanstep.a)" | grep ' MPI_'; then exit 1; fi ;;
  add_subdirectory)
    configure 'C CXX' "add_subdirectory([[$source]] spanstep)"
    grep -q '^CMAKE_BUILD_TYPE:STRING=$' out/CMakeCache.txt
    if grep -E '"command".*(/tests/|/bench/|-Werror|consumer.*-(m|f|W|O|std))' out/compile_commands.json; then exit 1; fi
    if grep -E '"command".* -(m|f|W|O|std).*consumer' out/compile_commands.json; then exit 1; fi ;;
  dependencies)
    # Copies stand for the host's own Eigen and for the two downloads; nothing installed is found.
    mkdir -p own/eigen highway json/include
    ln -s "$eigen/Eigen" own/eigen
    ln -s "$(sed -n 's/^SPANSTEP_HIGHWAY_DIR:PATH=//p' "$build/CMakeCache.txt")/hwy" highway
    ln -s "$(sed -n 's/^SPANSTEP_JSON_DIR:PATH=//p' "$build/CMakeCache.txt")/nlohmann" json/include
    host="add_library(eigen INTERFACE)
      add_library(Eigen3::Eigen ALIAS eigen)
      target_include_directories(eigen INTERFACE own/eigen)
      set(SPANSTEP_INSTALL ON)
      add_subdirectory([[$source]] spanstep)
      add_library(host STATIC consumer.c)
      target_link_libraries(host PUBLIC spanstep::c)
      install(TARGETS host EXPORT host)
      install(EXPORT host DESTINATION lib/cmake/host)"
    bare=(-DCMAKE_FIND_ROOT_PATH="$work/none" -DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY
      -DFETCHCONTENT_SOURCE_DIR_SPANSTEP_HIGHWAY="$work/highway"
      -DFETCHCONTENT_SOURCE_DIR_SPANSTEP_JSON="$work/json")
    if configure 'C CXX' "$host" "${bare[@]}" -DSPANSTEP_FETCH=OFF 2>error; then exit 1; fi
    grep libhwy-dev error
    configure 'C CXX' "$host" "${bare[@]}" -DSPANSTEP_FETCH=ON
    for folder in own/eigen highway json/include; do
      grep -q -- "-isystem $work/$folder" out/compile_commands.json
    done
    grep -rq 'spanstep::c' out/CMakeFiles/Export --include host.cmake ;;
  fetch_content)
    mkdir origin
    cp -r "$source"/{CMakeLists.txt,include,src} origin
    git -C origin init -q
    git -C origin add .
    git -C origin -c user.name=test -c user.email=test@localhost commit -qm copy
    # The host's flags reach the library's sources here, and must not break them.
    configure C "add_compile_options(-march=native)
      add_compile_definitions(EIGEN_USE_BLAS)
      include(FetchContent)
      FetchContent_Declare(spanstep GIT_REPOSITORY [[file://$work/origin]] GIT_TAG $(git -C origin rev-parse HEAD))
      FetchContent_MakeAvailable(spanstep)" -DCMAKE_CXX_FLAGS='-ffast-math -fno-exceptions' \
      -DCMAKE_CXX_COMPILER_LAUNCHER="$here/reuse_kernels.sh;$build;$work/out/_deps/spanstep-src"
    cmake --build out
    out/consumer
    if nm "$(find out -name libspanstep.a)" | grep gemm_$; then exit 1; fi
    # shellcheck disable=SC2046
    if objdump -d $(find out -path '*_baseline.dir/*.o') | grep -c '%[yz]mm' ||
      objdump -d $(find out -path '*_avx2.dir/*.o') | grep -c '%zmm'; then exit 1; fi
    # The same objects make the shared library.
    cmake -B out -DBUILD_SHARED_LIBS=ON
    cmake --build out
    out/consumer
    "$source/tests/c_api/check_functions.sh" nm "$(find out -name libspanstep.so)" ;;
esac
