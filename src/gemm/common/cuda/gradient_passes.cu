// The passes of gradient_passes.h. A lane takes a vec8 at a time.
#include "formats/cuda/decoding.cuh"
#include "gemm/common/alignment.h"
#include "gemm/common/cuda/derivative.cuh"
#include "gemm/common/cuda/tile_queue.cuh"
#include "gemm/common/gradient_passes.h"

namespace tokenyard::gpu {
namespace {

constexpr int kGradientWarps = 16;
constexpr int kThreads = kGradientWarps * kWarp;
constexpr int kStride = kWarp * 8;  // Columns that a warp takes at a time.

// What all passes take. Each uses some of it.
struct PassArgs {
  GroupList list;
  int width = 0;
  Matrix from, to, weights;
};

template <class Job>
struct JobArgs : PassArgs {
  Job job;
};

template <DType kType>
__device__ void read_vec8(const Matrix& matrix, int row, int column, int width, Vec8& values) {
  if (matrix.dtype == kType) return unpack_vec8<kType>(load_vec8(matrix, row, column, width), values);
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = column + i < width ? matrix.real(row, column + i) : 0.0F;
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1)
    differentiate(const __grid_constant__ JobArgs<Derivative> args) {
  await_previous_kernel();
  for_each_span<kGradientWarps>(
      args.list, ceil_div(args.width, 2 * kStride), [&](int /*group*/, int row, int span) {
        const Derivative& job = args.job;
        const int first = span * 2 * kStride + lane_index() * 8;
        uint4 grads[2];
        DerivativeInputs inputs[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int column = first + i * kStride;
          grads[i] = load_vec8(args.from, row, column, job.width);
          inputs[i] = {load_vec8(job.gate, row, column, job.width),
                       load_vec8(job.up, row, column, job.up ? job.width : 0), job.weight_of(row)};
        }
        with_partials(job.activation, [&](auto partials_at) {
#pragma unroll
          for (int i = 0; i < 2; ++i) {
            const int column = first + i * kStride;
            const DerivativeOutputs found =
                derive<kType>(partials_at, grads[i], inputs[i], job.width - column);
            store_vec8(found.d_gate, job.d_gate, row, column, job.width);
            if (job.d_up) store_vec8(found.d_up, job.d_up, row, column, job.width);
            if (job.intermediate) store_vec8(found.intermediate, job.intermediate, row, column, job.width);
            if (job.dots && column < job.width && column % kDotColumns == 0)
              job.dots.row(row).at<float>(column / kDotColumns) = found.dot;
          }
        });
      });
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1) dot_rows(const __grid_constant__ JobArgs<RowDots> args) {
  await_previous_kernel();
  const RowDots& job = args.job;
  for_each_span<kGradientWarps>(args.list, 1, [&](int group, int row, int /*span*/) {
    float dot = 0;
    for (int part = lane_index(); part < job.part_count; part += kWarp)
      dot += job.parts.row(row).at<float>(part);
    const float scale = job.scales ? job.scales.real(row) : 1.0F;
    for (int column = lane_index() * 8; job.a && column < job.width; column += kStride) {
      Vec8 a;
      Vec8 b = {};
      read_vec8<kType>(job.a, row, column, job.width, a);
      if (job.b) read_vec8<kType>(job.b, job.b_by_group ? group : row, column, job.width, b);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        dot = fmaf(a[i], b[i], dot);
        a[i] *= scale;
      }
      if (job.scales) store_vec8(pack_vec8<kType>(a), job.a, row, column, job.width);
    }
    dot = inclusive_warp_sum(dot);
    if (job.dots && lane_index() == kWarp - 1) job.dots.row(row).at<float>(0) = dot;
  });
}

// dot_rows with nothing but parts, which are so few that a lane takes a row.
__global__ void __launch_bounds__(kThreads, 1) sum_parts(const __grid_constant__ JobArgs<RowDots> args) {
  await_previous_kernel();
  const WarpShare share(warp_index(), kGradientWarps);
  const Tiling tiling{kWarp, 1};
  for_each_tile(args.list, tiling, static_cast<int>(share.first), share.stride, [&](const TilePlace& place) {
    const int offset = place.index * kWarp + lane_index();
    if (offset >= place.count) return;
    float dot = 0;
#pragma unroll 4
    for (int part = 0; part < args.job.part_count; ++part)
      dot += args.job.parts.row(place.start + offset).at<float>(part);
    args.job.dots.row(place.start + offset).at<float>(0) = dot;
  });
}

// A block takes kStride columns of one group, and its warps share out the rows.
template <DType kType>
__global__ void __launch_bounds__(kThreads, 1) sum_groups(const __grid_constant__ PassArgs args) {
  await_previous_kernel();
  auto& partial = *reinterpret_cast<float (*)[kGradientWarps][kStride]>(shared_memory());
  const int warp = warp_index();
  const int spans = ceil_div(args.width, kStride);
  for (auto item = static_cast<int>(blockIdx.x); item < args.list.groups * spans;
       item += static_cast<int>(gridDim.x)) {
    const auto [start, count] = args.list.span(item / spans);
    const int first = item % spans * kStride;
    Vec8 sums = {};
#pragma unroll 4
    for (int offset = warp; offset < count; offset += kGradientWarps) {
      const int row = start + offset;
      Vec8 values;
      unpack_vec8<kType>(load_vec8(args.from, row, first + lane_index() * 8, args.width), values);
      const float weight = args.weights ? args.weights.row(row).at<float>(0) : 1.0F;
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] = fmaf(weight, values[i], sums[i]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) partial[warp][lane_index() * 8 + i] = sums[i];
    __syncthreads();
    if (const auto column = static_cast<int>(threadIdx.x); column < min(kStride, args.width - first)) {
      float total = 0;
      for (const auto& line : partial) total += line[column];
      store_real(args.to.row(item / spans), args.to.dtype, first + column, total);
    }
    __syncthreads();
  }
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1) add_rows(const __grid_constant__ PassArgs args) {
  await_previous_kernel();
  for_each_span<kGradientWarps>(args.list, 1, [&](int /*group*/, int row, int /*span*/) {
    for (int column = lane_index() * 8; column < args.width; column += kStride) {
      Vec8 a, b;
      unpack_vec8<kType>(load_vec8(args.from, row, column, args.width), a);
      unpack_vec8<kType>(load_vec8(args.to, row, column, args.width), b);
#pragma unroll
      for (int i = 0; i < 8; ++i) a[i] += b[i];
      store_vec8(pack_vec8<kType>(a), args.to, row, column, args.width);
    }
  });
}

// A warp takes kStride columns of a block of rows, and reads them twice.
template <DType kType>
__global__ void __launch_bounds__(kThreads, 1) round_columns(const __grid_constant__ PassArgs args) {
  await_previous_kernel();
  const WarpShare share(warp_index(), kGradientWarps);
  const Tiling tiling{kColumnBlock, ceil_div(args.width, kStride)};
  for_each_tile(args.list, tiling, static_cast<int>(share.first), share.stride, [&](const TilePlace& place) {
    const Tile tile = tiling.full_tile(place);
    const int column = tile.column * kStride + lane_index() * 8;
    const auto for_each_row = [&](auto body) {
#pragma unroll 4
      for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) {
        Vec8 values;
        unpack_vec8<kType>(load_vec8(args.from, row, column, args.width), values);
        body(row, values);
      }
    };
    std::uint32_t amaxes[8] = {};
    for_each_row([&](int /*row*/, const Vec8& values) {
#pragma unroll
      for (int i = 0; i < 8; ++i) amaxes[i] = max(amaxes[i], magnitude_bits(values[i]));
    });
    Vec8 scales, inverses;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      scales[i] = block_scale(Format::kFp8, amaxes[i], true, 1.0F).divisor;
      inverses[i] = 1.0F / scales[i];
    }
    for_each_row([&](int row, Vec8& values) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] *= inverses[i];
      decode_e4m3(encode_e4m3(values), values);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] *= scales[i];
      store_vec8(pack_vec8<kType>(values), args.to, row, column, args.width);
    });
  });
}

