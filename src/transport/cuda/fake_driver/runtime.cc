// The part of CUDA's runtime that set-up uses. Other calls reach the real runtime, and fail without a GPU.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

#include "transport/cuda/fake_driver/cluster.h"

namespace tokenyard::fake {
namespace {

thread_local int device_of_thread = -1;
const void* link_check_kernel = nullptr;

// Nearly every call of the runtime first makes sure that its thread has a context.
cudaError_t in_context() {
  current_gpu();
  return cudaSuccess;
}

void* driver_function(std::string_view name) {
  static const std::map<std::string_view, void*> functions{
      {"cuGetErrorString", as_function([](CUresult, const char** reason) { return *reason = "refused", 0; })},
      {"cuCtxGetCurrent", as_function([](void** context) {
         return *context = device_of_thread >= 0 ? &device_of_thread : nullptr, 0;
       })},
      {"cuDeviceGetUuid", as_function([](CUuuid* id, int device) {
         *id = {};
         id->bytes[15] = static_cast<char>(process().visible.at(device));
         return 0;
       })},
      // Every GPU has fabric handles, as an H100 has even outside an NVLink domain. There are no NUMA nodes.
      {"cuDeviceGetAttribute", as_function([](int* value, CUdevice_attribute which, int) {
         return *value = which == CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID ? -1 : 1, 0;
       })}};
  if (const auto found = functions.find(name); found != functions.end()) return found->second;
  void* function = memory_function(name);
  return function != nullptr ? function : as_function([] { return CUDA_ERROR_NOT_SUPPORTED; });
}

}  // namespace

Process& process() {
  static auto* const own = new Process();
  return *own;
}

int current_gpu() {
  const std::scoped_lock lock(process().mutex);
  device_of_thread = std::max(device_of_thread, 0);
  return *process().contexts.insert(process().visible.at(device_of_thread)).first;
}

// NOLINTBEGIN(readability-*,bugprone-reserved-identifier,cppcoreguidelines-no-malloc): these are CUDA's
// names.
extern "C" {

void __cudaRegisterFunction(void**, const char* function, char*, const char* name, int, void*, void*, void*,
                            void*, int*) {
  if (std::strstr(name, "copy_link_pattern") != nullptr) link_check_kernel = function;
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void* function, void** args) {
  if (function == link_check_kernel) copy_pattern(*static_cast<gpu::PatternCopy*>(args[0]));
  return in_context();
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult*) {
  return *function = driver_function(name), cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  static const std::map<cudaDeviceAttr, int> h100{{cudaDevAttrComputeCapabilityMajor, 9},
                                                  {cudaDevAttrComputeCapabilityMinor, 0},
                                                  {cudaDevAttrMultiProcessorCount, 132},
                                                  {cudaDevAttrMaxSharedMemoryPerBlockOptin, 227 * 1024}};
  return *value = h100.at(which), cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* reaches, int device, int peer) {
  const Process& own = process();
  return *reaches = !own.cluster.no_peer_access.contains({own.visible.at(device), own.visible.at(peer)}),
         cudaSuccess;
}

cudaError_t cudaFreeAsync(void* data, cudaStream_t) {
  const std::scoped_lock lock(process().mutex);
  process().freed_on.push_back(current_gpu());
  return std::free(data), cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return *count = static_cast<int>(process().visible.size()), cudaSuccess;
}
cudaError_t cudaGetDevice(int* device) { return *device = std::max(device_of_thread, 0), cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return device_of_thread = device, in_context(); }
cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return in_context(); }
cudaError_t cudaFuncSetAttribute(const void*, cudaFuncAttribute, int) { return in_context(); }

cudaError_t cudaHostAlloc(void** data, size_t bytes, unsigned) {
  return *data = std::malloc(bytes), in_context();
}
cudaError_t cudaMallocAsync(void** data, size_t bytes, cudaStream_t) { return cudaHostAlloc(data, bytes, 0); }
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return std::memcpy(to, from, bytes), in_context();
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}
cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  return std::memset(to, value, bytes), in_context();
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  return cudaMemset(to, value, bytes);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int*, int*) { return in_context(); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return *stream = reinterpret_cast<cudaStream_t>(&process()), in_context();
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return in_context(); }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return in_context(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return in_context(); }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return in_context(); }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return *status = cudaStreamCaptureStatusNone, in_context();
}
#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
#else
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**, size_t*) {
#endif
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return *event = reinterpret_cast<cudaEvent_t>(&process()), in_context();
}
cudaError_t cudaEventDestroy(cudaEvent_t) { return in_context(); }
cudaError_t cudaEventQuery(cudaEvent_t) { return in_context(); }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return in_context(); }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return in_context(); }

}  // extern "C"
// NOLINTEND(readability-*,bugprone-reserved-identifier,cppcoreguidelines-no-malloc)

}  // namespace tokenyard::fake
