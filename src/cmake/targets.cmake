# Settings for the project's own targets. Nothing here reaches a host's.

set(SPANSTEP_ISAS baseline)
set(SPANSTEP_baseline_FLAGS "")
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64" AND CMAKE_SIZEOF_VOID_P EQUAL 8)
  list(APPEND SPANSTEP_ISAS avx2 avx512)
  set(SPANSTEP_KERNEL_FAMILY SPANSTEP_X86_KERNELS)
  # This undoes a host's flags. Without SHELL, CMake would drop those of ours that repeat one.
  set(SPANSTEP_PLAIN_CPU "SHELL:-march=x86-64 -mno-sse3 -mno-bmi -mno-bmi2 -mno-lzcnt -mno-movbe")
  set(avx2 "SHELL:-mavx2 -mfma -mf16c -mbmi -mbmi2")
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(APPEND avx2 -Wa,-muse-unaligned-vector-move) # It cannot align the stack for them there.
  endif()
  set(SPANSTEP_avx2_FLAGS ${avx2} -DSPANSTEP_LEAST_LANES=8)
  set(SPANSTEP_avx512_FLAGS ${avx2} "SHELL:-mavx512f -mavx512cd -mavx512vl -mavx512dq -mavx512bw"
                            -DSPANSTEP_LEAST_LANES=16)
  if(CMAKE_CXX_FLAGS MATCHES "sanitize=address")
    # Clang takes many minutes to instrument the vectors that Highway emulates without this.
    set(SPANSTEP_baseline_FLAGS -mssse3)
  elseif(CMAKE_CXX_FLAGS MATCHES "sanitize=thread")
    # Tasks touch the same memory under every instruction set, so one is enough to find a race.
    set(SPANSTEP_ISAS avx2)
    list(APPEND SPANSTEP_KERNEL_FAMILY SPANSTEP_AVX2_ALONE)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  list(APPEND SPANSTEP_ISAS neon)
  set(SPANSTEP_KERNEL_FAMILY SPANSTEP_NEON_KERNELS)
  set(SPANSTEP_baseline_FLAGS -DSPANSTEP_PORTABLE)
  set(SPANSTEP_neon_FLAGS -DSPANSTEP_LEAST_LANES=4)
endif()

function(spanstep_own_target target)
  target_compile_features(${target} PRIVATE cxx_std_20)
  set_target_properties(${target} PROPERTIES CXX_EXTENSIONS OFF)
  target_compile_options(${target} PRIVATE -Wall -Wextra -Wpedantic -Wshadow
                         $<$<BOOL:${SPANSTEP_WERROR}>:-Werror>)
endfunction()

# For code that sees the library's insides. Its arithmetic is exact whatever the host's flags are.
function(spanstep_internal_target target)
  spanstep_own_target(${target})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/src
                             ${PROJECT_SOURCE_DIR}/include)
  target_compile_definitions(${target} PRIVATE ${SPANSTEP_KERNEL_FAMILY} _FILE_OFFSET_BITS=64)
  if(CMAKE_CXX_FLAGS MATCHES "-fsanitize=")
    target_compile_definitions(${target} PRIVATE SPANSTEP_SANITIZED) # Turns assertions on.
  endif()
  target_compile_options(${target} PRIVATE ${SPANSTEP_PLAIN_CPU}
                         "SHELL:-fno-fast-math -fno-math-errno -ffp-contract=off -fexceptions")
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-psabi>)
  # GCC 12 gives false alarms on every move of a std::variant that holds containers.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  set_target_properties(${target} PROPERTIES POSITION_INDEPENDENT_CODE ON
                        CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
endfunction()

# Makes `target` a library that hosts link as spanstep::NAME. As spanstep::C_NAME it does not demand
# C++20, for hosts that use only the C interface.
function(spanstep_public_library target name c_name)
  spanstep_internal_target(${target})
  target_compile_options(${target} PRIVATE $<$<CONFIG:>:-O2>) # A host that names no build type.
  set(includes $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_include_directories(${target} PUBLIC ${includes})
  target_compile_features(${target} INTERFACE cxx_std_20)
  set_target_properties(${target} PROPERTIES EXPORT_NAME ${name} DEFINE_SYMBOL ""
                        VERSION ${PROJECT_VERSION}
                        SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
                        ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  add_library(spanstep::${name} ALIAS ${target})

  add_library(${target}_c INTERFACE)
  set_target_properties(${target}_c PROPERTIES EXPORT_NAME ${c_name})
  target_include_directories(${target}_c INTERFACE ${includes})
  target_link_libraries(${target}_c INTERFACE $<LINK_ONLY:spanstep::${name}>)
  add_library(spanstep::${c_name} ALIAS ${target}_c)
endfunction()

# Compiles the sources once per instruction set, and adds the objects to `target`.
#
# The linker keeps one copy of a weak symbol, whatever flags it was compiled with. So Eigen and
# Highway get a namespace per instruction set, and the objects are always optimized, which inlines
# what is left of the standard library, and kept out of link-time optimization.
function(spanstep_add_kernels target)
  # A host may define these for its own Eigen and Highway.
  set(foreign EIGEN_USE_BLAS EIGEN_USE_LAPACKE EIGEN_USE_LAPACKE_STRICT EIGEN_USE_MKL_ALL
              EIGEN_USE_MKL_VML EIGEN_GEMM_THREADPOOL EIGEN_DEFAULT_TO_ROW_MAJOR EIGEN_DONT_VECTORIZE
              HWY_BASELINE_TARGETS HWY_DISABLED_TARGETS HWY_COMPILE_ALL_ATTAINABLE
              HWY_COMPILE_ONLY_SCALAR HWY_COMPILE_ONLY_EMU128)
  list(TRANSFORM foreign PREPEND -U)
  foreach(isa ${SPANSTEP_ISAS})
    set(objects ${target}_${isa})
    add_library(${objects} OBJECT ${ARGN})
    spanstep_internal_target(${objects})
    target_include_directories(${objects} SYSTEM PRIVATE ${SPANSTEP_EIGEN_DIR}
                               ${SPANSTEP_HIGHWAY_DIR})
    target_compile_definitions(${objects} PRIVATE SPANSTEP_ISA=${isa} NDEBUG
                               Eigen=spanstep_eigen_${isa} hwy=spanstep_hwy_${isa})
    # GCC 12 warns about the undefined lanes within its own AVX-512 intrinsics.
    target_compile_options(${objects} PRIVATE ${SPANSTEP_${isa}_FLAGS} ${foreign} -O2 -fno-lto
                           -fno-strict-aliasing
                           $<$<AND:$<CXX_COMPILER_ID:GNU>,$<STREQUAL:${isa},avx512>>:-Wno-uninitialized>)
    set_target_properties(${objects} PROPERTIES INTERPROCEDURAL_OPTIMIZATION OFF
                          UNITY_BUILD ${SPANSTEP_UNITY} UNITY_BUILD_MODE GROUP)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:${objects}>)
  endforeach()
endfunction()