struct Stack {
  WeightView view;
  int n;
  bool loads_vec8;
};

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1) widen_weights(const __grid_constant__ JobArgs<Stack> args) {
  await_previous_kernel();
  const Stack& stack = args.job;
  const WarpShare share(warp_index(), kGradientWarps);
  for (std::int64_t line = share.first; line < std::int64_t{args.list.groups} * stack.n;
       line += share.stride) {
    const auto group = static_cast<int>(line / stack.n);
    if (args.list.span(group).count == 0) continue;
    const ValueRow from = stack.view.row(group, static_cast<int>(line % stack.n));
    const float outer = stack.view.outer(group, static_cast<int>(line % stack.n));
    for (int column = lane_index() * 8; column < args.width; column += kStride) {
      Vec8 values;
      if (stack.loads_vec8)
        decode_vec8(from.format, from.scale_dtype, fetch_vec8(from, column), outer, values);
      *reinterpret_cast<uint4*>(args.to.row(line).from(column).data) =
          stack.loads_vec8 ? pack_vec8<kType>(values) : gather_values<kType>(from, outer, column, args.width);
    }
  }
}

// A warp takes 32 rows, and its lanes share out the groups to find which are used.
__global__ void __launch_bounds__(kThreads, 1) clear_unused(const __grid_constant__ PassArgs args) {
  await_previous_kernel();
  const WarpShare share(warp_index(), kGradientWarps);
  const int halves = size_of(args.to.dtype) / 2;
  const int vectors = args.to.aligned() ? args.width * halves / 8 : 0;
  for (std::int64_t first = share.first * kWarp; first < args.list.capacity;
       first += std::int64_t{share.stride} * kWarp) {
    const auto bits_below = [&](std::int64_t row) {
      return row - first >= kWarp ? kAllLanes : row <= first ? 0U : (1U << (row - first)) - 1;
    };
    unsigned used = 0;
    for (int group = lane_index(); group < args.list.groups; group += kWarp) {
      const auto [start, count] = args.list.span(group);
      used |= bits_below(std::int64_t{start} + count) & ~bits_below(start);
    }
    for (unsigned left = ~__reduce_or_sync(kAllLanes, used) & bits_below(args.list.capacity); left != 0;
         left &= left - 1) {
      const Row row = args.to.row(first + lowest_bit(left));
      for (int i = lane_index(); i < vectors; i += kWarp) reinterpret_cast<uint4*>(row.data)[i] = {};
      for (int column = vectors * 8 / halves + lane_index(); column < args.width; column += kWarp)
        store_real(row, args.to.dtype, column, 0.0F);
    }
  }
}

