cmake_minimum_required(VERSION 3.18...4.0)
project(restride LANGUAGES CXX)

option(RESTRIDE_RUNNER "Build tests/kernel/native/runner.cpp instead of the Python module" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# The kernels unroll their own loops, so -O3 adds only time to the build.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(NATIVE ${PROJECT_SOURCE_DIR}/server/restride_server/kernel/native)
set(WARNINGS -Wall -Wextra)
find_package(Threads REQUIRED)

add_library(executor STATIC
  ${NATIVE}/axes.cpp
  ${NATIVE}/banded.cpp
  ${NATIVE}/bounds.cpp
  ${NATIVE}/caster.cpp
  ${NATIVE}/codecs.cpp
  ${NATIVE}/machine.cpp
  ${NATIVE}/microkernel.cpp
  ${NATIVE}/nonfinite.cpp
  ${NATIVE}/patterns.cpp
  ${NATIVE}/pool.cpp
  ${NATIVE}/program.cpp
  ${NATIVE}/schedule.cpp
  ${NATIVE}/tiled.cpp
  ${NATIVE}/tiling.cpp
  ${NATIVE}/walked.cpp
  ${NATIVE}/workspace.cpp
)
target_include_directories(executor PUBLIC ${NATIVE})
target_compile_options(executor PRIVATE ${WARNINGS})
target_link_libraries(executor PUBLIC Threads::Threads)

# The kernels are compiled once for each instruction set, and machine.cpp picks one at run time.
function(add_kernels file path lanes)
  add_library(${file}_${path} OBJECT ${NATIVE}/simd/${file}.cpp)
  target_compile_definitions(${file}_${path} PRIVATE RESTRIDE_PATH=${path} RESTRIDE_LANES=${lanes})
  # A fused multiply-add would make a scaled cast, or a code, depend on the processor.
  target_compile_options(${file}_${path} PRIVATE ${WARNINGS} -ffp-contract=off ${ARGN})
  target_sources(executor PRIVATE $<TARGET_OBJECTS:${file}_${path}>)
endfunction()

add_kernels(kernels portable 1)
# GCC warns of how vectors wider than a register are passed, even to functions that are always inlined.
add_kernels(codec_kernels portable 1 -Wno-psabi)

# The compiler is asked, because CMake's idea of the processor is wrong when macOS builds for its other one.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TARGETS_X86_64)
if(TARGETS_X86_64)
  target_compile_definitions(executor PRIVATE RESTRIDE_X86_PATHS)
  set(AVX2 -mavx2 -mf16c)
  # GCC 12 warns of its own intrinsics' undefined vectors.
  set(AVX512 -mavx512f -mavx512bw -mavx512vl "$<$<CXX_COMPILER_ID:GNU>:-Wno-uninitialized;-Wno-maybe-uninitialized>")
  add_kernels(kernels avx2 2 ${AVX2})
  add_kernels(kernels avx512 4 ${AVX512})
  add_kernels(codec_kernels avx2 2 ${AVX2})
  add_kernels(codec_kernels avx512 4 ${AVX512})
  add_kernels(line_kernels avx2 2 ${AVX2})
  add_kernels(line_kernels avx512 4 ${AVX512} -mavx512vbmi)
endif()

if(RESTRIDE_RUNNER)
  add_executable(runner tests/kernel/native/runner.cpp)
  target_compile_options(runner PRIVATE ${WARNINGS})
  target_link_libraries(runner PRIVATE executor)
else()
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module NumPy)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native ${NATIVE}/call_cache.cpp ${NATIVE}/module.cpp)
  target_link_libraries(_native PRIVATE executor Python::NumPy)
  install(TARGETS _native LIBRARY DESTINATION restride_server/kernel)
endif()
