// Streams and events that free themselves. They belong to the current device.
#pragma once

#include <chrono>
#include <memory>

#include "core/cuda/runtime.h"
#include "core/waiter.h"

namespace tokenyard::gpu {

class Event {
 public:
  Event() {
    cudaEvent_t made = nullptr;
    check(cudaEventCreateWithFlags(&made, cudaEventDisableTiming), "cudaEventCreate");
    event_.reset(made);
  }

  cudaEvent_t get() const { return event_.get(); }

  void record(void* stream) const {
    check(cudaEventRecord(get(), static_cast<cudaStream_t>(stream)), "cudaEventRecord");
  }

  // What `stream` queues next waits for the latest record.
  void block(void* stream, unsigned flags = cudaEventWaitDefault) const {
    check(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), get(), flags), "cudaStreamWaitEvent");
  }

  // The GPU idles until the host wakes, so this spins, as CUDA's own waits do, for longer than a layer takes.
  void wait(const Interrupt& interrupt) const {
    for (Waiter waiter(interrupt, std::chrono::milliseconds(50));; waiter.pause()) {
      const cudaError_t status = cudaEventQuery(get());
      if (status != cudaErrorNotReady) return check(status, "Waiting for the exchange's kernels");
    }
  }

 private:
  std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> event_{nullptr, cudaEventDestroy};
};

// Its blocks go ahead of other streams' when SMs come free, and it never waits for the default stream.
class HighPriorityStream {
 public:
  HighPriorityStream() {
    int lowest = 0, highest = 0;
    check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "cudaDeviceGetStreamPriorityRange");
    cudaStream_t made = nullptr;
    check(cudaStreamCreateWithPriority(&made, cudaStreamNonBlocking, highest), "cudaStreamCreate");
    stream_.reset(made);
  }

  cudaStream_t get() const { return stream_.get(); }

 private:
  std::unique_ptr<CUstream_st, decltype(&cudaStreamDestroy)> stream_{nullptr, cudaStreamDestroy};
};

inline bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace tokenyard::gpu
