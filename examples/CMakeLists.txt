add_executable(linear_layer linear_layer.cpp)
target_link_libraries(linear_layer PRIVATE slantile)

if(SLANTILE_TESTS)
  enable_testing()
  add_test(NAME example.linear_layer COMMAND linear_layer)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX)
if(MPI_CXX_FOUND)
  add_executable(mpi_mlp mpi_mlp.cpp)
  target_link_libraries(mpi_mlp PRIVATE slantile MPI::MPI_CXX)
endif()
