cmake_minimum_required(VERSION 3.24)
project(pydsse LANGUAGES CXX)

option(PYDSSE_CUDA "Build the CUDA kernels where nvcc is found" ON)
option(PYDSSE_VECTORS "Use the compiler's vector types where it has them" ON)
option(PYDSSE_OPENMP "Use OpenMP where it is found" ON)
option(PYDSSE_WERROR "Treat warnings as errors" OFF)
option(PYDSSE_SANITISE "Build with the address and undefined-behaviour sanitisers" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${PYDSSE_WERROR})

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

if(PYDSSE_CUDA)
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(PYDSSE_CUDA AND CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # The driver compiles this for the GPU at hand, Turing or later, and caches the result.
    set(CMAKE_CUDA_ARCHITECTURES 75-virtual)
  endif()
  enable_language(CUDA)
endif()

if(NOT MSVC)
  # Tiles view arrays of complex numbers as arrays of real ones.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fno-math-errno;-fno-strict-aliasing;-ffp-contract=fast>")
endif()

if(PYDSSE_SANITISE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -O1 -g1)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=address,undefined)
endif()

# NO_EXTRAS: link-time optimisation could move code from one instruction set into another.
pybind11_add_module(_native NO_EXTRAS
  csrc/bind/module.cpp csrc/bind/current.cpp csrc/bind/power_flow.cpp csrc/bind/estimate.cpp csrc/bind/chains.cpp
  csrc/tables/ordering.cpp csrc/cpu/launch.cpp csrc/cpu/threads.cpp)
find_package(Threads REQUIRED)
target_link_libraries(_native PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _native DESTINATION pydsse/physics)

function(add_variant name vector_bytes)
  add_library(${name} OBJECT csrc/cpu/variant.cpp)
  target_compile_definitions(${name} PRIVATE PYDSSE_VARIANT=${name} PYDSSE_VECTOR_BYTES=${vector_bytes})
  # Vectors never pass from one variant to another, so their calling conventions may differ.
  target_compile_options(${name} PRIVATE ${ARGN} $<$<CXX_COMPILER_ID:Clang,AppleClang>:-Wno-psabi>)
  target_link_libraries(_native PRIVATE ${name})
  string(TOUPPER ${name} upper)
  target_compile_definitions(_native PRIVATE PYDSSE_HAS_${upper})
endfunction()

add_variant(scalar 0)
if(PYDSSE_VECTORS AND NOT MSVC)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    add_variant(avx2 32 -mavx2 -mfma)
    # Under the sanitisers each variant takes over a minute to build, so they get the one that any test machine runs.
    if(NOT PYDSSE_SANITISE)
      add_variant(avx512 64 -mavx512f -mavx512dq -mfma)
      add_variant(baseline 16)
    endif()
  else()
    add_variant(baseline 16)
  endif()
endif()

if(PYDSSE_OPENMP)
  find_package(OpenMP COMPONENTS CXX)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(_native PRIVATE OpenMP::OpenMP_CXX)
  endif()
endif()

if(CMAKE_CUDA_COMPILER_LOADED)
  target_sources(_native PRIVATE csrc/cuda/launch.cu)
  target_compile_definitions(_native PRIVATE PYDSSE_CUDA)
  set_target_properties(_native PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
  if(NOT MSVC)
    target_compile_options(_native PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
  endif()
else()
  message(STATUS "pydsse: building without CUDA")
endif()
