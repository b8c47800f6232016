# Sets `slantile_with_cuda` to whether the CUDA back end is built. The top CMakeLists.txt includes
# this file, because CMake requires a language to be enabled there.
if(DEFINED ENV{SLANTILE_CUDA})
  set(cuda_default "$ENV{SLANTILE_CUDA}")
else()
  set(cuda_default AUTO)
endif()
set(SLANTILE_CUDA ${cuda_default} CACHE STRING
    "ON; OFF; AUTO: if nvcc and a GPU are found; CHECK: for the tests, but not in the library")
set(SLANTILE_CUDA_ARCHITECTURES "" CACHE STRING
    "Targets of the general kernels. Default: sm_80, sm_90, sm_100, sm_120 and PTX")

set(slantile_with_cuda ${SLANTILE_CUDA})
if(SLANTILE_CUDA STREQUAL "AUTO")
  set(slantile_with_cuda OFF)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET TIMEOUT 30)
  if(capabilities MATCHES "(^|\n)([89]|[1-9][0-9])\\.[0-9]" AND NOT CMAKE_CROSSCOMPILING)
    include(CheckLanguage)
    check_language(CUDA)
    if(CMAKE_CUDA_COMPILER)
      execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_version)
      if(nvcc_version MATCHES "release (1[2-9]|[2-9][0-9])\\.")
        set(slantile_with_cuda ON)
      endif()
    endif()
  endif()
endif()
if(NOT slantile_with_cuda)
  return()
endif()

set(CMAKE_CUDA_ARCHITECTURES 80)  # for CMake's own test of the compiler
enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "nvcc is ${CMAKE_CUDA_COMPILER_VERSION}; slantile needs 12 or later")
endif()
find_package(CUDAToolkit REQUIRED)
# Before 3.25.2, CMake does not know nvcc's flag for C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)

# slantile_cuda_objects(NAME ARCHITECTURES SOURCES...) compiles with nvcc, for the default
# architectures if that list is empty.
function(slantile_cuda_objects name architectures)
  add_library(${name} OBJECT EXCLUDE_FROM_ALL ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  # As on the CPU, the compiler may not fuse multiply-adds of its own. Warning 554 objects to the
  # operators that convert a view to a const view.
  set(options --expt-relaxed-constexpr --fmad=false -diag-suppress=554 -Xcompiler=-fvisibility=hidden
              -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  if(SLANTILE_WERROR OR SLANTILE_CUDA STREQUAL "CHECK")
    list(APPEND options -Werror=all-warnings -Xptxas=--warning-as-error)
  endif()
  if(NOT architectures)
    # All the machine code comes from one PTX, which halves the time that each target takes.
    set(architectures OFF)
    set(codes compute_80 sm_80 sm_90)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
      list(APPEND codes sm_100 sm_120)
    endif()
    list(TRANSFORM codes PREPEND --generate-code=arch=compute_80,code=)
    list(APPEND options ${codes})
  endif()
  set_target_properties(${name} PROPERTIES COMPILE_OPTIONS "${options}"
                        CUDA_ARCHITECTURES "${architectures}" EXPORT_COMPILE_COMMANDS OFF)
endfunction()
