cmake_minimum_required(VERSION 3.24)
project(jaxops LANGUAGES CXX)

option(JAXOPS_WERROR "Treat compiler warnings as errors" OFF)
option(JAXOPS_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
option(JAXOPS_AVX2 "On x86-64, build the AVX2 variant" ON)
option(JAXOPS_AVX512 "On x86-64, build the AVX-512 variant" ON)
option(JAXOPS_WIDE_VARIANT "Add a test variant with AVX-512's tiles in portable code" OFF)
option(JAXOPS_TEST_KERNELS "Add the kernels of tests/kernels" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(
  COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

set(warnings -Wall -Wextra -Wshadow)
if(JAXOPS_WERROR)
  list(APPEND warnings -Werror)
endif()
add_library(settings INTERFACE)
target_include_directories(settings INTERFACE "${PROJECT_SOURCE_DIR}")
target_compile_options(settings INTERFACE ${warnings})
if(JAXOPS_SANITIZE)
  set(sanitize -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_compile_options(settings INTERFACE ${sanitize} -g1 -O1)
  target_link_options(settings INTERFACE ${sanitize})
  target_compile_definitions(settings INTERFACE JAXOPS_SANITIZE)
endif()

set(kernel_folders ffi/ops/*)
if(JAXOPS_TEST_KERNELS)
  list(APPEND kernel_folders tests/kernels)
  add_compile_definitions(JAXOPS_WITH_TEST_KERNELS)
endif()

# The module is top-level, not inside the package, so that it is still found when a checkout's
# `jaxops/` shadows the installed one.
nanobind_add_module(_jaxops_cpu STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  ffi/module.cc ffi/common/call.cc ffi/cpu/context.cc)
target_include_directories(_jaxops_cpu SYSTEM PRIVATE "${JAXLIB_DIR}/include")
target_link_libraries(_jaxops_cpu PRIVATE settings)
install(TARGETS _jaxops_cpu LIBRARY DESTINATION .)

# Every kernel is compiled once per instruction set, into a namespace of that name.
list(TRANSFORM kernel_folders APPEND /cpu*.cc OUTPUT_VARIABLE patterns)
file(GLOB kernel_sources CONFIGURE_DEPENDS ${patterns} ffi/cpu/*.cc)
list(FILTER kernel_sources EXCLUDE REGEX "/context.cc$")
function(add_variant name)
  add_library(${name} OBJECT ${kernel_sources})
  target_compile_definitions(${name} PRIVATE JAXOPS_VARIANT=${name})
  target_compile_options(${name} PRIVATE -ffp-contract=fast -fno-math-errno ${ARGN})
  target_link_libraries(${name} PRIVATE settings)
  target_link_libraries(_jaxops_cpu PRIVATE ${name})
  string(TOUPPER ${name} upper)
  target_compile_definitions(_jaxops_cpu PRIVATE JAXOPS_HAS_${upper})
endfunction()

add_variant(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  if(JAXOPS_AVX2)
    add_variant(avx2 -mavx2 -mfma -mf16c)
  endif()
  if(JAXOPS_AVX512)
    add_variant(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_variant(neon -DJAXOPS_NEON)
endif()
if(JAXOPS_WIDE_VARIANT)
  add_variant(wide -DJAXOPS_WIDE -Wno-psabi)
endif()

include(ffi/gpu/modules.cmake)
