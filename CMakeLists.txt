# Earlier versions do not all know how to ask nvcc for C++20. pip fetches a newer one if it must.
cmake_minimum_required(VERSION 3.26)
file(STRINGS include/tokenyard.h version REGEX "^#define TY_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
project(tokenyard VERSION ${version} LANGUAGES CXX)

set(TOKENYARD_CUDA AUTO CACHE STRING "Build the GPU back end: ON, OFF, or AUTO (if there is a CUDA toolkit)")
set(TOKENYARD_ARCHITECTURES all CACHE STRING "The GPUs to compile for: all, native, or a list such as 80;90a")
set(TOKENYARD_SANITIZE "" CACHE STRING "Sanitizers for the host code, such as thread or address,undefined")
option(TOKENYARD_TESTS "Build the C++ tests" OFF)
option(TOKENYARD_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
if(TOKENYARD_SANITIZE)
  add_compile_options(-fsanitize=${TOKENYARD_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${TOKENYARD_SANITIZE})
endif()

include(cmake/dependencies.cmake)

# What needs CUDA lies in folders with these names.
set(gpu_folders "/(cuda|tma|sm80|sm90|nvshmem)/")
file(GLOB_RECURSE sources RELATIVE "${PROJECT_SOURCE_DIR}" CONFIGURE_DEPENDS src/*.cc src/*.cu)
list(FILTER sources EXCLUDE REGEX "_test\\.cc$|/fake_driver/")
set(cpu_sources ${sources})
list(FILTER cpu_sources EXCLUDE REGEX "${gpu_folders}")
set(gpu_sources ${sources})
list(FILTER gpu_sources INCLUDE REGEX "${gpu_folders}")

add_library(tokenyard STATIC ${cpu_sources})
add_library(tokenyard::tokenyard ALIAS tokenyard)
target_compile_features(tokenyard PUBLIC cxx_std_20)
target_include_directories(tokenyard PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" PRIVATE src)
target_link_libraries(tokenyard PRIVATE $<BUILD_LOCAL_INTERFACE:tokenyard_blas> Threads::Threads)
target_compile_options(tokenyard PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")
set_target_properties(tokenyard PROPERTIES COMPILE_WARNING_AS_ERROR ${TOKENYARD_WERROR})
# Most of a source file's compile time goes on these.
target_precompile_headers(tokenyard PRIVATE <algorithm> <atomic> <chrono> <cmath> <functional> <future> <map> <memory>
  <mutex> <optional> <set> <sstream> <string> <thread> <variant> <vector>)

# ThreadSanitizer cannot see the synchronisation inside OpenMP's runtime.
if(NOT TOKENYARD_SANITIZE MATCHES thread)
  find_package(OpenMP REQUIRED COMPONENTS CXX)
  target_link_libraries(tokenyard PRIVATE $<BUILD_LOCAL_INTERFACE:OpenMP::OpenMP_CXX>)
endif()

include(cmake/cuda.cmake)
if(SKBUILD)
  include(cmake/python.cmake)
endif()
if(PROJECT_IS_TOP_LEVEL)
  include(cmake/package.cmake)
endif()
if(TOKENYARD_TESTS)
  include(cmake/tests.cmake)
endif()
