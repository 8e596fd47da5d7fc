# The CUDA and HIP modules. They stand apart from the CPU's, which so never needs a driver.
set(JAXOPS_GPU "" CACHE STRING "auto, none, or the modules that must be built: cuda, hip")

include(CheckLanguage)
list(TRANSFORM kernel_folders APPEND /*.cu OUTPUT_VARIABLE patterns)
file(GLOB gpu_sources CONFIGURE_DEPENDS ffi/gpu/*.cu ${patterns})

# A compiler that was not found last time is looked for again.
foreach(language CUDA HIP)
  if(NOT CMAKE_${language}_COMPILER)
    unset(CMAKE_${language}_COMPILER CACHE)
  endif()
endforeach()

# Sets `cuda_*` and `hip_*` for the modules that are wanted.
execute_process(
  COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/ffi/build_backend/jaxops_toolchains.py"
    "JAXOPS_GPU=${JAXOPS_GPU}" "CMAKE_CUDA_COMPILER=${CMAKE_CUDA_COMPILER}"
    "CMAKE_CUDA_ARCHITECTURES=${CMAKE_CUDA_ARCHITECTURES}"
    "CMAKE_HIP_ARCHITECTURES=${CMAKE_HIP_ARCHITECTURES}"
  OUTPUT_VARIABLE plan COMMAND_ERROR_IS_FATAL ANY)
cmake_language(EVAL CODE "${plan}")

# Stops a build that asked for the module, and warns any other.
function(give_up language is_required problem)
  set(severity WARNING)
  if(is_required)
    set(severity FATAL_ERROR)
  endif()
  message(${severity} "The ${language} kernels cannot be built: ${problem}.")
endfunction()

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
  nanobind_add_module(${module} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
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

if(cuda_problem)
  give_up(CUDA ${cuda_is_required} "${cuda_problem}")
elseif(cuda_compiler)
  # Given in this way, the compiler is tried out, and one that fails need not stop the build.
  set(ENV{CUDACXX} "${cuda_compiler}")
  set(ENV{CUDAFLAGS} "$ENV{CUDAFLAGS} ${cuda_flags}")
  set(CMAKE_CUDA_ARCHITECTURES "${cuda_architectures}")
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    enable_language(CUDA)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
      message(FATAL_ERROR "The CUDA kernels need nvcc 12 or later, not ${CMAKE_CUDA_COMPILER_VERSION}.")
    endif()
    list(JOIN warnings "," host_warnings)
    add_gpu_module(cuda CUDA -Xcompiler=${host_warnings}
      "$<$<BOOL:${JAXOPS_WERROR}>:-Werror=all-warnings>")
  else()
    give_up(CUDA ${cuda_is_required} "${cuda_compiler} does not work with this C++ compiler")
  endif()
endif()

if(hip_architectures)
  set(CMAKE_HIP_ARCHITECTURES "${hip_architectures}")
  check_language(HIP)
  if(CMAKE_HIP_COMPILER)
    enable_language(HIP)
    add_gpu_module(hip HIP ${warnings} -fno-strict-aliasing -munsafe-fp-atomics)
    set_target_properties(_jaxops_hip PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  else()
    give_up(HIP ${hip_is_required} "no HIP compiler works. Install ROCm, or set CMAKE_HIP_COMPILER")
  endif()
endif()
