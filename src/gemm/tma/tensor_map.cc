#include "gemm/tma/tensor_map.h"

#include <array>

#include "core/cuda/runtime.h"

namespace tokenyard::tma {
namespace {

CUtensorMapSwizzle swizzle_of(int line_bytes) {
  if (line_bytes == 128) return CU_TENSOR_MAP_SWIZZLE_128B;
  return line_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_32B;
}

}  // namespace

CUtensorMap tensor_map(const Tensor& first, L2Promotion promotion, std::initializer_list<Axis> axes) {
  constexpr int kMaxAxes = 5;
  std::array<cuuint64_t, kMaxAxes> sizes{}, steps{};
  std::array<cuuint32_t, kMaxAxes> box{};
  constexpr std::array<cuuint32_t, kMaxAxes> kEveryElement{1, 1, 1, 1, 1};
  const int bytes = size_of(first.dtype);
  int rank = 0;
  for (const Axis& axis : axes) {
    sizes[rank] = axis.size;
    steps[rank] = axis.size == 1 ? 16 : axis.stride * bytes;
    box[rank++] = axis.box;
  }
  const CUtensorMapDataType bits =
      bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map{};
  gpu::check(TY_DRIVER(cuTensorMapEncodeTiled)(
                 &map, bytes == 4 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : bits, rank, first.data, sizes.data(),
                 &steps[1], box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                 swizzle_of(static_cast<int>(box[0]) * bytes),
                 promotion == L2Promotion::k256Bytes ? CU_TENSOR_MAP_L2_PROMOTION_L2_256B
                                                     : CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                 CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
             "cuTensorMapEncodeTiled");
  return map;
}

CUtensorMap matrix_map(const Tensor& matrix, L2Promotion promotion, int box_rows, int box_bytes) {
  return tensor_map(matrix, promotion,
                    {{matrix.shape[1], 1, box_bytes / size_of(matrix.dtype)},
                     {matrix.shape[0], matrix.strides[0], box_rows}});
}

CUtensorMap stack_map(const Tensor& w, L2Promotion promotion, int rows, int k) {
  return tensor_map(w, promotion,
                    {{w.shape[2], 1, k}, {w.shape[1], w.strides[1], rows}, {w.shape[0], w.strides[0], 1}});
}

}  // namespace tokenyard::tma
