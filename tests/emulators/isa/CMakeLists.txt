if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  return()
endif()

# The C++ tests' own objects, on an emulated processor. These files are linked ahead of the library,
# and so replace those parts of it.
set(wide -mavx2 -mfma -mf16c -Wno-psabi)
set_source_files_properties(instructions.cpp PROPERTIES COMPILE_OPTIONS "${wide}")
set_source_files_properties(kernels.cpp PROPERTIES COMPILE_OPTIONS "${wide};-Og")
set_source_files_properties(emulator_test.cpp PROPERTIES COMPILE_OPTIONS -O0)
add_executable(slantile_isa_emulator_tests EXCLUDE_FROM_ALL
  instructions.cpp kernels.cpp emulator_test.cpp detect.cpp)
target_include_directories(slantile_isa_emulator_tests PRIVATE ../../cpp ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(slantile_isa_emulator_tests PRIVATE slantile_test_objects)

# check_code.py compiles this itself. The target gives clang-tidy its flags.
add_library(slantile_traps OBJECT EXCLUDE_FROM_ALL traps.cpp)
target_include_directories(slantile_traps PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
