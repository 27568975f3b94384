// Checks at set-up that a GPU's kernels really reach a peer's window. CUDA may grant peer access over a PCIe
// path whose writes ACS or an IOMMU then drops.
//
// A check area follows each window, with an entry for each rank. The owner fills its own entry with a random
// pattern. Each peer copies that to its entry, which is a remote read and a remote write. The owner compares.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "transport/window.h"

namespace tokenyard::gpu {

// The argument of the kernel that copies one entry.
struct PatternCopy {
  static constexpr int kBytes = 1024;
  const std::byte* from;
  std::byte* to;
};

class LinkCheck {
 public:
  LinkCheck(Device device, int rank, int ranks) : device_(device), rank_(rank), ranks_(ranks) {}

  // The size of a window of `bytes`, with its check area.
  std::int64_t with_area(std::int64_t bytes) const { return entry(bytes, ranks_); }

  // In each of these, `bytes` is the window's size without the area.
  void write_pattern(Window& own, std::int64_t bytes) const;
  void copy_pattern(const Window& window, std::int64_t bytes, int owner) const;

  // Returns when this rank's copies are done.
  void wait() const;

  // For each rank, whether its copy is in this rank's window.
  std::vector<bool> arrivals(const Window& own, std::int64_t bytes) const;

 private:
  static std::int64_t entry(std::int64_t bytes, int rank) {
    return ((bytes + PatternCopy::kBytes - 1) / PatternCopy::kBytes + rank) * PatternCopy::kBytes;
  }

  Device device_;
  int rank_;
  int ranks_;
};

}  // namespace tokenyard::gpu
