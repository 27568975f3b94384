# Adds the Hopper back end to the library, if it is wanted and there is a toolkit for it.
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

if(NOT CUTLASS_DIR)
  find_python_package(cutlass_library cutlass_package)
  set(CUTLASS_DIR "${cutlass_package}/source")
endif()
if(NOT EXISTS "${CUTLASS_DIR}/include/cute")
  message(FATAL_ERROR "CUTLASS is missing. Run `pip install nvidia-cutlass`, or set CUTLASS_DIR to a checkout.")
endif()

target_sources(tokenyard PRIVATE
  src/core/cuda/runtime.cc
  src/transport/cuda/cuda_window.cc
  src/exchange/cuda/combine.cu
  src/exchange/cuda/dispatch_receive.cu
  src/exchange/cuda/dispatch_send.cu
  src/exchange/cuda/steps.cc
  src/exchange/cuda/timeline.cc
  src/exchange/cuda/wait.cu
  src/gemm/sm90/elementwise.cu
  src/gemm/sm90/gemm.cc
  src/gemm/sm90/tensor_map.cc)
foreach(type BFloat16 Float16)
  foreach(layout Plain Transposed Gated)
    configure_file(src/gemm/sm90/instance.cu.in sm90/${type}${layout}.cu @ONLY)
    target_sources(tokenyard PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/sm90/${type}${layout}.cu")
  endforeach()
endforeach()

target_compile_definitions(tokenyard PRIVATE TOKENYARD_CUDA)
target_include_directories(tokenyard SYSTEM PRIVATE "${CUTLASS_DIR}/include")
target_compile_options(tokenyard PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xptxas=--warn-on-spills>")
target_link_libraries(tokenyard PRIVATE CUDA::cudart_static)
set_target_properties(tokenyard PROPERTIES
  CUDA_ARCHITECTURES 90a-real
  CUDA_STANDARD 20
  CUDA_VISIBILITY_PRESET hidden)
