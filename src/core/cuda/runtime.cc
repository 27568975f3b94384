#include "core/cuda/runtime.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <mutex>
#include <set>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "core/checks.h"
#include "core/cuda/shared_memory.h"

namespace tokenyard::gpu {
namespace {

std::vector<const void*>& kernels() {
  static std::vector<const void*> all;
  return all;
}

int attribute(cudaDeviceAttr which, Device device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device.index), "cudaDeviceGetAttribute");
  return value;
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const char* advice =
      status == cudaErrorNoKernelImageForDevice
          ? ". tokenyard was built for other GPUs. Install it again on this machine, or with "
            "TOKENYARD_ARCHITECTURES=all."
          : "";
  throw std::runtime_error(text(what, " failed: ", cudaGetErrorString(status), advice));
}

void check(CUresult status, const char* what) {
  if (status == CUDA_SUCCESS) return;
  const char* reason = "unknown error";
  TY_DRIVER(cuGetErrorString)(status, &reason);
  throw std::runtime_error(text(what, " failed: ", reason != nullptr ? reason : "unknown error"));
}

void* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), name);
  if (function == nullptr) throw std::runtime_error(text("The CUDA driver lacks ", name, ". Update it."));
  return function;
}

std::optional<std::string> why_unsupported(Device device) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    return text("CUDA cannot start: ", cudaGetErrorString(status));
  }
  if (device.index < 0 || device.index >= count) return text("this process sees ", count, " GPUs");
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  if (major >= 8) return std::nullopt;
  return text("its compute capability is ", major, ".", attribute(cudaDevAttrComputeCapabilityMinor, device),
              " and tokenyard needs 8.0 or later");
}

std::string describe_kernels(Device device) {
  const OnDevice on(device);
  const Queue queue(device, {});
  if (queue.wgmma) return "the tuned GEMMs and the exchange with TMA, because this is a Hopper GPU";
  if (queue.hopper)
    return "the exchange with TMA, and the portable GEMMs, because the tuned ones are for Hopper";
  const bool forced = attribute(cudaDevAttrComputeCapabilityMajor, device) >= 9;
  return text("the portable GEMMs and the exchange without TMA, because ",
              forced ? "TOKENYARD_PORTABLE is set" : "this GPU is older than Hopper");
}

int sm_count(Device device) { return attribute(cudaDevAttrMultiProcessorCount, device); }

int shared_bytes_of(Device device) {
  static const int cap = [] {
    constexpr int kLeast = 99, kMost = 1024;  // No supported GPU has less.
    const char* chosen = std::getenv("TOKENYARD_SHARED_KIB");
    int kib = kMost;
    if (chosen != nullptr && (!(std::istringstream(chosen) >> kib) || kib < kLeast || kib > kMost)) {
      throw ValueError(
          text("TOKENYARD_SHARED_KIB is '", chosen, "', but must be from ", kLeast, " to ", kMost, "."));
    }
    return kib * 1024;
  }();
  return std::min(attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device), cap);
}

std::shared_ptr<void> allocate(std::int64_t bytes, Device device, void* stream) {
  if (bytes == 0) return nullptr;
  const OnDevice on(device);
  auto* queue = static_cast<cudaStream_t>(stream);
  void* data = nullptr;
  check(cudaMallocAsync(&data, bytes, queue), "cudaMallocAsync");
  // The last owner may be any thread. The default stream is that of whichever device is current there.
  return {data, [device, queue](void* memory) {
            try {
              const OnDevice owner(device);
              cudaFreeAsync(memory, queue);
            } catch (const std::runtime_error&) {
              return;  // CUDA has failed or shut down, and its memory has gone with it.
            }
          }};
}

OnDevice::OnDevice(Device device) {
  // A thread with no context reports device 0. Going back to it would make a context there.
  CUcontext context = nullptr;
  TY_DRIVER(cuCtxGetCurrent)(&context);
  int current = -1;
  if (context != nullptr) check(cudaGetDevice(&current), "cudaGetDevice");
  if (current == device.index) return;
  check(cudaSetDevice(device.index), "cudaSetDevice");
  previous_ = current;
}

OnDevice::~OnDevice() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

void register_kernel(const void* function) noexcept { kernels().push_back(function); }

void load_kernels(Device device) {
  static std::mutex mutex;
  static std::set<int> loaded;
  const std::scoped_lock lock(mutex);
  if (loaded.contains(device.index)) return;
  const OnDevice on(device);
  for (const void* function : kernels()) {
    cudaFuncAttributes attributes{};
    const cudaError_t status = cudaFuncGetAttributes(&attributes, function);
    // Not every kernel is built for every GPU.
    if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
      cudaGetLastError();
      continue;
    }
    check(status, "Loading a kernel");
    const int dynamic = shared_bytes_of(device) - static_cast<int>(attributes.sharedSizeBytes);
    check(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic),
          "cudaFuncSetAttribute");
  }
  loaded.insert(device.index);
}

Queue::Queue(Device on, const Context& context)
    : device(on),
      stream(static_cast<cudaStream_t>(context.stream)),
      sms(sm_count(on)),
      shared_bytes(shared_bytes_of(on)),
      hopper(attribute(cudaDevAttrComputeCapabilityMajor, on) >= 9 &&
             std::getenv("TOKENYARD_PORTABLE") == nullptr),
      wgmma(hopper && attribute(cudaDevAttrComputeCapabilityMajor, on) == 9),
      whole_device(context.sms.value_or(sms) >= sms) {
  sms = std::min(sms, context.sms.value_or(sms));
  load_kernels(device);
}

void launch_kernel(const void* function, const Queue& queue, const Grid& grid, const void* args) {
  const OnDevice on(queue.device);
  std::array<cudaLaunchAttribute, 2> attributes{};
  // The kernel may be set up while the one before it drains.
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = queue.hopper ? 1 : 0;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const cudaLaunchConfig_t config{.gridDim = dim3(grid.blocks),
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = static_cast<std::size_t>(grid.shared_bytes),
                                  .stream = queue.stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = grid.cluster > 1 ? 2U : 1U};
  void* argument = const_cast<void*>(args);
  check(cudaLaunchKernelExC(&config, function, &argument), "Launching a kernel");
}

}  // namespace tokenyard::gpu
