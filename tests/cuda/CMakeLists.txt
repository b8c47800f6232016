if(slantile_with_cuda)
  add_executable(slantile_cuda_probe EXCLUDE_FROM_ALL probe/probe.cpp)
  target_link_libraries(slantile_cuda_probe PRIVATE slantile)
  if(SLANTILE_CUDA STREQUAL "CHECK")
    target_link_libraries(slantile_cuda_probe PRIVATE slantile_cuda)
  endif()
  # runtime.cu holds no kernel, so a host compiler can build it against a mock of CUDA's runtime.
  find_package(GTest REQUIRED)
  add_executable(slantile_cuda_runtime_tests EXCLUDE_FROM_ALL probe/runtime_test.cpp)
  target_include_directories(slantile_cuda_runtime_tests PRIVATE
                             ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
  target_include_directories(slantile_cuda_runtime_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_link_libraries(slantile_cuda_runtime_tests PRIVATE GTest::gtest_main)
  add_dependencies(slantile_cuda_probe slantile_cuda_runtime_tests)
endif()

# The emulator's fibers are x86-64 assembly.
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64")
  return()
endif()

# The back end's own sources as plain C++. The emulator's ptx.hpp is found before the real one. Its
# objects are linked ahead of the library, and so replace that part of it.
get_directory_property(back_end DIRECTORY ${PROJECT_SOURCE_DIR}/src/cuda DEFINITION kernels)
list(TRANSFORM back_end PREPEND ${PROJECT_SOURCE_DIR}/src/cuda/)
set_source_files_properties(${back_end} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS -Og)
set(machine ../emulators/cuda/instructions.cpp ../emulators/cuda/machine.cpp ../emulators/cuda/shared_memory.cpp)
set_source_files_properties(${machine} PROPERTIES COMPILE_OPTIONS
  "-O2;-ftree-vectorize;-fno-sanitize=all;-fcf-protection=none")
add_library(slantile_cuda_emulator OBJECT EXCLUDE_FROM_ALL ${back_end} ${machine} ../emulators/cuda/runtime.cpp)
target_include_directories(slantile_cuda_emulator PUBLIC ../emulators/cuda .. . ${PROJECT_SOURCE_DIR}/src)
target_sources(slantile_cuda_emulator INTERFACE $<TARGET_OBJECTS:slantile_cuda_host>)
target_link_libraries(slantile_cuda_emulator PUBLIC slantile)

if(SLANTILE_PYTHON)
  # The extension's own objects, on the emulator. tests/cuda/python/conftest.py loads it.
  add_library(slantile_cuda_emulator_core MODULE EXCLUDE_FROM_ALL $<TARGET_OBJECTS:_core>)
  get_target_property(core_libraries _core LINK_LIBRARIES)
  list(FILTER core_libraries INCLUDE REGEX "^nanobind")
  target_link_libraries(slantile_cuda_emulator_core PRIVATE slantile_cuda_emulator ${core_libraries})
  set_target_properties(slantile_cuda_emulator_core PROPERTIES PREFIX "" OUTPUT_NAME _core)
endif()

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
set_source_files_properties(${test_sources} PROPERTIES COMPILE_OPTIONS -O0)
add_executable(slantile_cuda_emulator_tests EXCLUDE_FROM_ALL ${test_sources}
  "$<FILTER:$<TARGET_OBJECTS:slantile_test_objects>,EXCLUDE,/main\\.cpp>")
add_dependencies(slantile_cuda_emulator_tests slantile_test_objects)
target_include_directories(slantile_cuda_emulator_tests PRIVATE ../cpp)
if(NOT SLANTILE_GTEST_SOURCE)
  find_package(GTest REQUIRED)
endif()
target_link_libraries(slantile_cuda_emulator_tests PRIVATE slantile_cuda_emulator GTest::gtest)
# redirect.cpp defines the CPU's operators too, and comes first.
target_link_options(slantile_cuda_emulator_tests PRIVATE LINKER:--allow-multiple-definition)
