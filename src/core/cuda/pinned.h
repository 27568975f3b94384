// Host memory that kernels can reach.
#pragma once

#include <mutex>
#include <new>
#include <vector>

#include "core/cuda/runtime.h"

namespace tokenyard::gpu {

// A T whose memory is reused and never freed. Freeing pinned memory waits for the whole device, where a
// thread's kernel may be waiting for this thread on another exchange.
template <class T>
class Pinned {
 public:
  Pinned() {
    const std::scoped_lock lock(pool().mutex);
    void* memory = nullptr;
    if (pool().free.empty()) {
      check(cudaHostAlloc(&memory, sizeof(T), cudaHostAllocMapped | cudaHostAllocPortable), "cudaHostAlloc");
    } else {
      memory = pool().free.back();
      pool().free.pop_back();
    }
    value_ = new (memory) T();
  }
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
  ~Pinned() {
    const std::scoped_lock lock(pool().mutex);
    pool().free.push_back(value_);
  }

  T& operator*() const { return *value_; }
  T* operator->() const { return value_; }

 private:
  struct Pool {
    std::mutex mutex;
    std::vector<T*> free;
  };

  // Never destroyed, since an Exchange may outlive any static.
  static Pool& pool() {
    static auto* const pool = new Pool();
    return *pool;
  }

  T* value_;
};

}  // namespace tokenyard::gpu
