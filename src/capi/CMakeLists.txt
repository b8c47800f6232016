file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/blas.cpp$")
target_sources(slantile PRIVATE ${sources})

# Both shared libraries are linked from the static one's objects.
add_library(slantile_shared SHARED $<TARGET_OBJECTS:slantile>)
add_dependencies(slantile_shared slantile)
target_link_libraries(slantile_shared PRIVATE slantile)
target_include_directories(slantile_shared INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_compile_features(slantile_shared INTERFACE cxx_std_20)
# Before 1.0, each minor version may change the ABI.
set_target_properties(slantile_shared PROPERTIES OUTPUT_NAME slantile EXPORT_NAME slantile
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
slantile_exports(slantile_shared slantile.map)

add_library(slantile_blas SHARED blas.cpp)
add_library(slantile::blas ALIAS slantile_blas)
target_include_directories(slantile_blas PRIVATE ..)
target_link_libraries(slantile_blas PRIVATE slantile)
set_target_properties(slantile_blas PROPERTIES EXPORT_NAME blas)
slantile_exports(slantile_blas blas.map)
