// The activations' derivatives, for the host and the device. At a kink they are PyTorch's.
#pragma once

#include <cmath>

#include "core/matrix.h"
#include "gemm/common/activate.h"

namespace tokenyard {

// A dual number: a function's value and its derivative.
struct Dual {
  float value;
  float derivative;
};

TY_HD Dual operator*(const Dual& a, const Dual& b) {
  return {a.value * b.value, a.derivative * b.value + a.value * b.derivative};
}

TY_HD Dual sigmoid_of(float scale, const Dual& x) {
  const float value = times_sigmoid<false>(1.0F, scale, x.value);
  return {value, scale * value * (1.0F - value) * x.derivative};
}

// size × tanh(x / size)
TY_HD Dual soft_limit(float size, float x) {
  const float value = tanhf(x / size);
  return {size * value, 1.0F - value * value};
}

// What multiplies the up projection, or with no gate the whole activation.
TY_HD Dual gate_dual(Activation::Kind kind, float alpha, float g) {
  using Kind = Activation::Kind;
  const Dual same{g, 1.0F};
  if (kind == Kind::kSwiglu) return same * sigmoid_of(alpha, same);
  if (kind == Kind::kSitu) return soft_limit(4.0F, g) * sigmoid_of(alpha, same);
  if (kind == Kind::kGegluTanh)
    return same * sigmoid_of(1.59576912F, {g + 0.044715F * g * g * g, 1.0F + 3 * 0.044715F * g * g});
  if (kind == Kind::kGeglu || kind == Kind::kGelu)
    return same * Dual{0.5F * (1.0F + erff(g * 0.70710678F)), 0.39894228F * expf(-0.5F * g * g)};
  if (g <= 0.0F) return {0.0F, 0.0F};
  return kind == Kind::kRelu2 ? same * same : same;
}

// An activation's value, and its partial derivatives.
struct Partials {
  float value;
  float by_gate;
  float by_up;
};

TY_HD Partials partials_of(const Activation& activation, float gate, float up) {
  const Activation::Kind kind = activation.kind;
  if (!activation.gated()) {
    const Dual whole = gate_dual(kind, 1.0F, gate);
    return {whole.value, whole.derivative, 0.0F};
  }
  gate = input_of(activation, gate);
  up = input_of(activation, up);
  const bool gate_cut = gate > activation.limit;
  const bool up_cut = fabsf(up) > activation.limit;
  const float u = (up_cut ? copysignf(activation.limit, up) : up) + activation.up_offset;
  const Dual first = gate_dual(kind, activation.alpha, gate_cut ? activation.limit : gate);
  const Dual second = kind == Activation::Kind::kSitu ? soft_limit(25.0F, u) : Dual{u, 1.0F};
  return {first.value * second.value, gate_cut ? 0.0F : first.derivative * second.value,
          up_cut ? 0.0F : first.value * second.derivative};
}

// Columns that share an entry of Derivative::dots.
inline constexpr int kDotColumns = 64;

// The step from the gradient of an activation's result to those of its arguments. With a = activation(gate,
// up) and `grad` the gradient of a row of `intermediate`:
//
//   intermediate = weight × a      d_gate = weight × grad × ∂a/∂gate      d_up likewise
//   dots = Σ grad × a
//
// All but the weights and the dots are [capacity, width], and of one type. With no gate there is no `up`.
struct Derivative {
  Activation activation;
  int width = 0;
  Matrix gate, up;
  Matrix weights;  // float32. Without them, 1.
  Matrix d_gate, d_up;
  Matrix intermediate;  // Optional.
  Matrix dots;          // Optional: float32 [capacity, ⌈width / kDotColumns⌉].

  TY_HD float weight_of(std::int64_t row) const { return weights ? weights.row(row).at<float>(0) : 1.0F; }
};

}  // namespace tokenyard
