add_executable(linear_layer linear_layer.cpp)
target_link_libraries(linear_layer PRIVATE slantile)

if(SLANTILE_TESTS)
  enable_testing()
  add_test(NAME example.linear_layer COMMAND linear_layer)
endif()
