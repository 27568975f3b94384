#include "gemm/common/device_info.h"

#include <mutex>
#include <vector>

#include "core/cuda/runtime.h"
#include "core/cuda/shared_memory.h"

namespace tokenyard::gpu {
namespace {

struct Known {
  std::once_flag asked;
  DeviceInfo info;
};

int device_count() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
  return count;
}

DeviceInfo ask_cuda(Device device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, device.index), "cudaDeviceGetAttribute");
    return value;
  };
  return {.capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor) +
                        attribute(cudaDevAttrComputeCapabilityMinor),
          .sms = sm_count(device),
          .shared_bytes = shared_bytes_of(device)};
}

}  // namespace

const DeviceInfo& hardware_info(Device device) {
  // Never destroyed, since other threads may still be making calls at exit.
  static auto* const all = new std::vector<Known>(device_count());
  Known& known = all->at(device.index);
  std::call_once(known.asked, [&] { known.info = ask_cuda(device); });
  return known.info;
}

}  // namespace tokenyard::gpu
