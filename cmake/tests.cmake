# The C++ tests, which sit beside the code that they test. They run on the CPU.
include(FetchContent)
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.15.2
  FIND_PACKAGE_ARGS)
set(INSTALL_GTEST OFF)
FetchContent_MakeAvailable(GTest)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS src/*_test.cc)
list(FILTER test_sources EXCLUDE REGEX /fake_driver/)
add_executable(tokenyard_tests EXCLUDE_FROM_ALL ${test_sources})
target_include_directories(tokenyard_tests PRIVATE src)
# They take longer to optimise than to run.
target_compile_options(tokenyard_tests PRIVATE -O0)
target_precompile_headers(tokenyard_tests PRIVATE <future> <random> <gtest/gtest.h>)
target_link_libraries(tokenyard_tests PRIVATE tokenyard GTest::gtest_main)
target_compile_definitions(tokenyard_tests PRIVATE $<TARGET_PROPERTY:tokenyard,COMPILE_DEFINITIONS>)

# The GPU back end's set-up, on a fake driver. Its functions come first, so they take the place of CUDA's.
if(TARGET tokenyard_portable_kernels)
  file(GLOB fake_driver CONFIGURE_DEPENDS src/transport/cuda/fake_driver/*.cc)
  add_executable(tokenyard_driver_tests EXCLUDE_FROM_ALL ${fake_driver})
  target_include_directories(tokenyard_driver_tests PRIVATE src)
  target_compile_options(tokenyard_driver_tests PRIVATE -O0)
  target_link_libraries(tokenyard_driver_tests PRIVATE tokenyard CUDA::cudart_static GTest::gtest_main)
  target_link_options(tokenyard_driver_tests PRIVATE LINKER:--allow-multiple-definition,--wrap=dlopen,--wrap=dlsym)
  add_dependencies(tokenyard_tests tokenyard_driver_tests)
endif()
