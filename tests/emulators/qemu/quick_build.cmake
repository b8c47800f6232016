# Shortens the `aarch64` preset's build. The NEON kernels are optimised as in a release, because they
# are what the build tests. All other files use the preset's -O1 and precompiled standard headers.
function(slantile_quick_build)
  target_precompile_headers(slantile PRIVATE
    <algorithm> <array> <atomic> <functional> <memory> <optional> <span> <sstream> <vector>)
  file(GLOB kernels ${PROJECT_SOURCE_DIR}/src/cpu/simd/arm/neon*.cpp)
  set_property(SOURCE ${kernels} DIRECTORY src APPEND PROPERTY COMPILE_OPTIONS -O3)
  set_property(SOURCE ${kernels} DIRECTORY src PROPERTY SKIP_PRECOMPILE_HEADERS ON)
endfunction()
cmake_language(DEFER CALL slantile_quick_build)
