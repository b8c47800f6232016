option(SLANTILE_OPENMP "Take workers from OpenMP, rather than start threads for each call" ON)

add_library(slantile STATIC
  base/buffer.cpp
  base/names.cpp
  cpu/code_product.cpp
  cpu/dispatch.cpp
  cpu/driver.cpp
  cpu/encoder.cpp
  cpu/flat_planner.cpp
  cpu/flat_quant.cpp
  cpu/float_product.cpp
  cpu/isa/portable.cpp
  cpu/isa/portable_quant.cpp
  cpu/machine.cpp
  cpu/pair_product.cpp
  cpu/parallel.cpp
  cpu/planner.cpp
  cpu/processor.cpp
  dist/all_gather.cpp
  dist/call.cpp
  dist/cpu_device.cpp
  dist/reduce.cpp
  dist/rounds.cpp
  dist/terms.cpp
  ops/ceiling.cpp
  ops/dot.cpp
  ops/masked.cpp
  ops/matmul.cpp
  ops/overlap.cpp
  ops/pack.cpp
  ops/planning.cpp
  ops/product_checks.cpp
  ops/quant.cpp
  ops/quant_checks.cpp
  ops/rehearsal.cpp
  ops/runtime.cpp
  ops/tile_order.cpp
  ops/validate.cpp
  ops/validity.cpp
  schedule/chunks.cpp
  schedule/waves.cpp
  tune/plan_cache.cpp
  tune/race.cpp
)
add_library(slantile::slantile ALIAS slantile)
target_include_directories(slantile PUBLIC ${PROJECT_SOURCE_DIR}/include PRIVATE .)
target_compile_features(slantile PUBLIC cxx_std_20)
target_compile_definitions(slantile PRIVATE SLANTILE_VERSION="${PROJECT_VERSION}")
set_target_properties(slantile PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)

# Only these files are built with wide instructions, and each exports nothing but its table.
function(slantile_isa file)
  target_sources(slantile PRIVATE ${file})
  set_source_files_properties(${file} PROPERTIES COMPILE_OPTIONS "${ARGN}")
endfunction()

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  slantile_isa(cpu/isa/avx2.cpp ${avx2})
  slantile_isa(cpu/isa/avx512.cpp ${avx512})
  slantile_isa(cpu/isa/avx2_quant.cpp ${avx2})
  slantile_isa(cpu/isa/avx_vnni_quant.cpp ${avx2} -mavxvnni)
  slantile_isa(cpu/isa/avx512_quant.cpp ${avx512})
  slantile_isa(cpu/isa/avx512_vnni_quant.cpp ${avx512} -mavx512vnni)
  slantile_isa(cpu/isa/avx512_bf16.cpp ${avx512} -mavx512bf16)
  slantile_isa(cpu/isa/amx.cpp ${avx512} -mavx512bf16)
  slantile_isa(cpu/isa/amx_quant.cpp ${avx512} -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  # g++ would hoist a tile's loads before it gives out registers, and then spill the sums.
  set(neon $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  slantile_isa(cpu/isa/neon.cpp ${neon})
  slantile_isa(cpu/isa/neon_quant.cpp ${neon})
  slantile_isa(cpu/isa/neon_dotprod_quant.cpp ${neon} -march=armv8.2-a+dotprod)
  slantile_isa(cpu/isa/neon_i8mm_quant.cpp ${neon} -march=armv8.2-a+dotprod+i8mm)
endif()

add_subdirectory(capi)
add_subdirectory(cuda)
if(slantile_with_cuda AND NOT SLANTILE_CUDA STREQUAL "CHECK")
  target_link_libraries(slantile PRIVATE slantile_cuda)
else()
  target_sources(slantile PRIVATE ops/cuda/absent.cpp)
endif()

find_package(Threads REQUIRED)
target_link_libraries(slantile PRIVATE Threads::Threads)
if(SLANTILE_OPENMP)
  find_package(OpenMP)
  if(OpenMP_CXX_FOUND)
    target_link_libraries(slantile PRIVATE OpenMP::OpenMP_CXX)
  else()
    message(WARNING "No OpenMP: threads will start for each call, which slows small products")
  endif()
endif()
