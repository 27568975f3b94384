# The NVSHMEM plug-in, if there is an NVSHMEM to link it with. The Python package's is for CUDA 13.
if(NOT NVSHMEM_DIR AND CUDAToolkit_VERSION_MAJOR EQUAL 13)
  find_python_package(nvidia.nvshmem NVSHMEM_DIR)
endif()
if(NOT EXISTS "${NVSHMEM_DIR}/lib/libnvshmem_device.a")
  message(STATUS "No NVSHMEM: building without that link. Set NVSHMEM_DIR to have it.")
  return()
endif()

add_library(tokenyard_nvshmem MODULE src/transport/nvshmem/plugin.cu src/exchange/nvshmem/tasks.cu)
list(TRANSFORM TOKENYARD_ARCHITECTURES REPLACE "^([0-9]+).*" "\\1-real" OUTPUT_VARIABLE plain_architectures)
set_target_properties(tokenyard_nvshmem PROPERTIES
  CUDA_ARCHITECTURES "${plain_architectures}"
  CUDA_STANDARD 20
  CUDA_SEPARABLE_COMPILATION ON
  CUDA_VISIBILITY_PRESET hidden
  INSTALL_RPATH "${NVSHMEM_DIR}/lib")
target_include_directories(tokenyard_nvshmem PRIVATE include src)
target_include_directories(tokenyard_nvshmem SYSTEM PRIVATE "${NVSHMEM_DIR}/include")
# Its kernel has blocks of 512 threads, and calls functions that are compiled apart.
target_compile_options(tokenyard_nvshmem PRIVATE --expt-relaxed-constexpr -maxrregcount=128)
target_link_libraries(tokenyard_nvshmem PRIVATE
  "${NVSHMEM_DIR}/lib/libnvshmem_device.a" "${NVSHMEM_DIR}/lib/libnvshmem_host.so.3")
# Its copy of NVSHMEM's device state must not meet another library's.
target_link_options(tokenyard_nvshmem PRIVATE "$<HOST_LINK:LINKER:--exclude-libs,ALL>")
file(GLOB nvshmem_licence "${NVSHMEM_DIR}/License.txt" "${NVSHMEM_DIR}/../../nvidia_nvshmem*.dist-info/licenses/*")
