// Asks CUDA and NVML where a GPU is.
#include <dlfcn.h>

#include <array>
#include <cstdint>
#include <iomanip>
#include <span>
#include <sstream>

#include "core/checks.h"
#include "core/cuda/runtime.h"
#include "transport/hosts.h"

namespace tokenyard {
namespace {

using gpu::check;

std::string spell_uuid(std::span<const char, 16> bytes) {
  std::ostringstream name;
  for (int index = 0; const unsigned char byte : bytes) {
    if (index >= 4 && index <= 10 && index % 2 == 0) name << '-';
    name << std::hex << std::setw(2) << std::setfill('0') << +byte;
    ++index;
  }
  return name.str();
}

// As NVML and nvidia-smi spell it.
std::string name_of(int gpu) {
  CUuuid id{};
  check(TY_DRIVER(cuDeviceGetUuid)(&id, gpu), "cuDeviceGetUuid");
  return "GPU-" + spell_uuid(id.bytes);
}

// nvmlGpuFabricInfo_v2_t. NVML comes with the driver, but its header is not in every toolkit.
struct FabricInfo {
  static constexpr unsigned char kCompleted = 3;
  std::uint32_t version = sizeof(FabricInfo) | 2U << 24;
  std::array<char, 16> cluster{};
  int status = 0;
  std::uint32_t clique = 0;
  unsigned char state = 0;
  std::uint32_t health = 0;
};

// GPUs reach each other over NVLink if they have the same cluster and clique. Empty if the GPU is in none.
std::string domain_of(const std::string& gpu) {
  static void* const nvml = ::dlopen("libnvidia-ml.so.1", RTLD_NOW);
  const auto succeeds = [](const char* name, auto... arguments) {
    void* function = nvml != nullptr ? ::dlsym(nvml, name) : nullptr;
    return function != nullptr &&
           reinterpret_cast<int (*)(decltype(arguments)...)>(function)(arguments...) == 0;
  };
  static const bool started = succeeds("nvmlInit_v2");
  void* handle = nullptr;
  FabricInfo info;
  if (!started || !succeeds("nvmlDeviceGetHandleByUUID", gpu.c_str(), &handle) ||
      !succeeds("nvmlDeviceGetGpuFabricInfoV", handle, &info))
    return {};
  // A machine whose NVSwitches join no others' reports a cluster of zeros.
  if (info.state != FabricInfo::kCompleted || info.status != 0 || info.cluster == FabricInfo().cluster)
    return {};
  return text(spell_uuid(info.cluster), ".", info.clique);
}

}  // namespace

void find_gpu(Device device, bool allow_mnnvl, RankLocation& where) {
  const gpu::OnDevice on(device);
  where.gpu = name_of(device.index);
  where.on_fabric = allow_mnnvl && !make_window(device, 1, nullptr)->fabric_handle().empty();
  if (where.on_fabric) where.domain = domain_of(where.gpu);
  int gpus = 0;
  check(cudaGetDeviceCount(&gpus), "cudaGetDeviceCount");
  for (int other = 0; other < gpus; ++other) {
    int reaches = 1;
    if (other != device.index)
      check(cudaDeviceCanAccessPeer(&reaches, device.index, other), "cudaDeviceCanAccessPeer");
    if (reaches == 0) where.out_of_reach.insert(name_of(other));
  }
}

}  // namespace tokenyard
