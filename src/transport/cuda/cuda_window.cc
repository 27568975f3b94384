#include <algorithm>
#include <array>
#include <bit>
#include <iterator>
#include <mutex>
#include <set>

#include "core/checks.h"
#include "core/cuda/runtime.h"
#include "core/portable.h"
#include "transport/hosts.h"
#include "transport/window.h"

namespace tokenyard {
namespace {

using gpu::check;

constexpr auto kHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// The three things to give back. As a member, it does so even if the window's constructor throws.
struct Mapping {
  Mapping() = default;
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping() {
    if (mapped) unmap(address, bytes);
    if (address != 0) free_address(address, bytes);
    if (memory != 0) release(memory);
  }

  decltype(&cuMemUnmap) unmap = TY_DRIVER(cuMemUnmap);
  decltype(&cuMemAddressFree) free_address = TY_DRIVER(cuMemAddressFree);
  decltype(&cuMemRelease) release = TY_DRIVER(cuMemRelease);
  CUmemGenericAllocationHandle memory = 0;
  CUdeviceptr address = 0;
  std::size_t bytes = 0;
  bool mapped = false;
};

class CudaWindow final : public Window {
 public:
  // Maps the window with this `handle`, or makes a new one if there is none.
  CudaWindow(Device device, std::int64_t bytes, std::optional<void*> handle, CUmemAllocationHandleType type)
      : device_(device) {
    const gpu::OnDevice on(device);
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = kHandleType;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, device.index};
    std::size_t page = 0;
    check(TY_DRIVER(cuMemGetAllocationGranularity)(&page, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
          "cuMemGetAllocationGranularity");
    mapping_.bytes = round_up<std::size_t>(bytes, page);
    if (handle) {
      check(TY_DRIVER(cuMemImportFromShareableHandle)(&mapping_.memory, *handle, type),
            "Opening a peer's window (all ranks' GPUs must be visible on their host, and in one NVLink "
            "domain across hosts)");
    } else if (!create_on_fabric(properties)) {
      check(TY_DRIVER(cuMemCreate)(&mapping_.memory, mapping_.bytes, &properties, 0),
            text("Making a window of ", bytes, " bytes (lower max_tokens to shrink it)").c_str());
    }
    check(TY_DRIVER(cuMemAddressReserve)(&mapping_.address, mapping_.bytes, page, 0, 0),
          "cuMemAddressReserve");
    check(TY_DRIVER(cuMemMap)(mapping_.address, mapping_.bytes, 0, mapping_.memory, 0), "cuMemMap");
    mapping_.mapped = true;
    open_to(device);
  }

  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers.
  std::byte* data() const override { return reinterpret_cast<std::byte*>(mapping_.address); }

  Descriptor share() const override {
    int number = -1;
    check(TY_DRIVER(cuMemExportToShareableHandle)(&number, mapping_.memory, kHandleType, 0),
          "Sharing a window");
    return Descriptor(number);
  }

  std::string fabric_handle() const override {
    CUmemFabricHandle handle{};
    if (!on_fabric_ || TY_DRIVER(cuMemExportToShareableHandle)(&handle, mapping_.memory,
                                                               CU_MEM_HANDLE_TYPE_FABRIC, 0) != CUDA_SUCCESS)
      return {};
    std::string numbers;
    for (const int byte : handle.data) numbers += text(byte, " ");
    return numbers;
  }

  void open_to(Device device) override {
    const std::scoped_lock lock(mutex_);
    if (!users_.insert(device.index).second) return;
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device.index},
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check(TY_DRIVER(cuMemSetAccess)(mapping_.address, mapping_.bytes, &access, 1),
          "Mapping a window (the GPUs of all ranks need peer access to each other)");
  }

  void initialise(std::int64_t offset, std::span<const std::byte> bytes) override {
    const gpu::OnDevice on(device_);
    check(cudaMemcpy(data() + offset, bytes.data(), bytes.size(), cudaMemcpyHostToDevice), "cudaMemcpy");
    // A copy from pageable memory may return before it has landed.
    check(cudaStreamSynchronize(nullptr), "cudaStreamSynchronize");
  }

 private:
  // A GPU may support fabric handles and still refuse them, if the host runs no IMEX service.
  bool create_on_fabric(CUmemAllocationProp properties) {
    int supported = 0;
    TY_DRIVER(cuDeviceGetAttribute)(&supported, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED,
                                    device_.index);
    // NOLINTNEXTLINE(bugprone-*): the field is a set of bits.
    properties.requestedHandleTypes =
        static_cast<CUmemAllocationHandleType>(kHandleType | CU_MEM_HANDLE_TYPE_FABRIC);
    on_fabric_ = supported != 0 &&
                 TY_DRIVER(cuMemCreate)(&mapping_.memory, mapping_.bytes, &properties, 0) == CUDA_SUCCESS;
    return on_fabric_;
  }

  bool on_fabric_ = false;
  Device device_;
  Mapping mapping_;
  std::mutex mutex_;
  std::set<int> users_;
};

std::string name_of(int gpu) {
  CUuuid id{};
  check(TY_DRIVER(cuDeviceGetUuid)(&id, gpu), "cuDeviceGetUuid");
  const auto halves = std::bit_cast<std::array<std::uint64_t, 2>>(id);
  return text(halves[0], "-", halves[1]);
}

}  // namespace

void find_gpu(Device device, Whereabouts& where) {
  where.on_fabric = !make_cuda_window(device, 1, nullptr)->fabric_handle().empty();
  where.gpu = name_of(device.index);
  int gpus = 0;
  check(cudaGetDeviceCount(&gpus), "cudaGetDeviceCount");
  for (int other = 0; other < gpus; ++other) {
    int reaches = 1;
    if (other != device.index)
      check(cudaDeviceCanAccessPeer(&reaches, device.index, other), "cudaDeviceCanAccessPeer");
    if (reaches != 0) where.in_reach.insert(name_of(other));
  }
}

std::shared_ptr<Window> make_cuda_window(Device device, std::int64_t bytes, const Descriptor* shared) {
  std::optional<void*> handle;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes a descriptor as a pointer.
  if (shared != nullptr) handle = reinterpret_cast<void*>(static_cast<std::intptr_t>(shared->number()));
  return std::make_shared<CudaWindow>(device, bytes, handle, kHandleType);
}

std::shared_ptr<Window> map_fabric_window(Device device, std::int64_t bytes, const std::string& handle) {
  CUmemFabricHandle parsed{};
  std::istringstream numbers(handle);
  std::copy_n(std::istream_iterator<int>(numbers), sizeof(parsed.data), parsed.data);
  return std::make_shared<CudaWindow>(device, bytes, &parsed, CU_MEM_HANDLE_TYPE_FABRIC);
}

}  // namespace tokenyard
