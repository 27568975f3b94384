// Fakes of what set-up finds at run time: NVML, NCCL, and which machine it is on.
#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <unistd.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <string>

#include "core/checks.h"
#include "transport/cuda/fake_driver/cluster.h"

namespace tokenyard::fake {
namespace {

// The offsets and the version are those of nvmlGpuFabricInfo_v2_t.
int fabric_info(const Gpu* gpu, char* info) {
  constexpr int kCluster = 4, kClique = 24, kState = 28, kCompleted = 3, kVersionMismatch = 25;
  constexpr std::uint32_t kVersion = 0x02000024;
  if (std::memcmp(info, &kVersion, sizeof(kVersion)) != 0) return kVersionMismatch;
  info[kCluster] = gpu->cluster;
  std::memcpy(info + kClique, &gpu->clique, sizeof(gpu->clique));
  info[kState] = kCompleted;
  return 0;
}

int find_by_uuid(const char* uuid, const Gpu** gpu) {
  constexpr std::string_view kStart = "GPU-00000000-0000-0000-0000-0000000000";
  constexpr int kNotFound = 6;
  if (!std::string_view(uuid).starts_with(kStart)) return kNotFound;
  *gpu = &process().cluster.gpus.at(std::stoi(uuid + kStart.size(), nullptr, 16));
  return 0;
}

// A communicator is the index of its device.
int start_nccl(int** comm) {
  *comm = new int();
  return cudaGetDevice(*comm);
}

// NCCL changes to the communicator's device, and then back to the one that the thread reported.
int end_nccl(int* comm) {
  int before = 0;
  cudaGetDevice(&before);
  cudaSetDevice(*comm);
  delete comm;
  return cudaSetDevice(before);
}

bool is_faked(std::string_view name) {
  return name.starts_with("libnccl") || name.starts_with("libnvidia-ml");
}

}  // namespace

// NOLINTBEGIN(readability-*,bugprone-reserved-identifier): these are the linker's names.
extern "C" {

void* __real_dlopen(const char* name, int flags);
void* __real_dlsym(void* library, const char* name);

void* __wrap_dlopen(const char* name, int flags) {
  return name != nullptr && is_faked(name) ? &process() : __real_dlopen(name, flags);
}

// The libraries' other functions succeed, and do nothing.
void* __wrap_dlsym(void* library, const char* name) {
  if (library != &process()) return __real_dlsym(library, name);
  static const std::map<std::string_view, void*> functions{
      {"nvmlDeviceGetHandleByUUID", as_function(find_by_uuid)},
      {"nvmlDeviceGetGpuFabricInfoV", as_function(fabric_info)},
      {"ncclCommInitRank", as_function(start_nccl)},
      {"ncclCommDestroy", as_function(end_nccl)},
      {"ncclCommAbort", as_function(end_nccl)}};
  const auto found = functions.find(name);
  return found != functions.end() ? found->second : as_function([] { return 0; });
}

// Each machine has a network namespace of its own.
[[gnu::visibility("default")]] ssize_t readlink(const char* path, char* target, size_t room) noexcept {
  if (std::string_view(path) != "/proc/self/ns/net") return ::readlinkat(AT_FDCWD, path, target, room);
  return static_cast<ssize_t>(text("machine-", process().machine()).copy(target, room));
}

}  // extern "C"
// NOLINTEND(readability-*,bugprone-reserved-identifier)

}  // namespace tokenyard::fake
