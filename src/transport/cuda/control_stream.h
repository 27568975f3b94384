// A stream that can write to a GPU's memory while the other streams are stuck.
//
// A thread that has filled a stuck stream's launch queue blocks with its context locked, and any other stream
// may share the stuck one's hardware queue. So the write comes from a context of its own, made when it is
// first needed. If there is no room for one, an ordinary stream is the best that is left.
#pragma once

#include <cudaTypedefs.h>

#include <map>
#include <memory>
#include <mutex>
#include <span>

#include "core/cuda/handles.h"

namespace tokenyard::gpu {

class ControlStream {
 public:
  // With `device` current. A context takes hundreds of megabytes, so a device's users share one.
  static std::shared_ptr<ControlStream> of(Device device) {
    static std::mutex mutex;
    static auto* const by_device = new std::map<int, std::weak_ptr<ControlStream>>();
    const std::scoped_lock lock(mutex);
    std::shared_ptr<ControlStream> shared = (*by_device)[device.index].lock();
    if (!shared) (*by_device)[device.index] = shared = std::make_shared<ControlStream>(device);
    return shared;
  }

  explicit ControlStream(Device device) : device_(device.index) {
    check(TY_DRIVER(cuCtxGetCurrent)(&primary_), "cuCtxGetCurrent");
  }
  ControlStream(const ControlStream&) = delete;
  ControlStream& operator=(const ControlStream&) = delete;
  ~ControlStream() {
    if (own_ != nullptr) destroy_(own_);
  }

  // It changes the thread's current context.
  void write(void* to, std::span<const std::byte> bytes) {
    const std::scoped_lock lock(mutex_);
    if (own_ == nullptr && create_(&own_, nullptr, 0, 0, device_) != CUDA_SUCCESS) own_ = nullptr;
    set_current_(own_ != nullptr ? own_ : primary_);
    CUstream stream = own_ != nullptr ? nullptr : ordinary_.get();
    copy_(reinterpret_cast<CUdeviceptr>(to), bytes.data(), bytes.size(), stream);
    synchronize_(stream);
  }

 private:
  PFN_cuCtxCreate_v11040 create_ = reinterpret_cast<PFN_cuCtxCreate_v11040>(driver_function("cuCtxCreate"));
  decltype(&cuCtxDestroy) destroy_ = TY_DRIVER(cuCtxDestroy);
  decltype(&cuCtxSetCurrent) set_current_ = TY_DRIVER(cuCtxSetCurrent);
  decltype(&cuMemcpyHtoDAsync) copy_ = TY_DRIVER(cuMemcpyHtoDAsync);
  decltype(&cuStreamSynchronize) synchronize_ = TY_DRIVER(cuStreamSynchronize);
  std::mutex mutex_;
  CUdevice device_;
  HighPriorityStream ordinary_;
  CUcontext primary_ = nullptr;
  CUcontext own_ = nullptr;
};

}  // namespace tokenyard::gpu
