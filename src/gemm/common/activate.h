// The activations, for the host and the device. A NaN comes out as a NaN.
#pragma once

#include <cmath>

#include "core/number.h"
#include "core/portable.h"
#include "tokenyard/activation.h"

namespace tokenyard {

// kApprox takes the GPU's own tanh, which is good to 2^-11: enough for a result that is about to become FP8.
template <bool kApprox>
TY_HD float tanh_of(float x) {
#ifdef __CUDA_ARCH__
  if constexpr (kApprox) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return tanhf(x);
}

// value × sigmoid(slope × of)
template <bool kApprox>
TY_HD float times_sigmoid(float value, float slope, float of) {
  if constexpr (kApprox) return fmaf(0.5F * value, tanh_of<true>(0.5F * slope * of), 0.5F * value);
#ifdef __CUDA_ARCH__
  // As __expf and __fdividef, but those spend more instructions on subnormals than on all the rest.
  float x = -slope * 1.44269504F * of;
  asm("{ ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0; }" : "+f"(x));
  return value * x;
#else
  return value / (1.0F + expf(-slope * of));
#endif
}

// Unlike fminf and fmaxf, these keep a NaN.
TY_HD float at_most(float x, float limit) {
#ifdef __CUDA_ARCH__
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
#else
  return x > limit ? limit : x;
#endif
}
TY_HD float at_least(float x, float limit) { return -at_most(-x, -limit); }

TY_HD float gelu(float x) { return 0.5F * x * (1.0F + erff(x * 0.70710678F)); }

TY_HD float rounded_to_bfloat16(float x) {
#ifdef __CUDA_ARCH__
  unsigned pair;  // With a lower half of zero, it is the float32 of its upper half.
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(pair) : "f"(x));
  return __uint_as_float(pair);
#else
  return from_bfloat16(to_bfloat16(x));
#endif
}

// Gate or up, as the activation takes it.
TY_HD float input_of(const Activation& activation, float x) {
  return activation.bfloat16_inputs ? rounded_to_bfloat16(x) : x;
}

TY_HD bool is_plain_swiglu(const Activation& activation) {
  return activation.kind == Activation::Kind::kSwiglu && activation.alpha == 1.0F &&
         activation.limit == INFINITY && activation.up_offset == 0.0F && !activation.bfloat16_inputs;
}

// Calls body(function), where function(gate, up) is the activation. So the choice is made once, outside the
// body's loops. Kinds with no gate ignore `up`.
template <bool kGated, bool kApprox = false, class Body>
TY_HD void with_activation(const Activation& activation, Body body) {
  using Kind = Activation::Kind;
  const Kind kind = activation.kind;
  if constexpr (kGated) {
    const float alpha = activation.alpha;
    const float limit = activation.limit;
    const float offset = activation.up_offset;
    if (is_plain_swiglu(activation))
      return body([](float gate, float up) { return times_sigmoid<kApprox>(gate, 1.0F, gate) * up; });
    if (!kApprox && is_plain_swiglu({kind, alpha, limit, offset})) {
      return body([](float gate, float up) {
        const float g = rounded_to_bfloat16(gate);
        return times_sigmoid<kApprox>(g, 1.0F, g) * rounded_to_bfloat16(up);
      });
    }
    const auto clamped = [&](auto function) {
      body([&](float gate, float up) {
        return function(at_most(input_of(activation, gate), limit),
                        at_least(at_most(input_of(activation, up), limit), -limit) + offset);
      });
    };
    if (kind == Kind::kSwiglu)
      return clamped([&](float g, float u) { return times_sigmoid<kApprox>(g, alpha, g) * u; });
    if (kind == Kind::kGeglu) return clamped([](float g, float u) { return gelu(g) * u; });
    // (1 + tanh(z)) / 2 is sigmoid(2z).
    if (kind == Kind::kGegluTanh)
      return clamped([](float g, float u) {
        return times_sigmoid<kApprox>(g, 1.59576912F, g + 0.044715F * g * g * g) * u;
      });
    clamped([&](float g, float u) {
      return times_sigmoid<kApprox>(4.0F * tanh_of<kApprox>(0.25F * g), alpha, g) * 25.0F *
             tanh_of<kApprox>(0.04F * u);
    });
  } else {
    if (kind == Kind::kGelu) return body([](float x, float /*up*/) { return gelu(x); });
    const bool squared = kind == Kind::kRelu2;
    body([&](float x, float /*up*/) { return x < 0.0F ? 0.0F : x * (squared ? x : 1.0F); });
  }
}

}  // namespace tokenyard
