// Tensors are views, as in DLPack: an address, a type, a device, and a shape with strides in elements.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>

namespace tokenyard {

enum class DType : std::uint8_t { kBFloat16, kFloat16, kFloat32, kInt32, kInt64, kUInt8 };

constexpr int size_of(DType dtype) {
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  if (dtype == DType::kUInt8) return 1;
  return dtype == DType::kInt64 ? 8 : 4;
}

struct Device {
  enum class Type : std::uint8_t { kCpu, kCuda };
  Type type = Type::kCpu;
  int index = 0;

  static constexpr Device cpu() { return {}; }
  static constexpr Device cuda(int index) { return {Type::kCuda, index}; }
  constexpr bool is_cuda() const { return type == Type::kCuda; }
  bool operator==(const Device&) const = default;
};

struct Tensor {
  static constexpr int kMaxDims = 3;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int ndim = 0;
  std::array<std::int64_t, kMaxDims> shape{};
  std::array<std::int64_t, kMaxDims> strides{};
  std::shared_ptr<void> owner;  // Keeps a result's memory alive. Inputs need none.

  // A row-major view of `data`.
  static Tensor dense(void* data, std::initializer_list<std::int64_t> shape, DType dtype, Device device = {});

  // `length` entries of dimension `dim`: start, start + step, and so on.
  Tensor slice(int dim, std::int64_t start, std::int64_t length, std::int64_t step = 1) const;

  std::int64_t elements() const;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// Expert g has rows starts[g] to starts[g] + counts[g]. Both are int32 [groups], on the rows' device.
struct Groups {
  Tensor starts;
  Tensor counts;
  std::int64_t expected_rows = 0;  // Rows in a typical group, or 0 if unknown.
};

// An expected_rows of 1 allows a kernel whose last bits depend on the other rows. No other value changes any
// bits.
inline constexpr std::int64_t kLeastInvariantRows = 2;

std::string to_string(DType dtype);
std::string to_string(Device device);

}  // namespace tokenyard
