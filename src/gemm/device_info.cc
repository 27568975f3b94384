// Describes devices to select_kernel(): this machine's, and models of GPU by name.
#include "gemm/common/device_info.h"

#include <algorithm>
#include <array>
#include <cctype>
#include <cstdlib>

#include "core/checks.h"

namespace tokenyard {
namespace {

struct NamedGpu {
  std::string_view name;
  int capability;
  int sms;
  int shared_kib;
};

// Where a model has several boards, this is the SXM one.
constexpr std::array<NamedGpu, 6> kNamedGpus{{{"A100", 80, 108, 163},
                                              {"L40S", 89, 142, 99},
                                              {"H20", 90, 78, 227},
                                              {"H100", 90, 132, 227},
                                              {"H200", 90, 132, 227},
                                              {"B200", 100, 148, 227}}};

DeviceInfo for_call(DeviceInfo gpu, std::optional<int> sms) {
  gpu.whole_device = sms.value_or(gpu.sms) >= gpu.sms;
  gpu.sms = std::min(gpu.sms, sms.value_or(gpu.sms));
  gpu.portable = std::getenv("TOKENYARD_PORTABLE") != nullptr;
  return gpu;
}

}  // namespace

DeviceInfo supported_device_info([[maybe_unused]] Device device, [[maybe_unused]] std::optional<int> sms) {
#ifdef TOKENYARD_CUDA
  if (device.is_cuda()) return for_call(gpu::hardware_info(device), sms);
#endif
  return {};
}

DeviceInfo device_info(Device device, std::optional<int> sms) {
  require_sms(sms);
  require_supported(device);
  return supported_device_info(device, sms);
}

DeviceInfo named_gpu_info(std::string_view name, std::optional<int> sms) {
  require_sms(sms);
  const auto upper = [](unsigned char letter) { return std::toupper(letter); };
  std::string known;
  for (const NamedGpu& gpu : kNamedGpus) {
    if (std::ranges::equal(name, gpu.name, {}, upper))
      return for_call({gpu.capability, gpu.sms, gpu.shared_kib * 1024}, sms);
    known += text(known.empty() ? "'" : ", '", gpu.name, "'");
  }
  throw ValueError(text("device is '", name, "', but the GPUs that are known by name are ", known, "."));
}

}  // namespace tokenyard
