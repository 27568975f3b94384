// The fake driver's virtual memory management.
#include <cuda.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <stdexcept>
#include <string>

#include "core/checks.h"
#include "transport/cuda/fake_driver/cluster.h"

// NOLINTBEGIN(performance-no-int-to-ptr): the driver's handles and addresses are integers.
namespace tokenyard::fake {
namespace {

constexpr std::size_t kPage = 2 << 20;

// An allocation's handle is the descriptor of a memfd. Its first page holds this, and the memory follows.
struct Header {
  int owner;
  std::size_t bytes;
  bool on_fabric;
};

Header header_of(CUmemGenericAllocationHandle handle) {
  Header header{};
  check_errno(::pread(static_cast<int>(handle), &header, sizeof(header), 0), "pread");
  return header;
}

struct Mapping {
  Header header;
  std::set<int> users;
};

std::map<CUdeviceptr, Mapping> mappings;

const Mapping& mapping_for(const void* data, int user) {
  const auto address = reinterpret_cast<CUdeviceptr>(data);
  for (const auto& [first, mapping] : mappings) {
    if (address - first < mapping.header.bytes && mapping.users.contains(user)) return mapping;
  }
  throw std::logic_error("A kernel used an address that its GPU has not mapped.");
}

CUresult create(CUmemGenericAllocationHandle* handle, std::size_t bytes, const CUmemAllocationProp* wanted) {
  const bool on_host = wanted->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA;
  if (on_host && (!process().cluster.shares_host_memory || wanted->location.id < 0))
    return CUDA_ERROR_INVALID_VALUE;
  const Header header{on_host ? kHostMemory : process().visible.at(wanted->location.id), bytes,
                      (wanted->requestedHandleTypes & CU_MEM_HANDLE_TYPE_FABRIC) != 0};
  const int file = check_errno(::memfd_create("fake", 0), "memfd_create");
  check_errno(::ftruncate(file, static_cast<off_t>(kPage + bytes)), "ftruncate");
  check_errno(::pwrite(file, &header, sizeof(header), 0), "pwrite");
  *handle = file;
  return CUDA_SUCCESS;
}

// A fabric handle is the path of the memfd.
CUresult export_handle(void* shared, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type) {
  if (type != CU_MEM_HANDLE_TYPE_FABRIC) {
    *static_cast<int*>(shared) = ::dup(static_cast<int>(handle));
    return CUDA_SUCCESS;
  }
  if (!header_of(handle).on_fabric) return CUDA_ERROR_INVALID_VALUE;
  text("/proc/", ::getpid(), "/fd/", handle).copy(static_cast<char*>(shared), sizeof(CUmemFabricHandle));
  return CUDA_SUCCESS;
}

CUresult import_handle(CUmemGenericAllocationHandle* handle, void* shared, CUmemAllocationHandleType type) {
  const bool fabric = type == CU_MEM_HANDLE_TYPE_FABRIC;
  if (fabric && !process().cluster.imex_answers) return CUDA_ERROR_NOT_PERMITTED;
  *handle = check_errno(fabric ? ::open(static_cast<char*>(shared), O_RDWR)
                               : ::dup(static_cast<int>(reinterpret_cast<std::intptr_t>(shared))),
                        "Opening a handle");
  return CUDA_SUCCESS;
}

CUresult map(CUdeviceptr first, std::size_t bytes, CUmemGenericAllocationHandle handle) {
  const std::scoped_lock lock(process().mutex);
  if (bytes != header_of(handle).bytes) return CUDA_ERROR_NOT_SUPPORTED;
  mappings[first] = {header_of(handle), {}};
  const void* mapped = ::mmap(reinterpret_cast<void*>(first), bytes, PROT_READ | PROT_WRITE,
                              MAP_SHARED | MAP_FIXED, static_cast<int>(handle), kPage);
  return mapped == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult set_access(CUdeviceptr first, int device) {
  const std::scoped_lock lock(process().mutex);
  const Cluster& cluster = process().cluster;
  Mapping& mapping = mappings.at(first);
  const int user = process().visible.at(device), owner = mapping.header.owner;
  if (cluster.no_peer_access.contains({user, owner})) return CUDA_ERROR_INVALID_DEVICE;
  if (owner != kHostMemory) {
    const Gpu &one = cluster.gpus[user], &other = cluster.gpus[owner];
    const bool one_domain = one.cluster != 0 && one.cluster == other.cluster && one.clique == other.clique;
    if (one.machine != other.machine && !one_domain) return CUDA_ERROR_INVALID_DEVICE;
  }
  mapping.users.insert(user);
  return CUDA_SUCCESS;
}

}  // namespace

std::set<int> mapped_owners() {
  const std::scoped_lock lock(process().mutex);
  std::set<int> owners;
  for (const auto& [first, mapping] : mappings) owners.insert(mapping.header.owner);
  return owners;
}

void copy_pattern(const gpu::PatternCopy& copy) {
  const std::scoped_lock lock(process().mutex);
  const int user = current_gpu();
  if (!process().cluster.loses_writes.contains({user, mapping_for(copy.to, user).header.owner}))
    std::memcpy(copy.to, copy.from, gpu::PatternCopy::kBytes);
}

void* memory_function(std::string_view name) {
  using Handle = CUmemGenericAllocationHandle;
  using Flags = unsigned long long;
  using std::size_t;
  static const std::map<std::string_view, void*> functions{
      {"cuMemGetAllocationGranularity",
       as_function([](size_t* page, const void*, int) { return *page = kPage, 0; })},
      {"cuMemCreate", as_function([](Handle* handle, size_t bytes, const CUmemAllocationProp* wanted, Flags) {
         return create(handle, bytes, wanted);
       })},
      {"cuMemRelease", as_function([](Handle handle) { return ::close(static_cast<int>(handle)); })},
      {"cuMemExportToShareableHandle",
       as_function([](void* shared, Handle handle, CUmemAllocationHandleType type, Flags) {
         return export_handle(shared, handle, type);
       })},
      {"cuMemImportFromShareableHandle", as_function(import_handle)},
      {"cuMemAddressReserve", as_function([](void** first, size_t bytes, size_t, CUdeviceptr, Flags) {
         return *first = ::mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 0;
       })},
      {"cuMemAddressFree", as_function([](void* first, size_t bytes) { return ::munmap(first, bytes); })},
      {"cuMemMap", as_function([](CUdeviceptr first, size_t bytes, size_t, Handle handle, Flags) {
         return map(first, bytes, handle);
       })},
      {"cuMemUnmap", as_function([](CUdeviceptr first, size_t bytes) {
         const std::scoped_lock lock(process().mutex);
         mappings.erase(first);
         return ::mprotect(reinterpret_cast<void*>(first), bytes, PROT_NONE);
       })},
      {"cuMemSetAccess", as_function([](CUdeviceptr first, size_t, const CUmemAccessDesc* access, size_t) {
         return set_access(first, access->location.id);
       })}};
  const auto found = functions.find(name);
  return found != functions.end() ? found->second : nullptr;
}

}  // namespace tokenyard::fake
// NOLINTEND(performance-no-int-to-ptr)
