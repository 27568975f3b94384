#include "gemm/sm90/tensor_map.h"

#include <array>

#include "core/cuda/runtime.h"

namespace tokenyard::sm90 {

bool valid_stride(std::int64_t stride) {
  return stride > 0 && stride % 8 == 0 && stride < std::int64_t{1} << 39;
}

bool has_lines(const Tensor& tensor, int dim) {
  for (int other = 0; other < tensor.ndim; ++other) {
    if (tensor.shape[other] == 1) continue;
    if (other == dim ? tensor.strides[other] != 1 : !valid_stride(tensor.strides[other])) return false;
  }
  return reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0;
}

CUtensorMap tensor_map(void* data, std::initializer_list<Axis> axes) {
  constexpr int kMostAxes = 5;
  std::array<cuuint64_t, kMostAxes> sizes{}, strides{};
  std::array<cuuint32_t, kMostAxes> box{};
  constexpr std::array<cuuint32_t, kMostAxes> kSteps{1, 1, 1, 1, 1};
  int rank = 0;
  for (const Axis& axis : axes) {
    sizes[rank] = axis.size;
    strides[rank] = axis.size == 1 ? 16 : axis.stride * 2;
    box[rank++] = axis.box;
  }
  CUtensorMap map{};
  gpu::check(TY_DRIVER(cuTensorMapEncodeTiled)(
                 &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, data, sizes.data(), &strides[1], box.data(),
                 kSteps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                 box[0] == 64 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_64B,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
             "cuTensorMapEncodeTiled");
  return map;
}

}  // namespace tokenyard::sm90
