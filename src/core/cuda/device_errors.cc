#include "core/device_errors.h"

#include <new>

#include "core/cuda/handles.h"
#include "tokenyard/errors.h"

namespace tokenyard::gpu {

// The first call may come during a capture, which by default forbids allocating.
DeviceErrors* allocate_errors(Device device) {
  const OnDevice on(device);
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "cudaThreadExchangeStreamCaptureMode");
  void* memory = nullptr;
  const cudaError_t status =
      cudaHostAlloc(&memory, sizeof(DeviceErrors), cudaHostAllocMapped | cudaHostAllocPortable);
  cudaThreadExchangeStreamCaptureMode(&mode);
  check(status, "cudaHostAlloc");
  return new (memory) DeviceErrors();
}

void await_stream(Device device, void* stream) {
  const OnDevice on(device);
  if (is_capturing(stream)) throw ValueError("check() waits for the GPU, so a graph cannot capture it.");
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "cudaStreamSynchronize");
}

}  // namespace tokenyard::gpu
