cmake_minimum_required(VERSION 3.18)
project(binac_native LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# GCC's runtime is the one that torch has already loaded, so both use one thread pool. A second runtime would
# compete with it for the cores, or abort.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  find_package(OpenMP)
endif()

nanobind_add_module(_native NOMINSIZE module.cpp forest.cpp cpu/bindings.cpp cpu/decoder_bindings.cpp cpu/memory.cpp)

function(add_kernels name)
  add_library(${name} OBJECT cpu/kernels.cpp)
  target_compile_definitions(${name} PRIVATE KERNELS=${name}_kernels)
  target_compile_options(${name} PRIVATE ${ARGN})
  target_link_libraries(${name} PUBLIC $<TARGET_NAME_IF_EXISTS:OpenMP::OpenMP_CXX>)
  target_link_libraries(_native PRIVATE ${name})
endfunction()

# Portable first: where these objects share an inline function of the standard library, the linker keeps the first.
add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_kernels(avx2 -mavx2 -mfma)
  add_kernels(avx512 -mavx512f -mfma)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mavx512bf16 HAS_AVX512_BF16)  # since GCC 10 and Clang 9
  if(HAS_AVX512_BF16)
    add_kernels(avx512_bf16 -mavx512f -mavx512bw -mavx512bf16 -mfma)
    target_compile_definitions(_native PRIVATE HAS_AVX512_BF16)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION binac_kernels)
