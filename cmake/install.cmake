# `cmake --install`: the shared libraries, the headers, and files for find_package and pkg-config.
# None of them names the prefix, so the installed tree can be moved.
include(CMakePackageConfigHelpers)

install(TARGETS slantile_shared slantile_blas EXPORT slantile)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/slantile TYPE INCLUDE)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/slantile)
install(EXPORT slantile NAMESPACE slantile:: FILE slantile-config.cmake DESTINATION ${package_dir})
write_basic_package_version_file(slantile-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/slantile-config-version.cmake DESTINATION ${package_dir})

file(RELATIVE_PATH includes_from_pkgconfig ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/slantile.pc.in slantile.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/slantile.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
