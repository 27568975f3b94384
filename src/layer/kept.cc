#include "layer/kept.h"

#include "core/trace.h"
#include "formats/both_ways.h"
#include "formats/values.h"
#include "layer/experts.h"
#include "tokenyard/limits.h"

namespace tokenyard {
namespace {

// kFp8Block, laid out as weights_for() does.
[[maybe_unused]] Values allocate_stack(const Tensor& like, const Context& context) {
  const Tiles128 tiles{like.shape[0] * like.shape[1], like.shape[1], static_cast<int>(like.shape[2])};
  const Values blocks = allocate_blocks(tiles, 16, like.device, context);
  return {Format::kFp8Block, as_stack(blocks.data, like.shape[0], like.shape[1]),
          as_stack(blocks.scales, like.shape[0], tiles.down())};
}

}  // namespace

Fp8Weights quantize_for_training(const Tensor& w, const Context& context) {
  const Traced range("tokenyard quantize_for_training");
  require_sms(context.sms);
  require_supported(w.device);
  require_tensor("w", w, w.device, {{"experts"}, {"n"}, {"k"}});
  require_values("w", w);
  require_range("n, the second dimension of w,", w.shape[1], 1, std::int64_t{2} * kMaxWidth);
  require_range("k, the last dimension of w,", w.shape[2], 1, kMaxWidth);
#ifdef TOKENYARD_CUDA
  if (w.device.is_cuda() && w.elements() > 0) {
    Fp8Weights made{allocate_stack(w, context), allocate_stack(transposed(w), context)};
    if (w.strides[1] < w.strides[2]) {
      gpu::quantize_both_ways(transposed(w), made.transposed, made.weights, context);
    } else {
      gpu::quantize_both_ways(w, made.weights, made.transposed, context);
    }
    return made;
  }
#endif
  return {weights_for(Format::kFp8, Weights(w), context),
          weights_for(Format::kFp8, Weights(transposed(w)), context)};
}

void check_kept(std::string_view name, const Kept& kept, const Weights& w, Format format) {
  const Device device = w.data.device;
  const Dim experts{"experts", w.groups()};
  if (const auto& sum = kept.sum) {
    require_tensor(text(name, ".sum"), *sum, device, {experts, {"n", w.n()}, {"k", w.k()}});
    require_dtype(text(name, ".sum"), *sum, {DType::kFloat32});
    require_output(*sum, *sum, {experts, {"n"}, {"k"}});
  }
  if (!kept.transposed) return;
  const Values& turned = *kept.transposed;
  if (format != Format::kFp8 || (w.format != Format::kFp8Block && w.format != Format::kPlain) ||
      turned.format != Format::kFp8Block) {
    throw ValueError(text(name, ".transposed is ", to_string(turned.format), ", its weight is ",
                          to_string(w.format), " and format is ", to_string(format),
                          ", but they must be 'fp8_block', that or plain, and 'fp8'."));
  }
  // Not check_weights: a gate and up together may be twice as wide as that allows.
  const std::string data = text(name, ".transposed"), scales = data + ".scales";
  require_tensor(data, turned.data, device, {experts, {"k", w.k()}, {"n", w.n()}});
  require_dtype(data, turned.data, {DType::kUInt8});
  require_tensor(scales, turned.scales, device,
                 {experts, {"blocks", ceil_div(w.k(), 128)}, {"blocks", ceil_div(w.n(), 128)}});
  require_dtype(scales, turned.scales, {DType::kFloat32});
}

void check_kept(const Wanted& wanted, const Experts& weights, Format format) {
  const Stacks stacks(weights);
  check_kept("gate_up_kept", wanted.gate_up_kept, stacks.gate_up, format);
  check_kept("down_kept", wanted.down_kept, stacks.down, format);
  if (stacks.up) check_kept("up_kept", wanted.up_kept, *stacks.up, format);
}

}  // namespace tokenyard
