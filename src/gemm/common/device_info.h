// Where a running call gets the DeviceInfo for select_kernel().
#pragma once

#include <optional>

#include "tokenyard/explain.h"

namespace tokenyard {

// device_info(), for a device and an `sms` that the call has checked already.
DeviceInfo supported_device_info(Device device, std::optional<int> sms);

namespace gpu {
// Of the whole GPU. CUDA is asked only once.
const DeviceInfo& hardware_info(Device device);
}  // namespace gpu

}  // namespace tokenyard
