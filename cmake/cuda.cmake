# Adds the GPU back end to the library, if it is wanted and there is a toolkit for it.
if(NOT TOKENYARD_CUDA)
  return()
endif()

find_package(CUDAToolkit 12.8 QUIET)
if(NOT CUDAToolkit_NVCC_EXECUTABLE OR NOT CUDAToolkit_FOUND)
  if(NOT TOKENYARD_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "TOKENYARD_CUDA is on, but there is no CUDA toolkit of version 12.8 or later.")
  endif()
  message(STATUS "No CUDA toolkit of version 12.8 or later: building tokenyard for the CPU alone.")
  return()
endif()

set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
enable_language(CUDA)
include(cmake/architectures.cmake)

if(NOT CUTLASS_DIR)
  find_python_package(cutlass_library cutlass_package)
  set(CUTLASS_DIR "${cutlass_package}/source")
endif()
if(NOT EXISTS "${CUTLASS_DIR}/include/cute")
  message(FATAL_ERROR "CUTLASS is missing. Run `pip install nvidia-cutlass`, or set CUTLASS_DIR to a checkout.")
endif()

# Sets `result` to the GPU's sources whose paths match.
function(gpu_sources_like pattern result)
  list(FILTER gpu_sources INCLUDE REGEX "${pattern}")
  set(${result} ${gpu_sources} PARENT_SCOPE)
endfunction()

# Adds kernels, compiled for the given architectures, to the library.
function(add_kernels name architectures)
  add_library(${name} OBJECT ${ARGN})
  list(TRANSFORM architectures APPEND -real)
  # The PTX for 10.0 is kept, for the driver to compile on later GPUs. That for 8.x would not do: it has no TMA.
  list(TRANSFORM architectures REPLACE "^100-real$" 100)
  set_target_properties(${name} PROPERTIES
    CUDA_ARCHITECTURES "${architectures}"
    CUDA_STANDARD 20
    CUDA_VISIBILITY_PRESET hidden)
  target_include_directories(${name} PRIVATE include src)
  target_compile_options(${name} PRIVATE --expt-relaxed-constexpr -Xptxas=--warn-on-spills)
  target_sources(tokenyard PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

foreach(format Plain Fp8 Logfmt)
  list(APPEND combines "${CMAKE_CURRENT_BINARY_DIR}/kernels/Combine${format}.cu")
  configure_file(src/exchange/cuda/combine.cu.in kernels/Combine${format}.cu @ONLY)
endforeach()
foreach(format Plain Fp8 Mxfp8 Mxfp4 Nvfp4 Int4G32)
  list(APPEND stream_k "${CMAKE_CURRENT_BINARY_DIR}/kernels/StreamK${format}.cu")
  configure_file(src/layer/cuda/stream_k/kernel.cu.in kernels/StreamK${format}.cu @ONLY)
endforeach()
gpu_sources_like("/(cuda|sm80)/.*cu$" portable)
add_kernels(tokenyard_portable_kernels "${TOKENYARD_ARCHITECTURES}" ${combines} ${stream_k} ${portable})

if(TOKENYARD_ARCHITECTURES MATCHES "(^|;)90")
  foreach(type BFloat16 Float16)
    list(APPEND gemms "${CMAKE_CURRENT_BINARY_DIR}/kernels/Training${type}.cu")
    configure_file(src/gemm/sm90/training.cu.in kernels/Training${type}.cu @ONLY)
    list(APPEND gemms "${CMAKE_CURRENT_BINARY_DIR}/kernels/Gathering${type}.cu")
    configure_file(src/gemm/sm90/gathering/kernel.cu.in kernels/Gathering${type}.cu @ONLY)
    list(APPEND gemms "${CMAKE_CURRENT_BINARY_DIR}/kernels/SwapAb${type}.cu")
    configure_file(src/gemm/sm90/swap_ab.cu.in kernels/SwapAb${type}.cu @ONLY)
    foreach(loop Mxfp4 Nvfp4 Int4 E4m3 Mxfp4Fp8 Fp8Row
        RepackedMxfp4 RepackedNvfp4 RepackedInt4 RepackedMxfp4Fp8 RepackedInt4Fp8 RepackedMxfp4Fp8Blocks)
      list(APPEND gemms "${CMAKE_CURRENT_BINARY_DIR}/kernels/${loop}${type}.cu")
      configure_file(src/gemm/sm90/quantized.cu.in kernels/${loop}${type}.cu @ONLY)
    endforeach()
  endforeach()
  gpu_sources_like("/sm90/.*cu$" hopper)
  add_kernels(tokenyard_gemm_kernels 90a ${gemms} ${hopper})
  target_include_directories(tokenyard_gemm_kernels SYSTEM PRIVATE "${CUTLASS_DIR}/include")
else()
  list(FILTER gpu_sources EXCLUDE REGEX /sm90/)
  target_compile_definitions(tokenyard PRIVATE TOKENYARD_WITHOUT_SM90)
endif()

gpu_sources_like("cc$" launchers)
target_sources(tokenyard PRIVATE ${launchers})
target_compile_definitions(tokenyard PRIVATE TOKENYARD_CUDA)
target_link_libraries(tokenyard PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})
# It takes the kernels as objects, and compiles none itself.
set_target_properties(tokenyard PROPERTIES CUDA_ARCHITECTURES OFF)

include(cmake/nvshmem.cmake)
