# The CUDA and HIP modules. They stand apart from the CPU's, which so never needs a driver.
set(JAXOPS_GPU "auto" CACHE STRING "auto, none, or the toolchains that must be there: cuda, hip")
if(NOT JAXOPS_GPU MATCHES "^(auto|none|cuda|hip|cuda;hip|hip;cuda)$")
  message(FATAL_ERROR "JAXOPS_GPU must be auto, none, cuda, hip or cuda;hip, not `${JAXOPS_GPU}`.")
endif()

include(CheckLanguage)
file(GLOB gpu_sources CONFIGURE_DEPENDS ffi/gpu/*.cu ffi/ops/*/*.cu)

# Sets `found` to whether the module for `name` is to be built.
macro(find_toolchain name language)
  set(found OFF)
  set(required OFF)
  if("${name}" IN_LIST JAXOPS_GPU)
    set(required ON)
  endif()
  if(required OR JAXOPS_GPU STREQUAL "auto")
    check_language(${language})
    if(CMAKE_${language}_COMPILER)
      set(found ON)
    elseif(required)
      message(FATAL_ERROR "JAXOPS_GPU asks for ${name}, but no working ${language} compiler was "
        "found. Put one on the PATH, or set CMAKE_${language}_COMPILER.")
    endif()
  endif()
endmacro()

# Each module compiles its own copy of the list, since a source file has one language.
function(add_gpu_module name language)
  set(module _jaxops_${name})
  set(sources)
  foreach(source IN LISTS gpu_sources)
    file(RELATIVE_PATH path "${PROJECT_SOURCE_DIR}" "${source}")
    file(CONFIGURE OUTPUT "${name}/${path}" CONTENT "#include \"${source}\"\n")
    list(APPEND sources "${PROJECT_BINARY_DIR}/${name}/${path}")
  endforeach()
  set_source_files_properties(${sources} PROPERTIES LANGUAGE ${language})
  nanobind_add_module(${module} NOMINSIZE NB_SUPPRESS_WARNINGS
    ffi/gpu_module.cc ffi/common/call.cc ${sources})
  list(JOIN CMAKE_${language}_ARCHITECTURES ", " architectures)
  message(STATUS "jaxops: building the ${language} kernels for ${architectures}")
  set_target_properties(${module} PROPERTIES
    ${language}_STANDARD 17 ${language}_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY Static)
  target_include_directories(${module} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_include_directories(${module} SYSTEM PRIVATE "${JAXLIB_DIR}/include")
  target_compile_definitions(${module} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:JAXOPS_MODULE=${module}>"
    "$<$<COMPILE_LANGUAGE:CXX>:JAXOPS_ARCHITECTURES=\"${architectures}\">")
  target_compile_options(${module} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>" "$<$<COMPILE_LANGUAGE:${language}>:${ARGN}>")
  install(TARGETS ${module} LIBRARY DESTINATION .)
endfunction()

# The architectures of this machine's NVIDIA GPUs, or nothing.
function(find_local_cuda_architectures result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE text RESULT_VARIABLE status ERROR_QUIET)
  set(numbers)
  if(status EQUAL 0)
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" numbers "${text}")
    string(REPLACE "." "" numbers "${numbers}")
    list(REMOVE_DUPLICATES numbers)
  endif()
  set(${result} "${numbers}" PARENT_SCOPE)
endfunction()

find_toolchain(cuda CUDA)
if(found)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    find_local_cuda_architectures(local)
    # A plain number also embeds PTX, which the driver compiles for a newer chip.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
    if(local)
      set(CMAKE_CUDA_ARCHITECTURES ${local})
    endif()
  endif()
  enable_language(CUDA)
  list(JOIN warnings "," host_warnings)
  add_gpu_module(cuda CUDA -Xcompiler=${host_warnings} "$<$<BOOL:${JAXOPS_WERROR}>:-Werror=all-warnings>")
endif()

find_toolchain(hip HIP)
if(found)
  if(NOT DEFINED CMAKE_HIP_ARCHITECTURES)
    execute_process(COMMAND rocm_agent_enumerator OUTPUT_VARIABLE text ERROR_QUIET)
    string(REGEX MATCHALL "gfx[1-9][0-9a-f]+" CMAKE_HIP_ARCHITECTURES "${text}")
    list(REMOVE_DUPLICATES CMAKE_HIP_ARCHITECTURES)
    if(NOT CMAKE_HIP_ARCHITECTURES)
      set(CMAKE_HIP_ARCHITECTURES gfx90a gfx942 gfx1100)
    endif()
  endif()
  enable_language(HIP)
  add_gpu_module(hip HIP ${warnings} -fno-strict-aliasing)
endif()
