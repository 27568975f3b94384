// Where a call runs, and where its results and scratch memory come from.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "tokenyard/tensor.h"

namespace tokenyard {

// Sets `data` and `owner` of a dense tensor. The memory is aligned to 16 bytes. On a GPU the owner may be
// dropped while kernels are still queued, so freeing must be ordered on the call's stream.
using Allocator = std::function<void(Tensor&)>;

struct Context {
  void* stream = nullptr;  // A cudaStream_t. Unused on the CPU.
  std::optional<int> sms;  // The most SMs, or CPU threads, that the call may use.
  Allocator allocator;     // If empty: operator new, or cudaMallocAsync on `stream`.

  Tensor allocate(std::initializer_list<std::int64_t> shape, DType dtype, Device device) const;
};

// Both run on the same GPUs.
enum class Work : std::uint8_t { kExchange, kProducts };

// Why this build cannot do `work` on `device`, or nothing if it can.
std::optional<std::string> why_unsupported(Device device, Work work);

// Which kernels a supported device runs, and why, for people to read.
std::string describe_kernels(Device device);

}  // namespace tokenyard
