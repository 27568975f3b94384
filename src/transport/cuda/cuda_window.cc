#include <algorithm>
#include <iterator>
#include <mutex>
#include <set>
#include <utility>

#include "core/checks.h"
#include "core/cuda/runtime.h"
#include "core/portable.h"
#include "transport/window.h"

namespace tokenyard {
namespace {

using gpu::check;

constexpr auto kHandleType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

// These two are members, so that they are given back even if the window's constructor throws.
struct Memory {
  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory() {
    if (handle != 0) release(handle);
  }

  decltype(&cuMemRelease) release = TY_DRIVER(cuMemRelease);
  CUmemGenericAllocationHandle handle = 0;
};

class Addresses {
 public:
  Addresses(std::size_t bytes, std::size_t page) : bytes_(bytes) {
    check(TY_DRIVER(cuMemAddressReserve)(&first_, bytes, page, 0, 0), "cuMemAddressReserve");
  }
  Addresses(const Addresses&) = delete;
  Addresses& operator=(const Addresses&) = delete;
  ~Addresses() {
    if (mapped_) unmap_(first_, bytes_);
    free_(first_, bytes_);
  }

  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers.
  std::byte* data() const { return reinterpret_cast<std::byte*>(first_); }

  // In place of whatever was there.
  void map(const Memory& memory, Device device) {
    if (std::exchange(mapped_, false)) check(unmap_(first_, bytes_), "cuMemUnmap");
    check(TY_DRIVER(cuMemMap)(first_, bytes_, 0, memory.handle, 0), "cuMemMap");
    mapped_ = true;
    open_to(device);
  }

  void open_to(Device device) const {
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device.index},
                                 CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    check(TY_DRIVER(cuMemSetAccess)(first_, bytes_, &access, 1), "cuMemSetAccess");
  }

 private:
  decltype(&cuMemUnmap) unmap_ = TY_DRIVER(cuMemUnmap);
  decltype(&cuMemAddressFree) free_ = TY_DRIVER(cuMemAddressFree);
  CUdeviceptr first_ = 0;
  std::size_t bytes_;
  bool mapped_ = false;
};

// Host memory can be shared only if it names a NUMA node. That is the GPU's nearest, or 0 if there are none.
CUmemLocation location_of(WindowMemory memory, Device device) {
  if (memory == WindowMemory::kDevice) return {CU_MEM_LOCATION_TYPE_DEVICE, device.index};
  int node = 0;
  check(TY_DRIVER(cuDeviceGetAttribute)(&node, CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device.index),
        "cuDeviceGetAttribute");
  return {CU_MEM_LOCATION_TYPE_HOST_NUMA, std::max(node, 0)};
}

class CudaWindow final : public Window {
 public:
  // Maps the window with this `handle`, or makes a new one if there is none.
  CudaWindow(Device device, std::int64_t bytes, std::optional<void*> handle, CUmemAllocationHandleType type,
             WindowMemory memory)
      : device_(device), users_{device.index} {
    const gpu::OnDevice on(device);
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = kHandleType;
    properties.location = location_of(memory, device);
    std::size_t page = 0;
    check(TY_DRIVER(cuMemGetAllocationGranularity)(&page, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
          "cuMemGetAllocationGranularity");
    const auto size = round_up<std::size_t>(bytes, page);
    if (handle) {
      check(TY_DRIVER(cuMemImportFromShareableHandle)(&memory_.handle, *handle, type),
            "cuMemImportFromShareableHandle");
    } else if (memory == WindowMemory::kHost || !create_on_fabric(properties, size)) {
      check(TY_DRIVER(cuMemCreate)(&memory_.handle, size, &properties, 0),
            text("Making a window of ", bytes, " bytes (lower max_tokens to shrink it)").c_str());
    }
    shared_ = std::make_unique<Addresses>(size, page);
    shared_->map(memory_, device);
    if (handle) return;
    private_ = std::make_unique<Addresses>(size, page);
    private_->map(memory_, device);
  }

  std::byte* data() const override { return shared_->data(); }
  std::byte* private_data() const override { return private_->data(); }

  void take_private_address(Window& last) override {
    const gpu::OnDevice on(device_);
    private_ = std::move(dynamic_cast<CudaWindow&>(last).private_);
    private_->map(memory_, device_);
  }

  Descriptor share() const override {
    int number = -1;
    check(TY_DRIVER(cuMemExportToShareableHandle)(&number, memory_.handle, kHandleType, 0),
          "Sharing a window");
    return Descriptor(number);
  }

  std::string fabric_handle() const override {
    CUmemFabricHandle handle{};
    if (!on_fabric_ || TY_DRIVER(cuMemExportToShareableHandle)(&handle, memory_.handle,
                                                               CU_MEM_HANDLE_TYPE_FABRIC, 0) != CUDA_SUCCESS)
      return {};
    std::string numbers;
    for (const int byte : handle.data) numbers += text(byte, " ");
    return numbers;
  }

  void open_to(Device device) override {
    const std::scoped_lock lock(mutex_);
    if (users_.insert(device.index).second) shared_->open_to(device);
  }

  void initialise(std::int64_t offset, std::span<const std::byte> bytes) override {
    const gpu::OnDevice on(device_);
    check(cudaMemcpy(data() + offset, bytes.data(), bytes.size(), cudaMemcpyHostToDevice), "cudaMemcpy");
    // A copy from pageable memory may return before it has landed.
    check(cudaStreamSynchronize(nullptr), "cudaStreamSynchronize");
  }

 private:
  // A GPU may support fabric handles and still refuse them, if the host runs no IMEX service.
  bool create_on_fabric(CUmemAllocationProp properties, std::size_t size) {
    int supported = 0;
    TY_DRIVER(cuDeviceGetAttribute)(&supported, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED,
                                    device_.index);
    // NOLINTNEXTLINE(bugprone-*): the field is a set of bits.
    properties.requestedHandleTypes =
        static_cast<CUmemAllocationHandleType>(kHandleType | CU_MEM_HANDLE_TYPE_FABRIC);
    on_fabric_ =
        supported != 0 && TY_DRIVER(cuMemCreate)(&memory_.handle, size, &properties, 0) == CUDA_SUCCESS;
    return on_fabric_;
  }

  bool on_fabric_ = false;
  Device device_;
  Memory memory_;
  std::unique_ptr<Addresses> shared_, private_;
  std::mutex mutex_;
  std::set<int> users_;
};

}  // namespace

std::shared_ptr<Window> make_cuda_window(Device device, std::int64_t bytes, const Descriptor* shared,
                                         WindowMemory memory) {
  std::optional<void*> handle;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes a descriptor as a pointer.
  if (shared != nullptr) handle = reinterpret_cast<void*>(static_cast<std::intptr_t>(shared->number()));
  return std::make_shared<CudaWindow>(device, bytes, handle, kHandleType, memory);
}

std::shared_ptr<Window> map_fabric_window(Device device, std::int64_t bytes, const std::string& handle) {
  if (handle.empty()) throw std::runtime_error("it has no fabric handle");
  CUmemFabricHandle parsed{};
  std::istringstream numbers(handle);
  std::copy_n(std::istream_iterator<int>(numbers), sizeof(parsed.data), parsed.data);
  return std::make_shared<CudaWindow>(device, bytes, &parsed, CU_MEM_HANDLE_TYPE_FABRIC,
                                      WindowMemory::kDevice);
}

}  // namespace tokenyard
