// The few functions of NCCL that tokenyard calls. The library is loaded when it is first needed, so nothing
// of NCCL's is needed to build. If the process has a copy already, as PyTorch's does, that one is used.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>

namespace tokenyard::gpu {

struct Nccl {
  using Comm = struct Opaque*;
  struct Id {
    std::array<char, 128> bytes;
  };

  static constexpr int kBytes = 1;  // ncclUint8
  static constexpr int kSystemError = 2, kRemoteError = 6;

  // Throws if it cannot be loaded.
  static const Nccl& get();

  void check(int result, const char* what) const;

  int (*make_id)(Id* id);
  int (*init)(Comm* comm, int ranks, Id id, int rank);
  int (*destroy)(Comm comm);
  int (*abort)(Comm comm);
  int (*async_error)(Comm comm, int* result);
  int (*group_start)();
  int (*group_end)();
  int (*send)(const void* data, std::size_t count, int type, int peer, Comm comm, cudaStream_t stream);
  int (*receive)(void* data, std::size_t count, int type, int peer, Comm comm, cudaStream_t stream);
  const char* (*describe)(int result);
  const char* (*last_error)(Comm comm);
};

}  // namespace tokenyard::gpu