template <DType kType>
struct Kernels {
  Kernel<JobArgs<Derivative>> differentiating{differentiate<kType>};
  Kernel<JobArgs<RowDots>> dotting{dot_rows<kType>};
  Kernel<PassArgs> summing{sum_groups<kType>};
  Kernel<PassArgs> adding{add_rows<kType>};
  Kernel<PassArgs> rounding{round_columns<kType>};
  Kernel<JobArgs<Stack>> widening{widen_weights<kType>};
};

const Kernels<DType::kBFloat16> kForBFloat16;
const Kernels<DType::kFloat16> kForFloat16;
const Kernel kSumParts(sum_parts);
const Kernel kClear(clear_unused);

class KernelPasses final : public GradientPasses {
 public:
  KernelPasses(const Groups& groups, std::int64_t capacity, const Context& context)
      : queue_(groups.counts.device, context), list_(groups, capacity) {}

  void differentiate(const Matrix& grad, const Derivative& job) override {
    for_type(grad, [&](const auto& all) { launch(all.differentiating, {{list_, job.width, grad}, job}); });
  }

  void dot_rows(const RowDots& job) override {
    if (!job.a && job.dots) return launch(kSumParts, {{list_}, job});
    for_type(job.a, [&](const auto& all) { launch(all.dotting, {{list_}, job}); });
  }

  void sum_groups(const Matrix& rows, const Matrix& weights, int width, const Matrix& sums) override {
    for_type(rows, [&](const auto& all) {
      launch(all.summing, {list_, width, rows, sums, weights}, kGradientWarps * kStride * sizeof(float));
    });
  }

  void add_rows(const Matrix& from, int width, const Matrix& to) override {
    for_type(to, [&](const auto& all) { launch(all.adding, {list_, width, from, to}); });
  }

  void round_columns(const Matrix& from, int width, const Matrix& to) override {
    for_type(to, [&](const auto& all) { launch(all.rounding, {list_, width, from, to}); });
  }

  void widen_weights(const Weights& from, const Matrix& to) override {
    const Stack stack{WeightView(from), from.n(), has_vec8_rows(from)};
    for_type(to, [&](const auto& all) { launch(all.widening, {{list_, from.k(), {}, to}, stack}); });
  }

  void clear_unused(const Matrix& rows, int width) override { launch(kClear, {list_, width, {}, rows}); }

 private:
  template <class Body>
  static void for_type(const Matrix& matrix, Body body) {
    matrix.dtype == DType::kFloat16 ? body(kForFloat16) : body(kForBFloat16);
  }

  template <class Args>
  void launch(const Kernel<Args>& kernel, const Args& args, int shared_bytes = 0) const {
    kernel.launch(queue_, {queue_.sms, kThreads, shared_bytes}, args);
  }

  Queue queue_;
  GroupList list_;
};

}  // namespace

std::unique_ptr<GradientPasses> make_passes(const Groups& groups, std::int64_t capacity,
                                            const Context& context) {
  return std::make_unique<KernelPasses>(groups, capacity, context);
}

}  // namespace tokenyard::gpu
