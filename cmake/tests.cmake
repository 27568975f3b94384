# The C++ tests, which sit beside the code that they test. They run on the CPU.
include(FetchContent)
FetchContent_Declare(GTest
  GIT_REPOSITORY https://github.com/google/googletest.git
  GIT_TAG v1.15.2
  FIND_PACKAGE_ARGS)
set(INSTALL_GTEST OFF)
FetchContent_MakeAvailable(GTest)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS src/*_test.cc)
add_executable(tokenyard_tests EXCLUDE_FROM_ALL ${test_sources})
target_include_directories(tokenyard_tests PRIVATE src)
# They take longer to optimise than to run.
target_compile_options(tokenyard_tests PRIVATE -O0)
target_precompile_headers(tokenyard_tests PRIVATE <future> <random> <gtest/gtest.h>)
target_link_libraries(tokenyard_tests PRIVATE tokenyard GTest::gtest_main)
target_compile_definitions(tokenyard_tests PRIVATE $<TARGET_PROPERTY:tokenyard,COMPILE_DEFINITIONS>)
