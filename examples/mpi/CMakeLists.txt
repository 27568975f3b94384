cmake_minimum_required(VERSION 3.20)
project(tokenyard_mpi_example LANGUAGES CXX)

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED)
find_package(Threads REQUIRED)
find_package(tokenyard CONFIG REQUIRED)

add_executable(layer layer.cc)
target_link_libraries(layer PRIVATE tokenyard::tokenyard MPI::MPI_CXX Threads::Threads)

if(tokenyard_CUDA_VERSION)
  target_compile_definitions(layer PRIVATE WITH_CUDA)
  target_link_libraries(layer PRIVATE CUDA::cudart_static)
endif()
