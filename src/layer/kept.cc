#include "layer/kept.h"

#include "core/trace.h"
#include "formats/values.h"
#include "layer/experts.h"
#include "tokenyard/limits.h"

namespace tokenyard {

Fp8Weights quantize_for_training(const Tensor& w, const Context& context) {
  const Traced range("tokenyard quantize_for_training");
  require_sms(context.sms);
  require_supported(w.device);
  require_tensor("w", w, w.device, {{"experts"}, {"n"}, {"k"}});
  require_values("w", w);
  require_range("n, the second dimension of w,", w.shape[1], 1, std::int64_t{2} * kMaxWidth);
  require_range("k, the last dimension of w,", w.shape[2], 1, kMaxWidth);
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
  if (format != Format::kFp8 || w.format != Format::kFp8Block || turned.format != Format::kFp8Block) {
    throw ValueError(text(name, ".transposed is ", to_string(turned.format), ", its weight is ",
                          to_string(w.format), " and format is ", to_string(format),
                          ", but the first two must be 'fp8_block' and the last 'fp8'."));
  }
  // Not check_weights: a gate and up together may be twice as wide as that allows.
  const std::string data = text(name, ".transposed"), scales = data + ".scales";
  require_tensor(data, turned.data, device, {experts, {"k", w.k()}, {"n", w.n()}});
  require_dtype(data, turned.data, {DType::kUInt8});
  require_tensor(scales, turned.scales, device,
                 {experts, {"blocks", w.scales.shape[2]}, {"blocks", w.scales.shape[1]}});
  require_dtype(scales, turned.scales, {DType::kFloat32});
}

void check_kept(const Wanted& wanted, const Experts& weights, Format format) {
  const Stacks stacks(weights);
  check_kept("gate_up_kept", wanted.gate_up_kept, stacks.gate_up, format);
  check_kept("down_kept", wanted.down_kept, stacks.down, format);
  if (stacks.up) check_kept("up_kept", wanted.up_kept, *stacks.up, format);
}

}  // namespace tokenyard
