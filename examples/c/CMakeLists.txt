cmake_minimum_required(VERSION 3.20)
project(tokenyard_c_example LANGUAGES C)

set(TOKENYARD_TARGET tokenyard::tokenyard CACHE STRING "Or tokenyard::c, the shared library")
find_package(tokenyard CONFIG REQUIRED)
find_package(Threads REQUIRED)

add_executable(layer layer.c)
set_target_properties(layer PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(layer PRIVATE ${TOKENYARD_TARGET} Threads::Threads m)

if(tokenyard_CUDA_VERSION)
  target_compile_definitions(layer PRIVATE WITH_CUDA)
  target_link_libraries(layer PRIVATE CUDA::cudart_static)
endif()
