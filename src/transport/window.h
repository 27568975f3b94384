// Memory that other processes can map: a memfd on the CPU, a CUDA virtual memory allocation on a GPU.
//
// Neither has a name, and both live until their last mapping goes. So a rank may close or die while peers
// still read its window, and nothing is left behind.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "tokenyard/tensor.h"
#include "transport/descriptor.h"

namespace tokenyard {

// Where a GPU rank's window is. Every GPU of a machine can reach pinned host memory, but only over PCIe.
enum class WindowMemory : char { kDevice, kHost };

class Window {
 public:
  virtual ~Window() = default;

  virtual std::byte* data() const = 0;

  // Where its owner's calls see it. On a GPU that is a second, private mapping, which no peer uses.
  virtual std::byte* private_data() const { return data(); }

  // On a GPU, moves the private mapping to the address that it had in the owner's last window, which has the
  // same size. Captured graphs then reach this window, while peers that still write to the last do not.
  // Nothing may be using either.
  virtual void take_private_address(Window& /*last*/) {}

  // A handle for another process to map.
  virtual Descriptor share() const = 0;

  // On GPUs that share an NVLink domain across hosts, a handle that works on all of them. Otherwise empty.
  virtual std::string fabric_handle() const { return {}; }

  // Lets another device of this process use the mapping.
  virtual void open_to(Device device) = 0;

  // Overwrites some of the window, and returns when that is done.
  virtual void initialise(std::int64_t offset, std::span<const std::byte> bytes) = 0;

  // How many calls the owner's host thread has queued, for LaunchBarrier. Only ranks of the same process see
  // it.
  struct Progress {
    std::atomic<std::int64_t> started[2];  // Dispatches, then combines.
    std::atomic<std::int64_t> finished[2];
  };
  Progress progress{};
};

// Maps `shared`, or makes a new window if that is null.
std::shared_ptr<Window> make_window(Device device, std::int64_t bytes, const Descriptor* shared,
                                    WindowMemory memory = WindowMemory::kDevice);
std::shared_ptr<Window> make_host_window(std::int64_t bytes, const Descriptor* shared);
std::shared_ptr<Window> make_cuda_window(Device device, std::int64_t bytes, const Descriptor* shared,
                                         WindowMemory memory);
std::shared_ptr<Window> map_fabric_window(Device device, std::int64_t bytes, const std::string& handle);

}  // namespace tokenyard
