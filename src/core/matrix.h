// The view of a tensor that kernels take: plain data, with strides in bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/number.h"
#include "core/portable.h"
#include "tokenyard/tensor.h"

namespace tokenyard {

struct Row {
  std::byte* data = nullptr;
  std::int64_t step = 0;  // Bytes from one element to the next.

  template <class T>
  TY_HD T& at(std::int64_t column) const {
    return *reinterpret_cast<T*>(data + column * step);
  }
  TY_HD Row from(std::int64_t column) const { return {data + column * step, step}; }
};

TY_HD void store_real(Row row, DType dtype, std::int64_t column, float value) {
  if (dtype == DType::kFloat32) {
    row.at<float>(column) = value;
  } else {
    row.at<std::uint16_t>(column) = dtype == DType::kBFloat16 ? to_bfloat16(value) : to_float16(value);
  }
}

struct Matrix {
  std::byte* data = nullptr;
  std::int64_t row_step = 0;
  std::int64_t column_step = 0;
  DType dtype = DType::kFloat32;

  Matrix() = default;

  // A vector is a matrix of one column.
  explicit Matrix(const Tensor& tensor)
      : data(tensor.as<std::byte>()),
        row_step(tensor.strides[0] * size_of(tensor.dtype)),
        column_step((tensor.ndim == 2 ? tensor.strides[1] : 1) * size_of(tensor.dtype)),
        dtype(tensor.dtype) {}

  explicit Matrix(const std::optional<Tensor>& tensor) : Matrix(tensor ? Matrix(*tensor) : Matrix()) {}

  TY_HD explicit operator bool() const { return data != nullptr; }
  TY_HD Row row(std::int64_t index) const { return {data + index * row_step, column_step}; }

  TY_HD std::int64_t integer(std::int64_t index, std::int64_t column = 0) const {
    return dtype == DType::kInt64 ? row(index).at<std::int64_t>(column) : row(index).at<std::int32_t>(column);
  }

  TY_HD float real(std::int64_t index, std::int64_t column = 0) const {
    if (dtype == DType::kFloat32) return row(index).at<float>(column);
    const auto bits = row(index).at<std::uint16_t>(column);
    return dtype == DType::kBFloat16 ? from_bfloat16(bits) : from_float16(bits);
  }

  // Whether rows are contiguous and start on 16 bytes, as TMA needs.
  TY_HD bool aligned() const {
    return column_step == size_of(dtype) && row_step % 16 == 0 &&
           reinterpret_cast<std::uintptr_t>(data) % 16 == 0;
  }
};

// One matrix, or vector, of a stack of them.
inline Matrix matrix_of(const Tensor& stack, std::int64_t index) {
  Tensor one = stack.slice(0, index, 1);
  one.ndim = stack.ndim - 1;
  one.strides = {stack.strides[1], stack.strides[2]};
  return Matrix(one);
}

}  // namespace tokenyard
