// The host side of CUDA: errors, devices and launches.
//
// The runtime is linked statically and driver functions are looked up by name, so the library loads on a
// machine with no driver.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "tokenyard/context.h"

namespace tokenyard::gpu {

inline constexpr int kWarp = 32;

void check(cudaError_t status, const char* what);
void check(CUresult status, const char* what);

void* driver_function(const char* name);

// The driver function `name`, looked up once.
#define TY_DRIVER(name)                                                                \
  ([] {                                                                                \
    static const auto function =                                                       \
        reinterpret_cast<decltype(&(name))>(::tokenyard::gpu::driver_function(#name)); \
    return function;                                                                   \
  }())

std::optional<std::string> why_unsupported(Device device);
std::string describe_kernels(Device device);
int sm_count(Device device);
std::shared_ptr<void> allocate(std::int64_t bytes, Device device, void* stream);

// Makes `device` this thread's current device for a scope.
class OnDevice {
 public:
  explicit OnDevice(Device device);
  ~OnDevice();
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;

 private:
  int previous_ = -1;
};

// Loads every Kernel onto `device`, once. Loading one later could wait for the device to go idle, which never
// happens while another thread's kernel is waiting for this one.
void load_kernels(Device device);

struct Grid {
  int blocks = 1;
  int threads = kWarp;
  int shared_bytes = 0;
  int cluster = 1;
};

// Where a call's kernels run, and on how many SMs at most.
struct Queue {
  Queue(Device on, const Context& context);
  Device device;
  cudaStream_t stream;
  int sms;
  int shared_bytes;  // The most for one block.
  bool hopper;  // Or later: it has TMA and dependent launches, unless TOKENYARD_PORTABLE says to do without.
  bool wgmma;   // Hopper itself, likewise.
  bool whole_device;  // Whether `sms` is all of them.
};

void register_kernel(const void* function) noexcept;
void launch_kernel(const void* function, const Queue& queue, const Grid& grid, const void* args);

// A kernel of one argument. Define it at namespace scope, so that load_kernels knows of it. The kernel starts
// with await_previous_kernel().
template <class Args>
class Kernel {
 public:
  explicit Kernel(void (*function)(Args)) noexcept : function_(reinterpret_cast<const void*>(function)) {
    register_kernel(function_);
  }
  void launch(const Queue& queue, const Grid& grid, const Args& args) const {
    launch_kernel(function_, queue, grid, &args);
  }

 private:
  const void* function_;
};

}  // namespace tokenyard::gpu
