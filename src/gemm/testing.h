// Problems for the tests of select_kernel(). Their tensors have addresses but no memory.
#pragma once

#include <cstdint>

#include "gemm/select.h"

namespace tokenyard::fakes {

inline constexpr DeviceInfo kH100{.capability = 90, .sms = 132, .shared_bytes = 227 * 1024};
inline constexpr DeviceInfo kA100{.capability = 80, .sms = 108, .shared_bytes = 163 * 1024};
inline constexpr std::int64_t kGroups = 8;

// Each has an aligned address of its own.
inline Tensor fake(std::initializer_list<std::int64_t> shape, DType dtype = DType::kBFloat16) {
  static std::uintptr_t address = 0;
  address += std::uintptr_t{1} << 32;
  return Tensor::dense(same_bits<void*>(address), shape, dtype, Device::cuda(0));
}

inline Weights fake_weights(Format format, std::int64_t n, std::int64_t k) {
  if (format == Format::kPlain) return Weights(fake({kGroups, n, k}));
  const RowShape row(format, DType::kUInt8, static_cast<int>(k));
  const std::int64_t scale_rows = format == Format::kFp8Block ? (n + 127) / 128 : n;
  return Weights({format, fake({kGroups, n, row.count[kData]}, DType::kUInt8),
                  fake({kGroups, scale_rows, row.count[kScales]}, row.dtype[kScales])});
}

inline Values fake_fp8_rows(std::int64_t rows, std::int64_t k) {
  return {Format::kFp8, fake({rows, k}, DType::kUInt8), fake({rows, (k + 127) / 128}, DType::kFloat32)};
}

inline Groups fake_groups() { return {fake({kGroups}, DType::kInt32), fake({kGroups}, DType::kInt32)}; }

// A GEMM with no epilogue, and `rows` rows in each group.
inline GemmProblem fake_gemm(Format format, std::int64_t n = 512, std::int64_t k = 1024,
                             std::int64_t rows = 64) {
  return {.rows = format == Format::kFp8Block ? fake_fp8_rows(kGroups * rows, k) : fake({kGroups * rows, k}),
          .w = fake_weights(format, n, k),
          .groups = fake_groups(),
          .out = fake({kGroups * rows, n})};
}

// The first GEMM of an expert, on the two halves of one gate_up.
inline GemmProblem fake_gated_gemm(Format format, int inner = 256) {
  GemmProblem problem = fake_gemm(format, std::int64_t{2} * inner);
  problem.up = problem.w.rows(inner, inner);
  problem.w = problem.w.rows(0, inner);
  problem.activation = Activation{};
  const std::int64_t rows = problem.rows.data.shape[0];
  problem.out = format == Format::kFp8Block ? fake_fp8_rows(rows, inner) : fake({rows, inner});
  problem.padded_out = true;
  return problem;
}

}  // namespace tokenyard::fakes
