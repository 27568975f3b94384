// Chooses a problem's kernel, and adds the passes that its formats and layouts need. The choice never depends
// on the number of rows, so neither do a row's bits.
#include <cstdint>

#include "gemm/common/cuda/args.h"
#include "gemm/common/layout.h"

namespace tokenyard::gpu {
namespace {

bool writable(const GemmProblem& problem) {
  return problem.padded_out || (is_aligned_along(problem.out.data, 1) && problem.w.n() % 8 == 0);
}

// The 16-bit type in which to multiply.
DType working_type(const GemmProblem& problem) {
  if (problem.w.format == Format::kPlain) return problem.w.data.dtype;
  if (problem.rows.format == Format::kPlain) return problem.rows.data.dtype;
  return problem.out.format == Format::kPlain ? problem.out.data.dtype : DType::kBFloat16;
}

// For 16-bit weights that a kernel can read fast only apart from each other, or only as one. Gate and up go
// through memory, and a pass of its own applies the activation. Returns false if that would gain nothing.
bool run_unfused(const GemmProblem& problem, const Weights& up_weights, const Queue& queue,
                 const Context& context) {
  if (problem.w.format != Format::kPlain) return false;
  const std::optional<Weights> whole = interleaved_columns(problem.w, up_weights);
  const auto in_lines = [](const Weights& w) {
    return is_aligned_along(w.data, 2) || is_aligned_along(w.data, 1);
  };
  if (whole ? !in_lines(*whole) : !queue.wgmma || !in_lines(problem.w) || !in_lines(up_weights)) return false;

  const Tensor& rows = problem.rows.data;
  const std::int64_t n = problem.w.n();
  const std::int64_t half = round_up<std::int64_t>(n, 8);
  const Tensor both = context.allocate({rows.shape[0], 2 * half}, rows.dtype, rows.device);
  const auto multiply = [&](const Weights& w, const Tensor& out) {
    gpu::run({.rows = rows, .w = w, .groups = problem.groups, .out = out, .padded_out = true}, context);
    return out;
  };
  if (whole) {
    multiply(*whole, both.slice(1, 0, 2 * n));
    apply_gate(queue, problem, both.slice(1, 0, n, 2), both.slice(1, 1, n, 2));
  } else {
    apply_gate(queue, problem, multiply(problem.w, both.slice(1, 0, n)),
               multiply(up_weights, both.slice(1, half, n)));
  }
  return true;
}

}  // namespace

bool is_tma_stride(std::int64_t bytes) {
  return bytes > 0 && bytes % 16 == 0 && bytes < std::int64_t{1} << 40;
}

bool is_aligned_along(const Tensor& tensor, int dim) {
  for (int other = 0; other < tensor.ndim; ++other) {
    if (tensor.shape[other] == 1) continue;
    const std::int64_t stride = tensor.strides[other];
    if (other == dim ? stride != 1 : !is_tma_stride(stride * size_of(tensor.dtype))) return false;
  }
  return reinterpret_cast<std::uintptr_t>(tensor.data) % 16 == 0;
}

std::optional<Weights> interleaved_columns(const Weights& gate, const Weights& up) {
  if (gate.data.strides != up.data.strides || gate.data.strides[1] != 2 ||
      up.data.as<std::uint16_t>() != gate.data.as<std::uint16_t>() + 1)
    return std::nullopt;
  Weights whole = gate;
  whole.data.shape[1] *= 2;
  whole.data.strides[1] = 1;
  return whole;
}

bool rounds_to_fp8(const GemmProblem& problem, const Context& context) {
  return Queue(problem.rows.data.device, context).wgmma && has_4_bits(problem.w.format) &&
         sm90::takes(problem);
}

bool saves_preactivation(const GemmProblem& problem, const Context& context) {
  return Queue(problem.rows.data.device, context).wgmma && problem.out.format == Format::kPlain &&
         problem.out.data.dtype == working_type(problem) && sm90::takes(problem) &&
         sm90::saves_preactivation(problem);
}

bool run_derivative(const GemmProblem& problem, const Derivative& derivative, const Context& context) {
  const OnDevice on(problem.rows.data.device);
  const Queue queue(problem.rows.data.device, context);
  if (!queue.wgmma || !sm90::takes(problem, derivative)) return false;
  sm90::run(problem, derivative, queue, context);
  return true;
}

void run(const GemmProblem& given, const Context& context) {
  const Tensor& rows = given.rows.data;
  const OnDevice on(rows.device);
  const Queue queue(rows.device, context);
  const DType type = working_type(given);
  if (!writable(given)) return run_via_scratch(type, given, context);
  if (queue.wgmma && is_aligned_along(rows, 1) && sm90::takes_fp8(given))
    return sm90::run_fp8(given, queue, context);
  if (given.out.format != Format::kPlain || given.out.data.dtype != type)
    return run_via_scratch(type, given, context);

  GemmProblem problem = given;
  if (given.rows.format != Format::kPlain || !is_aligned_along(rows, 1)) {
    problem.rows = scratch_rows(Format::kPlain, type, rows.shape[0], given.w.k(), rows.device, context);
    gpu::convert_rows(given.rows, problem.rows, given.groups, context);
  }
  if (queue.wgmma && sm90::takes(problem)) return sm90::run(problem, queue, context);
  if (problem.up && run_unfused(problem, *problem.up, queue, context)) return;
  sm80::run(problem, queue);
  tokenyard::zero_padding(problem, context);
}

}  // namespace tokenyard::gpu
