// The passes that some formats and layouts need around a GEMM. They touch only the groups' rows.
#include "formats/cuda/decoding.cuh"
#include "formats/cuda/fp8_rows.cuh"
#include "gemm/common/activate.h"
#include "gemm/common/cuda/tile_queue.cuh"

namespace tokenyard::gpu {
namespace {

constexpr int kWarps = 16;
constexpr int kFewRows = 1024;
constexpr int kSpan = RowQuantizer::kSpan;

struct GateArgs {
  GroupList list;
  Matrix gate, up;
  EpilogueArgs epilogue;
};

__global__ void __launch_bounds__(kWarps* kWarp, 1) gate_rows(const __grid_constant__ GateArgs args) {
  await_previous_kernel();
  const EpilogueArgs& epilogue = args.epilogue;
  for_each_span<kWarps>(args.list, ceil_div(epilogue.n, kSpan), [&](int group, int row, int span) {
    const float weight = epilogue.weighs_results() ? epilogue.early_weight_of<DType::kFloat16>(row) : 1.0F;
    const int end = min((span + 1) * kSpan, epilogue.n);
    with_activation<true>(epilogue.activation, [&](auto activate) {
#pragma unroll 4
      for (int column = span * kSpan + lane_index(); column < end; column += kWarp) {
        const auto bias = [&](int part) {
          return epilogue.bias[part] ? epilogue.bias[part].real(group, column) : 0.0F;
        };
        const float value =
            weight * activate(args.gate.real(row, column) + bias(0), args.up.real(row, column) + bias(1));
        epilogue.out.row(row).at<std::uint16_t>(column) =
            epilogue.out.dtype == DType::kBFloat16 ? to_bfloat16(value) : to_float16(value);
      }
    });
  });
}

struct WidenArgs {
  SpanList list;
  ValueMatrix from;
  Matrix to;
  int width;
};

template <DType kType>
__global__ void __launch_bounds__(kWarps* kWarp, 1) widen_rows(const __grid_constant__ WidenArgs args) {
  await_previous_kernel();
  constexpr int kStride = kWarp * 8;
  __builtin_assume(!is_int4(args.from.format));
  const bool vectors =
      has_vec8_rows(args.from.format, args.from.planes.of[kData], args.width) && args.to.aligned();
  for_each_span<kWarps>(args.list, ceil_div(args.width, kSpan), [&](int group, int row, int span) {
    const ValueRow from = args.list.row_of(args.from, group, row);
    const float outer = args.from.outer(row);
    const Row to = args.to.row(row);
    const int first = span * kSpan + lane_index() * 8;
    if (!vectors) {
      for (int column = first; column < min(first + kSpan, args.width); column += kStride)
        scatter_vec8(gather_values<kType>(from, outer, column, args.width), to.from(column),
                     args.width - column);
      return;
    }
    CodedVec8 coded[kSpan / kStride] = {};
#pragma unroll
    for (int i = 0; i < kSpan / kStride; ++i) {
      if (first + i * kStride < args.width) coded[i] = fetch_vec8(from, first + i * kStride);
    }
#pragma unroll
    for (int i = 0; i < kSpan / kStride; ++i) {
      Vec8 values;
      decode_vec8(from.format, from.scale_dtype, coded[i], outer, values);
      if (first + i * kStride < args.width)
        *reinterpret_cast<uint4*>(to.from(first + i * kStride).data) = pack_vec8<kType>(values);
    }
  });
}

struct QuantizeArgs {
  SpanList list;
  QuantizeJob job;
  bool after_primary;
};

__global__ void __launch_bounds__(kWarps* kWarp, 1) quantize_rows(const __grid_constant__ QuantizeArgs args) {
  await_previous_kernel();
  const RowQuantizer quantizer(args.job, 0);
  const bool whole_rows = has_row_scale(args.job.format);
  for_each_span<kWarps>(
      args.list, whole_rows ? 1 : ceil_div(args.job.width, kSpan), [&](int /*group*/, int row, int span) {
        whole_rows ? quantizer.quantize_row(row) : quantizer.quantize_span(row, span * kSpan, 1.0F);
      });
}

template <int kRowWarps>
__global__ void __launch_bounds__(kRowWarps* kWarp, 1)
    quantize_fp8_rows(const __grid_constant__ QuantizeArgs args) {
  // After a primary, the groups can be read at once.
  args.after_primary ? let_next_kernel_start() : await_previous_kernel();
  for_each_span<kRowWarps>(args.list, 1, [&](int /*group*/, int row, int /*span*/) {
    await_previous_kernel();
    quantize_held_row<kRowWarps>(args.job, row);
  });
  await_previous_kernel();
}

const Kernel kGate(gate_rows);
const Kernel kWidenToBFloat16(widen_rows<DType::kBFloat16>);
const Kernel kWidenToFloat16(widen_rows<DType::kFloat16>);
const Kernel kQuantize(quantize_rows);
const HeldRowKernels<QuantizeArgs> kQuantizeFp8Rows{
    Kernel(quantize_fp8_rows<32>), Kernel(quantize_fp8_rows<16>), Kernel(quantize_fp8_rows<8>)};

}  // namespace

void apply_gate(const Queue& queue, const GemmProblem& problem, const Tensor& gate, const Tensor& up) {
  kGate.launch(queue, {queue.sms, kWarps * kWarp},
               {{problem.groups, gate.shape[0]}, Matrix(gate), Matrix(up), EpilogueArgs(problem)});
}

void convert_rows(const Values& from, const Values& to, const Spans& groups, const Context& context,
                  bool after_primary) {
  Queue queue(to.data.device, context);
  const Grid grid{queue.sms, kWarps * kWarp};
  const SpanList list(groups, to.data.shape[0]);
  const int width = static_cast<int>(width_of(from));
  if (to.format != Format::kPlain) {
    QuantizeArgs args{list, {to.format, false, width, Matrix(from.data), {}, Planes(to)}, after_primary};
    if (!kQuantizeFp8Rows.take(args.job)) return kQuantize.launch(queue, grid, args);
    // A few rows leave most SMs to the secondary, which loads its first weights meanwhile. They are scratch
    // rows, and quantising all of them takes less time than finding the groups'.
    if (after_primary && list.capacity <= kFewRows) {
      args.list = {whole_span(queue.device), list.capacity};
      queue.sms = std::min({ceil_div(list.capacity, 16), 32, queue.sms});
    }
    return kQuantizeFp8Rows.launch(queue, args);
  }
  (to.data.dtype == DType::kBFloat16 ? kWidenToBFloat16 : kWidenToFloat16)
      .launch(queue, grid, {list, ValueMatrix(from), Matrix(to.data), width});
}

}  // namespace tokenyard::gpu
