// A cluster of GPUs that do not exist, on which the library's real set-up runs.
//
// The files of this folder take the place of CUDA, NVML and NCCL when the tests are linked. A GPU's memory is
// a memfd, so ranks can be processes. Streams finish at once, and only the link check's kernel does anything.
#pragma once

#include <mutex>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "transport/cuda/link_check.h"

namespace tokenyard::fake {

// As the owner of some memory. Other owners are GPUs, by their number in the cluster.
inline constexpr int kHostMemory = -1;

struct Gpu {
  int machine = 0;
  char cluster = 0;  // 0 if its NVLink ends at the machine.
  unsigned clique = 0;
};

struct Cluster {
  using Pairs = std::set<std::pair<int, int>>;  // A GPU, and the owner of the memory that it uses.

  std::vector<Gpu> gpus;
  Pairs no_peer_access;
  Pairs loses_writes;
  bool shares_host_memory = true;
  bool imex_answers = true;  // If not, a fabric handle can be made, but not opened on another machine.
};

// What this process sees, and what it has done.
struct Process {
  Cluster cluster;
  std::vector<int> visible;  // The GPU of each device index.

  std::recursive_mutex mutex;
  std::set<int> contexts;     // The GPUs on which it has one.
  std::vector<int> freed_on;  // The current GPU at each cudaFreeAsync.

  int machine() const { return cluster.gpus[visible[0]].machine; }
};

Process& process();

// This thread's GPU. As in CUDA's runtime, a thread that has set none gets a context on device 0.
int current_gpu();

// The owners of the memory that this process has mapped.
std::set<int> mapped_owners();

void copy_pattern(const gpu::PatternCopy& copy);

// The driver's function of this name that concerns memory, or null.
void* memory_function(std::string_view name);

template <class Lambda>
void* as_function(Lambda lambda) {
  return reinterpret_cast<void*>(+lambda);
}

}  // namespace tokenyard::fake
