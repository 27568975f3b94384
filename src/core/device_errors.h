// What kernels find in calls that have no exchange. It lives in host memory, so reading it waits for nothing.
#pragma once

#include <cstdint>

#include "core/portable.h"
#include "tokenyard/tensor.h"

namespace tokenyard {

struct DeviceErrors {
  std::int64_t bad_id = 0;  // 0, or an id past the last of `experts`.
  std::int32_t experts = 0;
  std::uint32_t group_outside_rows = 0;
  std::uint32_t groups_overlap = 0;

  TY_HD void note_bad_id(std::int64_t id, int of_experts) {
    experts = of_experts;
    store_release(bad_id, id);
  }
};

// The one that all GPUs of the process share, for check() to read. Null for the CPU, whose calls throw.
DeviceErrors* device_errors(Device device);

// Throws one of them, and forgets it.
void throw_found(DeviceErrors& errors);

namespace gpu {
DeviceErrors* allocate_errors(Device device);
void await_stream(Device device, void* stream);
}  // namespace gpu

}  // namespace tokenyard
