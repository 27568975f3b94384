# What `cmake --install` gives C and C++ programs. A wheel has none of it, so pip's build folder builds and
# installs it only when asked for the target tokenyard_c and the component `package`.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

if(SKBUILD)
  set(on_request EXCLUDE_FROM_ALL)
endif()
set(component COMPONENT package ${on_request})
set(config_folder "${CMAKE_INSTALL_LIBDIR}/cmake/tokenyard")
# For libraries that only tokenyard loads, so that a program's search path gains no others.
set(private_folder "${CMAKE_INSTALL_LIBDIR}/tokenyard")

# The C interface alone, for other languages to load.
add_library(tokenyard_c SHARED ${on_request} include/tokenyard.h)
target_link_libraries(tokenyard_c PRIVATE "$<LINK_LIBRARY:WHOLE_ARCHIVE,tokenyard>")
target_link_options(tokenyard_c PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_LIST_DIR}/exports.map")
set_target_properties(tokenyard_c PROPERTIES
  EXPORT_NAME c
  LINKER_LANGUAGE CXX
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}
  INSTALL_RPATH "$ORIGIN/tokenyard")

# The runtimes of the compiler that built the library. A project with no C++ of its own could not find them.
set(runtimes ${OpenMP_CXX_LIB_NAMES} ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
list(REMOVE_ITEM runtimes c gcc gcc_s)
list(REMOVE_DUPLICATES runtimes)

if(TARGET tokenyard_nvshmem)
  install(TARGETS tokenyard_nvshmem LIBRARY DESTINATION "${private_folder}" ${component})
  install(FILES ${nvshmem_licence} DESTINATION "${private_folder}/nvshmem" ${component})
  set(has_plugin TRUE)
endif()
if(openblas_package)
  install(FILES ${openblas_files} DESTINATION "${private_folder}" ${component})
  set(has_openblas TRUE)
endif()
if(TARGET tokenyard_gemm_kernels)
  set(cuda_version ${CUDAToolkit_VERSION_MAJOR}.${CUDAToolkit_VERSION_MINOR})
endif()

install(TARGETS tokenyard tokenyard_c EXPORT tokenyard
  ARCHIVE ${component}
  LIBRARY ${component}
  INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/ TYPE INCLUDE ${component})
install(FILES LICENSE TYPE DOC ${component})
install(EXPORT tokenyard NAMESPACE tokenyard:: FILE tokenyard-targets.cmake DESTINATION "${config_folder}" ${component})
configure_package_config_file(cmake/tokenyard-config.cmake.in package/tokenyard-config.cmake
  INSTALL_DESTINATION "${config_folder}" PATH_VARS private_folder NO_SET_AND_CHECK_MACRO)
write_basic_package_version_file(package/tokenyard-config-version.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY "${PROJECT_BINARY_DIR}/package/" DESTINATION "${config_folder}" ${component})
